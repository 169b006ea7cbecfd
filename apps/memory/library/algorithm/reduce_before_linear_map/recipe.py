"""A sum or an average of a linear layer's outputs is a smaller linear layer."""

import math
import re

import torch

from apps.memory.recipes import direct, linear_maps, warpgroups
from apps.memory.recipes.graph import Node, Program, Stage, aten
from apps.memory.recipes.lowering import is_float, reduced_dims
from apps.memory.recipes.primitives import cropped, padded, permute, reshape

STAGE = Stage.ALGEBRA


def apply(program: Program) -> Program:
    changed = []

    def rule(node: Node) -> Node | None:
        if result := reduced(program, node):
            changed.append(node)
        return result or linear_maps.as_linear(node) or linear_maps.folded(program, node)

    rewritten = program.rewrite(rule)
    return rewritten if changed else program


def reduced(program: Program, node: Node) -> Node | None:
    if not node.inputs or not is_float(node) or {node.dtype, node.source.dtype} != {torch.float32}:
        return None
    layer = node.source
    if node.op == "avg_pool1d" and layer.op == "reshape" and program.private(layer):
        layer = layer.source if layer.source.op == "linear" and layer.source.shape[-1] == layer.shape[-1] else layer
    if not linear_maps.is_layer(layer, "convolution", "linear") or not program.private(layer):
        return None
    if layer.op == "linear" and layer["bias"] and layer["bias"].shape != layer.shape[-1:]:
        return None
    if layer.op == "linear" and node.op == "avg_pool1d":
        return pooled_features(layer, node)
    whole = re.fullmatch(rf"adaptive_avg_pool{layer.rank - 2}d", node.op) and set(node.shape[2:]) == {1}
    if node.op in ("sum", "mean") or whole:
        dims = list(range(2, layer.rank)) if whole else reduced_dims(node)
        count = layer.numel // node.numel
        result = over_features(layer, dims) if layer.op == "linear" else over_positions(program, layer, dims)
        return result and reshape(result * count if node.op == "sum" else result, node.shape)
    if layer.op == "convolution" and node.op == f"avg_pool{layer.rank - 2}d":
        return pooled(program, layer, node)
    return None


def over_features(layer: Node, dims: list[int]) -> Node | None:
    if dims != [layer.rank - 1] or layer.shape[-1] == 1:
        return None
    result = aten.sum(layer.source * aten.mean(layer["weight"], [0]), dims)
    return result + aten.mean(layer["bias"]) if layer["bias"] else result


def pooled_features(layer: Node, pool: Node) -> Node:
    def pooled_rows(x: Node) -> Node:
        return pool.but(self=reshape(x, [-1, layer.shape[-1]]))

    weight = aten.contiguous(aten.t(pooled_rows(aten.t(layer["weight"]))))
    bias = layer["bias"] and reshape(pooled_rows(layer["bias"]), [pool.shape[-1]])
    return reshape(layer.but(weight=weight, bias=bias), pool.shape)


def over_positions(program: Program, conv: Node, dims: list[int]) -> Node | None:
    """Along each averaged dimension, a tap sees only the mean of the inputs that it touches. Taps become channels."""
    if dims[0] < 2 or conv["groups"] > 1 or any(conv.shape[dim] <= conv["weight"].shape[dim] for dim in dims):
        return None
    x, kept = conv.source, [dim for dim in range(2, conv.rank) if dim not in dims]
    for dim in reversed(dims):
        before, after = math.prod(x.shape[:dim]), math.prod(x.shape[dim + 1 :])
        shape = [*x.shape[:dim], conv["weight"].shape[dim], *x.shape[dim + 1 :]]
        touched = touches(conv, dim)
        if after == 1:
            x = reshape(aten.linear(reshape(x, [before, x.shape[dim]]), touched), shape)
        else:
            x = reshape(aten.matmul(touched, reshape(x, [before, x.shape[dim], after])), shape)
    x = reshape(permute(x, [0, 1, *dims, *kept]), [x.shape[0], -1, *(x.shape[dim] for dim in kept)])
    weight = permute(conv["weight"], [*((1, 0) if conv["transposed"] else (0, 1)), *dims, *kept])
    weight = reshape(weight, [conv.shape[1], x.shape[1], *weight.shape[2 + len(dims) :]])
    if not kept:
        return aten.linear(x, weight, conv["bias"])
    weight = permute(weight, [1, 0, *range(2, weight.rank)]) if conv["transposed"] else weight
    lists = ("stride", "padding", "dilation", "output_padding")
    geometry = {name: [conv[name][dim - 2] for dim in kept] for name in lists}
    return as_precise(program, conv, conv.but(input=x, weight=weight, **geometry))


