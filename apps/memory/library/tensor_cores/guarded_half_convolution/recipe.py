"""Runs in float16, channels last, the convolutions that cuDNN rounds to TF32 anyway: both keep 11 bits."""

from functools import cache

import torch

from apps.memory.recipes import linear_maps
from apps.memory.recipes.graph import Node, Program, Stage, aten
from apps.memory.recipes.primitives import binade, cast, channels_last, magnitude, per_channel, stored, wide

STAGE = Stage.PRECISION
# Inputs stay under 2^8 and each filter's magnitudes sum to under 2^7, so no output can reach float16's limit.
INPUT_RANGE, FILTER_RANGE = 2.0**7, 2.0**6
# Under both, the two launches that measure the range cost more than the narrower type saves.
LEAST_FLOPS, LEAST_ELEMENTS = 8e9, 1 << 24


def apply(program: Program) -> Program:
    narrow = cache(narrowed)

    def rule(node: Node) -> Node | None:
        if not linear_maps.is_layer(node, "convolution"):
            return None
        large = linear_maps.flops(node) >= LEAST_FLOPS or node.numel + node.source.numel >= LEAST_ELEMENTS
        if not large or not linear_maps.rounds_to_tf32(program, node):
            return None
        x, input_scale = narrow(node.source)
        filter_scale = binade(linear_maps.weight_sums(node)) / FILTER_RANGE
        weight = cast(linear_maps.scaled_weights(node, aten.reciprocal(filter_scale)), torch.float16)
        result = wide(linear_maps.last_channels(node, x, weight))
        return linear_maps.with_bias(result * input_scale * per_channel(filter_scale, node.rank), node)

    return program.rewrite(rule)


def narrowed(x: Node) -> tuple[Node, Node]:
    """Each sample has a scale of its own, so that none depends on the rest of its batch."""
    scale = magnitude(x, range(1, x.rank))
    return stored(
        cast(x * (aten.reciprocal(scale) * INPUT_RANGE), torch.float16), channels_last(x.rank)
    ), scale / INPUT_RANGE
