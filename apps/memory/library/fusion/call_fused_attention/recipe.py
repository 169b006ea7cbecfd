"""Finds softmax(scale · Q Kᵀ + mask) V, and calls PyTorch's fused attention for it."""

import math

import torch

from apps.memory.recipes.graph import Node, Program, Stage, aten, blank, foreign
from apps.memory.recipes.lowering import is_float
from apps.memory.recipes.primitives import permute, reshape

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
    if mask:
        mask = aten.masked_fill(aten.zeros_like(mask, dtype=node.dtype), mask, -math.inf)
        mask = reshape(mask, [*[1] * (4 - mask.rank), *mask.shape])
    operands = [reshape(x, [1, *x.shape][-4:]) for x in (query, key, value)]
    overload = torch.ops.aten.scaled_dot_product_attention.default
    fused = foreign(overload, blank([1, *node.shape][-4:], node.dtype), *operands, mask, scale=scale)
    return reshape(fused, node.shape)
