"""Runs in float16, channels last, the convolutions that cuDNN rounds to TF32 anyway: both keep 11 bits."""

import math
from functools import cache

import torch

from apps.memory.recipes import linear_maps
from apps.memory.recipes.graph import Node, Program, Stage, aten
from apps.memory.recipes.primitives import (
    binade,
    cast,
    channels_last,
    magnitude,
    padded,
    per_channel,
    permute,
    reshape,
    stored,
    wide,
    window,
)

STAGE = Stage.PRECISION
# Inputs stay under 2^8 and each filter's magnitudes sum to under 2^7, so no output can reach float16's limit.
INPUT_RANGE, FILTER_RANGE = 2.0**7, 2.0**6
# Under both, the two launches that measure the range cost more than the narrower type saves.
LEAST_FLOPS, LEAST_ELEMENTS = 8e9, 1 << 24


def apply(program: Program) -> Program:
    # Each sample has a scale of its own, so that none depends on the rest of its batch.
    narrow, measure = cache(narrowed), cache(lambda x: magnitude(x, range(1, x.rank)))

    def rule(node: Node) -> Node | None:
        if not linear_maps.is_layer(node, "convolution"):
            return None
        large = linear_maps.flops(node) >= LEAST_FLOPS or node.numel + node.source.numel >= LEAST_ELEMENTS
        if not large or not linear_maps.rounds_to_tf32(program, node):
            return None
        peak, node = measure(node.source), unstrided(node)
        x, input_scale = narrow(node.source, peak), peak / INPUT_RANGE
        filter_scale = binade(linear_maps.weight_sums(node)) / FILTER_RANGE
        weight = cast(linear_maps.scaled_weights(node, aten.reciprocal(filter_scale)), torch.float16)
        result = wide(linear_maps.last_channels(program, node, x, weight))
        return linear_maps.with_bias(result * input_scale * per_channel(filter_scale, node.rank), node)

    return program.rewrite(rule)


def narrowed(x: Node, peak: Node) -> Node:
    return stored(cast(x * (aten.reciprocal(peak) * INPUT_RANGE), torch.float16), channels_last(x.rank))


def unstrided(conv: Node) -> Node:
    """Tensor cores want at least eight channels. A first layer gets them by making channels of its stride's phases."""
    x, strides, count = conv.source, conv["stride"], conv.rank - 2
    if x.shape[1] >= 8 or conv["transposed"] or conv["groups"] > 1 or set(conv["dilation"]) != {1} or max(strides) == 1:
        return conv
    taps = [-(-size // stride) for size, stride in zip(conv["weight"].shape[2:], strides, strict=True)]
    sizes, ones = [size + tap - 1 for size, tap in zip(conv.shape[2:], taps, strict=True)], [1] * count
    channels, outer, inner = x.shape[1] * math.prod(strides), range(2, 2 + count), range(2 + count, 2 + 2 * count)
    x = permute(
        window(x, sizes, strides, 0.0, stride=strides, padding=conv["padding"], dilation=ones), [0, 1, *inner, *outer]
    )
    weight = conv["weight"]
    for dim, tap, stride in zip(outer, taps, strides, strict=True):
        weight = padded(weight, dim, tap * stride)
    weight = reshape(weight, [*weight.shape[:2], *(size for pair in zip(taps, strides, strict=True) for size in pair)])
    weight = permute(weight, [0, 1, *range(3, weight.rank, 2), *range(2, weight.rank, 2)])
    x, weight = (
        padded(reshape(t, [t.shape[0], channels, *t.shape[-count:]]), 1, -(-channels // 8) * 8) for t in (x, weight)
    )
    return conv.but(input=x, weight=weight, stride=ones, padding=[0] * count)
