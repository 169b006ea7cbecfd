"""Finds softmax(scale · Q Kᵀ + mask) V, and calls PyTorch's fused attention for it."""

import math
import re

import torch

from apps.memory.recipes.graph import Node, Program, Stage, aten, blank, foreign, substitute, unbind, upstream
from apps.memory.recipes.lowering import is_float
from apps.memory.recipes.primitives import base, permute, reshape

STAGE = Stage.ALGEBRA
PRODUCTS = ("matmul", "bmm", "einsum")


def apply(program: Program) -> Program:
    return program.rewrite(lambda node: attention(program, node) if node.op in PRODUCTS and is_float(node) else None)


def attention(program: Program, node: Node) -> Node | None:
    if not (second := factors(node)):
        return None
    weights, value, arrangement = second
    weights = uncast(program, weights)
    if weights.op != "softmax" or weights["dim"] % weights.rank != weights.rank - 1 or not program.private(weights):
        return None
    scores, mask = unmasked(program, uncast(program, weights.source))
    scale = 1.0
    while scores.op in ("mul", "div") and isinstance(scores["other"], float | int) and program.private(scores):
        if scores.args.get("rounding_mode") or scores["other"] <= 0:
            return None
        scores, scale = uncast(program, scores.source), scale * scores["other"] ** (1 if scores.op == "mul" else -1)
    if scores.op not in PRODUCTS or not program.private(scores) or not (first := factors(scores)):
        return None
    query, key, order = first
    batch = weights.shape[:-2]
    if order != sorted(order) or len(batch) not in (1, 2) or scores.shape != weights.shape:
        return None
    if {(x.shape[:-2], x.dtype) for x in (query, key, value)} != {(batch, node.dtype)}:
        return None
    if mask and mask.dtype not in (torch.bool, node.dtype):
        return None
    key = permute(key, [*range(key.rank - 2), key.rank - 1, key.rank - 2])
    fused = fuse(query, key, value, mask, scale)
    if any(base(output).op in PRODUCTS for output in program.outputs):  # Its result may have tokens before heads.
        fused = foreign(torch.ops.aten.contiguous.default, blank(fused.shape, node.dtype), fused)
    return permute(reshape(fused, [*weights.shape[:-1], value.shape[-1]]), arrangement)


def fuse(query: Node, key: Node, value: Node, mask: Node | None, scale: float) -> Node:
    dtype, hidden = query.dtype, None
    is_fixed = bool(mask) and mask.dtype == torch.bool and mask.constant
    causal = is_fixed and is_causal(mask, (query.shape[-2], key.shape[-2]))
    if mask and not causal:
        mask = reshape(mask, [*[1] * (4 - mask.rank), *mask.shape])
        if mask.dtype == torch.bool:
            mask = aten.masked_fill(aten.zeros_like(mask, dtype=dtype), mask, -math.inf)
        if not is_fixed:
            hidden = aten.amax(mask, [3], True) * 0  # For a row that is hidden whole, the fused operator gives no NaN.
            if dtype != torch.float16:  # The lowest values are raised, in order, or its scaling would overflow.
                mask = aten.maximum(mask, mask * 0.5 + torch.finfo(dtype).min / 8)
    # Only the 16-bit kernels read a shared head without a copy of it.
    grouped = dtype != torch.float32 and (causal or not mask) and repeats(key) == repeats(value) > 1
    meta = blank([1, *query.shape[:-1], value.shape[-1]][-4:], dtype)
    key, value = (key.source, value.source) if grouped else (key, value)
    operands = [reshape(x, [1, *x.shape][-4:]) for x in (query, key, value)]
    overload = torch.ops.aten.scaled_dot_product_attention.default
    fused = foreign(overload, meta, *operands, None if causal else mask, 0.0, causal, scale=scale, enable_gqa=grouped)
    return fused + hidden if hidden else fused


def factors(node: Node) -> tuple[Node, Node, list[int]] | None:
    """A product's operands as batches of matrices, and the permutation that makes its result of theirs."""
    if node.op != "einsum":
        left, right = node.source, node.args.get("other", node.args.get("mat2"))
        return left, right, list(range(node.rank))
    if not (found := re.fullmatch(r"(\w+),(\w+)->(\w+)", node["equation"].replace(" ", ""))):
        return None
    terms = first, second, result = found.groups()
    batch = [letter for letter in result if letter in first and letter in second]
    pairs = [(first, result), (first, second), (second, result)]
    shared = [set(one) & set(other) - set(batch) for one, other in pairs]
    if any(len(letters) != 1 for letters in shared) or any(len(term) != len(batch) + 2 for term in terms):
        return None
    (row,), (inner,), (column,) = shared
    left = permute(node["tensors"][0], [*map(first.index, [*batch, row, inner])])
    right = permute(node["tensors"][1], [*map(second.index, [*batch, inner, column])])
    arrangement = [*map([*batch, row, column].index, result)]
    return (left, right, arrangement) if left.shape[-1] == right.shape[-2] else None


def uncast(program: Program, x: Node) -> Node:
    """Models widen their scores for the softmax, which the fused operator does too."""
    is_cast = x.op == "_to_copy" and is_float(x) and is_float(x.source) and program.private(x)
    return x.source if is_cast and torch.float32 in (x.dtype, x.source.dtype) else x


def unmasked(program: Program, scores: Node) -> tuple[Node, Node | None]:
    """The scores and their mask, which is true where they are hidden or else is added to them."""
    mask = None
    if scores.op == "masked_fill" and scores["value"] == -math.inf:
        mask = scores["mask"]
    elif scores.op == "add" and scores["alpha"] == 1 and isinstance(scores["other"], Node):
        mask = scores["other"] if scores["other"].dtype == scores.source.dtype else None
    fits = mask and program.private(scores) and mask.shape[-1:] == scores.shape[-1:]
    return (scores.source, mask) if fits else (scores, None)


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
