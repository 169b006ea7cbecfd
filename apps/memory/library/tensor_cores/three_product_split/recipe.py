"""A float32 product as one 16-bit product over operands split into high and low halves.

With a = ah + al and b = bh + bl, the sum al·bh + ah·bl + ah·bh lacks only al·bl. The three are joined along K.
"""

import math
import re
from functools import cache, partial

import torch

from apps.benchmarks.judge.verdict import Precision
from apps.memory.recipes.graph import Node, Program, Stage, aten, blank, foreign
from apps.memory.recipes.lowering import is_float
from apps.memory.recipes.primitives import cast, cropped, magnitude, order, padded, permute, reshape, stored, wide

STAGE = Stage.PRECISION
# Tensor cores truncate as they accumulate, so the error grows with the length of a sum.
LONGEST_SUM = 4096
HEADROOM = 2.0**14  # Puts a row's largest value just under float16's.
ALIGNMENT, FEW_ROWS = 8, 160
SHALLOW = 64  # Over so short a sum, cuBLAS's float32 kernels do not hide their stores behind their arithmetic.
# Only their ratios matter, and those are much the same from Ampere on.
FLOAT_RATE, TENSOR_RATE, BYTE_RATE, LAUNCHES = 45e12, 650e12, 2.7e12, 2e-5


def apply(program: Program) -> Program:
    if program.capability < 80 or program.job.precision == Precision.EXACT:
        return program
    multiply = partial(product, cache(operand), program.job.precision == Precision.RELAXED)

    def rule(node: Node) -> Node | None:
        if not node.inputs or not is_float(node) or node.dtype != torch.float32:
            return None
        if node.op == "linear" and node["weight"].rank == 2:
            result = multiply(node.source, permute(node["weight"], [1, 0]))
            return result + node["bias"] if result and node["bias"] else result
        if node.op == "addmm" and node["alpha"] == node["beta"] == 1:
            result = multiply(node["mat1"], node["mat2"])
            return result and result + node["self"]
        if node.op in ("matmul", "mm", "bmm"):
            return multiply(*node.inputs, final=node in program.outputs)
        if node.op == "einsum" and len(node.inputs) == 2:
            return contraction(multiply, node, final=node in program.outputs)
        return attention(multiply, node) if node.op == "scaled_dot_product_attention" else None

    return program.rewrite(rule)


def contraction(multiply, node: Node, final: bool) -> Node | None:
    """An einsum in which every letter stands in at least two places is a batch of matrix products."""
    parsed = re.fullmatch(r"(\w+),(\w+)->(\w+)", node["equation"].replace(" ", ""))
    if not parsed or any(len(set(letters)) < len(letters) for letters in parsed.groups()):
        return None
    (first, second, result), (left, right) = parsed.groups(), node.inputs
    pairs = {*zip(first, left.shape, strict=True), *zip(second, right.shape, strict=True)}
    size = dict(pairs)
    if len(size) < len(pairs) or not set(first) ^ set(second) <= set(result):
        return None
    batch = [letter for letter in result if letter in first and letter in second]
    rows, columns = ([letter for letter in result if letter not in other] for other in (second, first))
    depth = [letter for letter in first if letter not in result]

    def arranged(x: Node, letters: str, *groups: list[str]) -> Node:
        dims = [letters.index(letter) for group in groups for letter in group]
        return reshape(permute(x, dims), [math.prod(size[letter] for letter in group) for group in groups])

    found = multiply(arranged(left, first, batch, rows, depth), arranged(right, second, batch, depth, columns), final)
    letters = batch + rows + columns
    return found and permute(reshape(found, [size[letter] for letter in letters]), list(map(letters.index, result)))


def attention(multiply, node: Node) -> Node | None:
    """PyTorch's fused attention is the faster one unless the heads are very wide."""
    query, key, value = node["query"], node["key"], node["value"]
    if query.shape[-1] <= 256 or node["attn_mask"] or node["is_causal"] or node["enable_gqa"]:
        return None
    scores = multiply(query, permute(key, [*range(key.rank - 2), key.rank - 1, key.rank - 2]))
    if not scores:
        return None
    scores = scores * (query.shape[-1] ** -0.5 if node["scale"] is None else node["scale"])
    terms = aten.exp(scores - aten.amax(scores, [-1], True))
    return multiply(terms / aten.sum(terms, [-1], True), value, final=True)


