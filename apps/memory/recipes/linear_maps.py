"""What recipes for convolutions and linear layers have in common."""

import math
from dataclasses import replace
from functools import cache
from typing import Any

import torch

from apps.memory.recipes.graph import Node, Program, aten, blank, foreign
from apps.memory.recipes.lowering import is_float, norm_affine
from apps.memory.recipes.primitives import cast, channels_last, order, padded, per_channel, reshape, stored, tidy, wide

GEOMETRY = ("stride", "padding", "dilation", "transposed", "output_padding", "groups")
FLOPS_PER_ELEMENT = 600  # What tensor cores do in the time that an element takes to move.


def is_layer(node: Node, *kinds: str) -> bool:
    """Whether this is one of these operators, with weights that stay the same from call to call."""
    weights = node.inputs[1:]
    return node.op in kinds and is_float(node) and all(x.constant for x in weights) and node["weight"].rank > 1


def flops(conv: Node) -> int:
    positions = math.prod((conv.source if conv["transposed"] else conv).shape[2:])
    return 2 * conv.shape[0] * positions * conv["weight"].numel


def with_bias(result: Node, conv: Node) -> Node:
    """`result` plus the convolution's bias, in its dtype."""
    return cast(result + per_channel(conv["bias"], conv.rank) if conv["bias"] else result, conv.dtype)


def _by_group(layer: Node, weight: Node) -> tuple[Node, list[int]]:
    """The weights in four dimensions, and the shape in which one value for each output broadcasts over them."""
    groups, (first, second) = layer.args.get("groups", 1), weight.shape[:2]
    shape = [groups, first // groups, second, weight.numel // (first * second)]
    return reshape(weight, shape), [groups, 1, second, 1] if layer.args.get("transposed") else [*shape[:2], 1, 1]


def scaled_weights(layer: Node, scale: Node) -> Node:
    """With each output channel multiplied by its element of `scale`, in float32."""
    grouped, shape = _by_group(layer, wide(layer["weight"]))
    return reshape(grouped * reshape(scale, shape), layer["weight"].shape)


def weight_sums(layer: Node) -> Node:
    """For each output channel, the sum of its weights' magnitudes."""
    grouped, shape = _by_group(layer, aten.abs(wide(layer["weight"])))
    return reshape(aten.sum(grouped, [1 if layer["transposed"] else 2, 3]), [math.prod(shape)])


def as_linear(node: Node) -> Node | None:
    """A product with a matrix of weights, as the layer that it is."""
    if node.op not in ("matmul", "mm") or not is_float(node):
        return None
    left, right = node.inputs
    if not right.constant or right.rank != 2 or left.rank < 2:
        return None
    return replace(aten.linear(left, aten.t(right)), own=False)


def folded(program: Program, node: Node) -> Node | None:
    """A layer and the scale or shift that follows it, as one layer."""
    layer = next((x for x in node.inputs if is_layer(x, "convolution", "linear")), None)
    if not layer or not program.private(layer) or not is_float(node) or layer.dtype != torch.float32:
        return None
    if (node.shape, node.dtype) != (layer.shape, layer.dtype) or sum(not x.constant for x in node.inputs) > 1:
        return None
    dim = 1 if layer.op == "convolution" else layer.rank - 1
    if not (affine := _affine(node, layer, dim)):
        return None
    scale, shift = affine
    bias = layer["bias"] * scale + shift if layer["bias"] else shift
    weight = layer["weight"] if node.op in ("add", "sub") else scaled_weights(layer, scale)
    return replace(layer.but(weight=weight, bias=bias), meta=node.meta)


def _affine(node: Node, layer: Node, dim: int) -> tuple[Node, Node] | None:
    zeros = aten.zeros([layer.shape[dim]], dtype=torch.float32, device=layer.meta.device)
    if node.op == "batch_norm" and not node["training"] and dim == 1:
        scale, shift = norm_affine(node)
        return reshape(scale, zeros.shape), reshape(shift, zeros.shape)
    if node.op not in ("add", "sub", "mul", "div") or node.args.get("alpha", 1) != 1 or node.args.get("rounding_mode"):
        return None
    other = node["other"] if node["self"] is layer else node["self"]
    if node["self"] is not layer and node.op in ("sub", "div"):
        return None
    if isinstance(other, Node):
        if any(size > 1 and each != dim for each, size in enumerate(other.shape, layer.rank - other.rank)):
            return None
        other = reshape(wide(other), [other.numel])
    if node.op in ("add", "sub"):
        return zeros + 1, aten.call(node.op, zeros, other)
    return aten.call(node.op, zeros + 1, other), zeros


def last_channels(program: Program, conv: Node, x: Node, weight: Node) -> Node:
    """The convolution of these operands without its bias, with channels last in all three."""
    geometry = [conv[name] for name in GEOMETRY]
    if program.on_gpu and 1 < conv["groups"] <= 8 and x.shape[1] >= 8 * conv["groups"] and _spare_compute(conv):
        weight, geometry[-1] = ungrouped(weight, conv["groups"]), 1
    shape, layout = conv.shape, channels_last(max(conv.rank, 4))
    if conv.rank == 3:  # PyTorch has no such layout for one dimension.
        x, weight = (reshape(node, [*node.shape[:2], 1, node.shape[2]]) for node in (x, weight))
        fills = (1, 0, 1, None, 0, None)
        geometry = [value if fill is None else [fill, *value] for fill, value in zip(fills, geometry, strict=True)]
        shape = (*shape[:2], 1, shape[2])
    ready = x.op == "stored" and order(x) == tidy(layout, x.shape)
    operands = x if ready else stored(x, layout), stored(weight, layout), None
    result = foreign(torch.ops.aten.convolution.default, blank(shape, x.dtype, layout), *operands, *geometry)
    return reshape(result, conv.shape)


def _spare_compute(conv: Node) -> bool:
    return flops(conv) * conv["groups"] < FLOPS_PER_ELEMENT * (conv.numel + conv.source.numel)


def ungrouped(weight: Node, groups: int) -> Node:
    """With zeros between the groups. cuDNN would copy each group's channels out and back."""
    size = weight.shape[0] // groups
    pieces = [aten.slice(weight, 0, group * size, (group + 1) * size) for group in range(groups)]
    width = weight.shape[1]
    return aten.cat([aten.roll(padded(piece, 1, groups * width), [i * width], [1]) for i, piece in enumerate(pieces)])


def rounds_to_tf32(program: Program, conv: Node) -> bool:
    """Whether PyTorch runs this convolution at TF32. That is cuDNN's choice, shape by shape, so it is tried."""
    if not program.on_gpu or conv.dtype != torch.float32:
        return False
    geometry = tuple(tuple(conv[name]) if isinstance(conv[name], list) else conv[name] for name in GEOMETRY)
    return _drops_low_bits(program.job.device, conv.source.shape, conv["weight"].shape, geometry)


@cache
def _drops_low_bits(device: str, shape: tuple[int, ...], filters: tuple[int, ...], geometry: tuple[Any, ...]) -> bool:
    weight = torch.zeros(filters, device=device)
    weight[(0, 0, *(size // 2 for size in filters[2:]))] = 1
    result = torch.convolution(torch.full(shape, 1 + 2**-12, device=device), weight, None, *geometry)
    return bool(result[0, 0].max() == 1)
