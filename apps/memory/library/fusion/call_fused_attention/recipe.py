"""Finds softmax(scale · Q Kᵀ + mask) V, and calls PyTorch's fused attention for it."""

import math

import torch

from apps.memory.recipes.graph import Node, Program, Stage, aten, blank, foreign, substitute, unbind, upstream
from apps.memory.recipes.lowering import is_float
from apps.memory.recipes.primitives import base, permute, reshape

STAGE = Stage.ALGEBRA
PRODUCTS = ("matmul", "bmm")


def apply(program: Program) -> Program:
    return program.rewrite(lambda node: attention(program, node) if node.op in PRODUCTS and is_float(node) else None)


def attention(program: Program, node: Node) -> Node | None:
    weights, value = node.inputs
    if weights.op != "softmax" or weights["dim"] % weights.rank != weights.rank - 1 or not program.private(weights):
        return None
    scores, mask, scale = weights.source, None, 1.0
    # A mask from the inputs could hide a whole row, for which softmax gives NaN and the fused operator 0.
    if (
        scores.op == "masked_fill"
        and scores["value"] == -math.inf
        and scores["mask"].constant
        and program.private(scores)
    ):
        scores, mask = scores.source, scores["mask"]
    while scores.op in ("mul", "div") and isinstance(scores["other"], float | int) and program.private(scores):
        if scores.args.get("rounding_mode") or scores["other"] <= 0:
            return None
        scores, scale = scores.source, scale * scores["other"] ** (1 if scores.op == "mul" else -1)
    if scores.op not in PRODUCTS or not program.private(scores) or node.rank not in (3, 4):
        return None
    query, key = scores.inputs
    if {(x.shape[:-2], x.dtype) for x in (query, key, value)} != {(node.shape[:-2], node.dtype)}:
        return None
    key = permute(key, [*range(key.rank - 2), key.rank - 1, key.rank - 2])
    causal = bool(mask) and is_causal(mask, scores.shape[-2:])
    if mask and not causal:
        mask = aten.masked_fill(aten.zeros_like(mask, dtype=node.dtype), mask, -math.inf)
        mask = reshape(mask, [*[1] * (4 - mask.rank), *mask.shape])
    # Only the 16-bit kernels read a shared head without a copy of it.
    grouped = node.dtype != torch.float32 and (causal or not mask) and repeats(key) == repeats(value) > 1
    key, value = (key.source, value.source) if grouped else (key, value)
    operands = [reshape(x, [1, *x.shape][-4:]) for x in (query, key, value)]
    overload, meta = torch.ops.aten.scaled_dot_product_attention.default, blank([1, *node.shape][-4:], node.dtype)
    fused = foreign(overload, meta, *operands, None if causal else mask, 0.0, causal, scale=scale, enable_gqa=grouped)
    if any(base(output).op in PRODUCTS for output in program.outputs):  # Its result may have tokens before heads.
        fused = foreign(torch.ops.aten.contiguous.default, meta, fused)
    return reshape(fused, node.shape)


def repeats(x: Node) -> int:
    """How many heads in a row are copies of one."""
    by_head = x.op == "repeat_interleave" and x["dim"] is not None and x["dim"] % x.rank == x.rank - 3
    return x["repeats"] if by_head and isinstance(x["repeats"], int) else 1


def is_causal(mask: Node, shape: tuple[int, ...]) -> bool:
    """Whether it hides just the future. A mask that is kept in a buffer could be changed later."""
    values: dict[Node, torch.Tensor] = {}
    for node in upstream([mask]):
        if node.overload is None:
            return False
        given = substitute(node.args, values.__getitem__) | ({"device": "cpu"} if "device" in node.args else {})
        positional, named = unbind(node.overload, given)
        values[node] = node.overload(*positional, **named)
    return mask.shape[-2:] == shape and bool((values[mask] == torch.ones(shape, dtype=torch.bool).triu(1)).all())