def product(split, relaxed: bool, left: Node, right: Node, final: bool = False) -> Node | None:
    """A `final` product feeds nothing that could magnify its error, so bfloat16 will do, which needs no scales."""
    if min(left.rank, right.rank) < 2 or (right.rank > 2 and left.shape[:-2] != right.shape[:-2]):
        return None
    batch, (depth, columns) = math.prod(right.shape[:-2]), right.shape[-2:]
    rows, shape = left.numel // (batch * depth), [*left.shape[:-1], columns]
    sums = 1 if relaxed else -(-depth // LONGEST_SUM)
    if not worthwhile(batch, rows, columns, depth, sums, [x for x in (left, right) if not x.constant]):
        return None
    dtype = torch.bfloat16 if final and not relaxed else torch.float16
    if rows <= FEW_ROWS and right.constant and not relaxed and order(left) == tuple(range(left.rank)):
        # Reading the weights takes longest, so each half is read once: the high one for both halves of the input.
        a, a_scale = split(left, False, batch, sums, dtype, "lh")
        b, b_scale = split(right, True, batch, sums, dtype, "lh")
        (b_low, b_high), (_, a_high) = halved(b), halved(a)
        stacked = multiplied(reshape(a, [batch * sums, 2 * rows, a.shape[2] // 2]), b_high)
        low, high = halved(reshape(stacked, [batch * sums, rows, 2 * b.shape[1]]))
        partials = low + multiplied(a_high, b_low) + high
    else:
        a, a_scale = split(left, False, batch, sums, dtype, "h" if relaxed else "lhh")
        b, b_scale = split(right, True, batch, sums, dtype, "h" if relaxed else "hlh")
        partials = multiplied(a, b)
    partials = cropped(reshape(partials, [batch, sums, *partials.shape[1:]]), [batch, sums, rows, columns])
    result = reshape(summed(partials), [batch, rows, columns])
    if a_scale and b_scale:
        result = result * a_scale * reshape(b_scale, [batch, 1, columns])
    return reshape(result, shape)


def worthwhile(batch: int, rows: int, columns: int, depth: int, sums: int, changing: list[Node]) -> bool:
    work, read, written = 2 * batch * rows * columns * depth, batch * (rows + columns) * depth, batch * rows * columns
    times = work / FLOAT_RATE, 4 * (read + written) / BYTE_RATE
    before = sum(times) if SHALLOW // 4 <= depth <= SHALLOW else max(times)
    after = max(3 * work / TENSOR_RATE, (6 * read + 4 * sums * written) / BYTE_RATE)
    around = 10 * sum(x.numel for x in changing) + 4 * (sums - 1) * written
    return after + around / BYTE_RATE + LAUNCHES < 0.85 * before


def operand(
    x: Node, is_right: bool, batch: int, sums: int, dtype: torch.dtype, halves: str
) -> tuple[Node, Node | None]:
    """As [batch * sums, rows, halves * depth / sums], and the scale of each row. The small products come first."""
    x = reshape(x, [batch, x.numel // (batch * x.shape[-1]), x.shape[-1]])
    x = permute(x, [0, 2, 1]) if is_right else x
    rows, depth = x.shape[1:]
    by_rows = x.constant or rows == 1 or order(x).index(2) > order(x).index(1)
    scale = magnitude(x, [2]) if dtype == torch.float16 else None
    x = x * (aten.reciprocal(scale) * HEADROOM) if scale else x
    rows, depth = aligned(rows) if is_right or not by_rows else rows, aligned(-(-depth // sums))
    x = reshape(padded(padded(x, 1, rows), 2, sums * depth), [batch, rows, sums, 1, depth])
    high = cast(x, dtype)
    pieces = {"h": high, "l": cast(x - wide(high), dtype)}
    joined = aten.cat([pieces[half] for half in halves], 3) if halves != "h" else high
    joined = permute(stored(joined, (0, 2, 1, 3, 4) if by_rows else (0, 2, 3, 4, 1)), [0, 2, 1, 3, 4])
    return reshape(joined, [batch * sums, rows, len(halves) * depth]), scale and scale / HEADROOM


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def halved(x: Node) -> tuple[Node, Node]:
    return aten.slice(x, 2, 0, x.shape[2] // 2), aten.slice(x, 2, x.shape[2] // 2, x.shape[2])


def multiplied(a: Node, b: Node) -> Node:
    b = permute(b, [0, 2, 1])
    shape = [*a.shape[:2], b.shape[2]]
    if shape[0] > 1:
        return foreign(torch.ops.aten.bmm.dtype, blank(shape, torch.float32), a, b, torch.float32)
    a, b = reshape(a, a.shape[1:]), reshape(b, b.shape[1:])
    return reshape(foreign(torch.ops.aten.mm.dtype, blank(shape[1:], torch.float32), a, b, torch.float32), shape)


def summed(partials: Node) -> Node:
    count = partials.shape[1]
    if count == 1 or count > 8:
        return partials if count == 1 else aten.sum(partials, [1])
    first, *others = (aten.slice(partials, 1, i, i + 1) for i in range(count))
    return sum(others, first)