def touches(conv: Node, dim: int) -> Node:
    """[taps, inputs]: one over the number of outputs where the tap carries that input to an output, else 0."""
    stride, padding, dilation = (conv[name][dim - 2] for name in ("stride", "padding", "dilation"))
    taps, inputs, outputs = conv["weight"].shape[dim], conv.source.shape[dim], conv.shape[dim]
    offset = reshape(aten.arange(taps, device=conv.meta.device), [taps, 1]) * dilation - padding
    at = aten.arange(inputs, device=conv.meta.device)
    if conv["transposed"]:
        reached = at * stride + offset
        inside = aten.ge(reached, 0) * aten.lt(reached, outputs)
    else:
        reached = at - offset
        inside = aten.ge(reached, 0) * aten.lt(reached, outputs * stride) * aten.eq(aten.remainder(reached, stride), 0)
    return aten._to_copy(inside, dtype=torch.float32) / outputs


def pooled(program: Program, conv: Node, pool: Node) -> Node | None:
    count = conv.rank - 2
    sizes, strides = (
        (list(values) * count)[:count] for values in (pool["kernel_size"], pool["stride"] or pool["kernel_size"])
    )
    simple = sizes == strides and not any(pool["padding"]) and not pool["ceil_mode"]
    if not simple or pool.args.get("divisor_override") or set(conv["dilation"]) != {1}:
        return None
    if conv["transposed"]:
        result = pooled_phases(conv) if sizes == conv["stride"] and conv["groups"] == 1 else None
    elif set(conv["weight"].shape[2:]) == set(conv["stride"]) == {1} and not any(conv["padding"]):
        result = conv.but(input=pool.but(self=conv.source))
    else:
        result = widened(conv, sizes)
    if not result or any(have < wanted for have, wanted in zip(result.shape, pool.shape, strict=True)):
        return None
    result = as_precise(program, conv, result)
    return result and cropped(result, pool.shape)


def pooled_phases(conv: Node) -> Node:
    """Each window holds every phase of the stride once."""
    count = conv.rank - 2
    weight, padding = direct.phase_weights(conv)
    reach = [taps - 1 - pad for taps, pad in zip(weight.shape[-count:], padding, strict=True)]
    weight = aten.mean(weight, list(range(1, 1 + count)))
    both = [max(pad, far, 0) for pad, far in zip(padding, reach, strict=True)]
    for dim, (pad, wanted) in enumerate(zip(padding, both, strict=True), 2):
        weight = shifted(weight, dim, wanted - pad, weight.shape[dim] + wanted - pad)
    return conv.but(weight=weight, stride=[1] * count, padding=both, transposed=False, output_padding=[0] * count)


def widened(conv: Node, sizes: list[int]) -> Node:
    """The mean of the filter's copies, one for each place in a window."""
    weight = conv["weight"]
    for dim, (size, stride) in enumerate(zip(sizes, conv["stride"], strict=True), 2):
        length = weight.shape[dim] + (size - 1) * stride
        first, *others = (shifted(weight, dim, place * stride, length) for place in range(size))
        weight = sum(others, first) / size
    return conv.but(weight=weight, stride=[a * b for a, b in zip(sizes, conv["stride"], strict=True)])


def shifted(weight: Node, dim: int, by: int, length: int) -> Node:
    return aten.roll(padded(weight, dim, length), [by], [dim])


def as_precise(program: Program, old: Node, new: Node) -> Node | None:
    """cuDNN must not choose TF32 for the new shape if it kept float32 for the old."""
    if own := warpgroups.convolve(program, new, like=old):
        return own
    if program.on_gpu and direct.suits(program, new):
        return direct.convolve(new)
    return None if linear_maps.rounds_to_tf32(program, new) and not linear_maps.rounds_to_tf32(program, old) else new
