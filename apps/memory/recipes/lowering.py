"""Turns the reductions that recipes have claimed into loops, and draws cheap neighbours into our kernels."""

import math
from collections.abc import Sequence
from functools import partial
from itertools import groupby

import torch

from apps.memory.recipes import operators
from apps.memory.recipes.graph import Node, Program, aten
from apps.memory.recipes.indexing import divisors
from apps.memory.recipes.primitives import (
    base,
    cast,
    computed,
    inverse,
    is_elementwise,
    is_view,
    order,
    per_channel,
    permute,
    reduce,
    reshape,
    stored,
    wide,
)

CACHED_ROW = 32768  # A longer row has left the cache by its second pass.
GPU_THREADS = 1 << 18


def lower(program: Program) -> Program:
    program = absorb(program)
    return program.rewrite(partial(_loops, program))


def absorb(program: Program) -> Program:
    """Elementwise work next to a kernel of ours joins it."""
    program = program.rewrite(lambda node: _absorb(node) if _follows_ours(node) else None)
    return program.rewrite(_absorb, only=_read_by_ours(program))


def _read_by_ours(program: Program) -> set[Node]:
    read: set[Node] = set()
    for node in reversed(program.nodes):
        if _is_ours(node) or (node in read and (is_view(node) or is_elementwise(node))):
            read.update(node.inputs)
    return read


def _is_ours(node: Node) -> bool:
    claimed = node.own and node.op in ("stored", "mean", *operators.REDUCTIONS)
    return claimed or (computed(node) and not is_view(node))


def _follows_ours(node: Node) -> bool:
    return any(_is_ours(base(source)) for source in node.inputs)


def _absorb(node: Node) -> Node | None:
    return claim(node) if is_elementwise(node) and not node.own else None


def claim(node: Node) -> Node:
    """An elementwise node as work for a kernel of ours."""
    if node.op != "batch_norm":
        return node.owned()
    scale, shift = norm_affine(node)
    return cast(wide(node.source) * scale + shift, node.dtype)


def norm_affine(node: Node) -> tuple[Node, Node]:
    """The scale and shift that a batch norm amounts to in eval mode."""
    scale = aten.rsqrt(wide(node["running_var"]) + node["eps"])
    scale = scale * wide(node["weight"]) if node["weight"] else scale
    shift = aten.neg(wide(node["running_mean"]) * scale)
    shift = shift + wide(node["bias"]) if node["bias"] else shift
    return per_channel(scale, node.rank), per_channel(shift, node.rank)


def reduced_dims(node: Node) -> list[int]:
    dims, rank = node.args.get("dim"), node.source.rank
    dims = [dims] if isinstance(dims, int) else dims or range(rank)
    return sorted(dim % rank for dim in dims) if rank else []


def _loops(program: Program, node: Node) -> Node | None:
    if not node.own or node.op not in ("mean", *operators.REDUCTIONS) or not operators.representable(node):
        return None
    x, dims = wide(node.source), reduced_dims(node)
    result = mean(program, x, dims) if node.op == "mean" else total(program, node.op, x, dims)
    return cast(reshape(result, node.shape), node.dtype)


def mean(program: Program, x: Node, dims: Sequence[int]) -> Node:
    return total(program, "sum", x, dims) / math.prod(x.shape[dim] for dim in dims)


def total(program: Program, kind: str, x: Node, dims: Sequence[int]) -> Node:
    """Reduce in as many kernels as it takes to read memory in order and to keep the device busy."""
    runs = _runs(x, dims)
    if not runs:
        return x
    pieces = _pieces(program, x, runs[0], passes=1)
    if not pieces:
        result = reduce(kind, x, runs[0])
        return total(program, kind, stored(result), dims) if runs[1:] else result
    partial_results = total(program, kind, stored(reduce(kind, pieces, [2])), [1])
    return total(program, kind, _unsplit(partial_results, x, runs[0]), dims)


def moments(program: Program, x: Node, dims: Sequence[int]) -> tuple[Node, Node]:
    """The mean and the biased variance, with no subtraction of two large sums."""
    runs = _runs(x, dims)
    pieces = _pieces(program, x, runs[0], passes=2) if runs else None
    if not pieces:
        centre = mean(program, x, dims)
        return centre, mean(program, aten.square(x - centre), dims)
    # One pass over each piece, relative to its first element, which is near enough to its mean.
    first, count = aten.slice(pieces, 2, 0, 1), pieces.shape[2]
    offsets = pieces - first
    drift = reduce("sum", offsets, [2]) / count
    spread = stored(aten.relu(reduce("sum", aten.square(offsets), [2]) / count - aten.square(drift)))
    centres, spread = (_unsplit(value, x, runs[0]) for value in (stored(first + drift, after=spread), spread))
    centre = mean(program, centres, dims)
    return centre, stored(mean(program, spread + aten.square(centres - centre), dims))


def exponential_sum(program: Program, x: Node, dims: Sequence[int]) -> tuple[Node, Node]:
    """A value as large as any, and the sum of `exp(x - that)`: NaN with +inf. A long row is read once, in pieces."""
    runs = _runs(x, dims)
    pieces = _pieces(program, x, runs[0], passes=2) if runs else None
    if not pieces:
        peak = _shift(total(program, "amax", x, dims))
        return peak, total(program, "sum", aten.exp(x - peak), dims)
    peaks = reduce("amax", pieces, [2])
    sums = stored(reduce("sum", aten.exp(pieces - _shift(peaks)), [2]))
    peaks, sums = (_unsplit(value, x, runs[0]) for value in (stored(peaks, after=sums), sums))
    peak = _shift(total(program, "amax", peaks, dims))
    return peak, stored(total(program, "sum", sums * aten.exp(peaks - peak), dims))


def _shift(peak: Node) -> Node:
    """A row of -inf has a logsumexp of -inf, not NaN."""
    return aten.masked_fill(peak, aten.eq(peak, -math.inf), 0.0)


def _runs(x: Node, dims: Sequence[int]) -> list[list[int]]:
    """The reduced dimensions, in groups that are adjacent in memory, the longest first."""
    layout = [dim for dim in order(x) if x.shape[dim] > 1]
    runs = [list(run) for reduced, run in groupby(layout, dims.__contains__) if reduced]
    return sorted(runs, key=lambda run: -math.prod(x.shape[dim] for dim in run))


def extents(x: Node, run: Sequence[int]) -> tuple[int, int, int]:
    """The number of elements before, in and after a run of dimensions, in the layout of `x`."""
    layout = order(x)
    length = math.prod(x.shape[dim] for dim in run)
    before = math.prod(x.shape[dim] for dim in layout[: layout.index(run[0])])
    return before, length, x.numel // (before * length)


def _pieces(program: Program, x: Node, run: Sequence[int], passes: int) -> Node | None:
    """`x` as [before, pieces, piece, after], if the run is too long for one loop."""
    before, length, after = extents(x, run)
    if after == 1:
        few = before < (512 if program.on_gpu else 8) or (passes > 1 and program.on_gpu)
        target = 8192 if few and length > CACHED_ROW else length
    elif program.on_gpu:
        target = max(32, x.numel // (4 * GPU_THREADS)) if length > 256 and x.numel > 1 << 16 else length
    else:
        target = 512 if length > 2048 else length
    if target * 2 > length:
        return None
    piece = min(divisors(length, 4 * target), key=lambda size: abs(math.log(size / target)) + (size % 8 > 0) / 2)
    if piece < 8 or piece == length:
        return None
    return reshape(permute(x, order(x)), [before, length // piece, piece, after])


def _unsplit(value: Node, x: Node, run: Sequence[int]) -> Node:
    """Back to the dimensions of `x`, with what remains of the run in its first dimension."""
    sizes = dict.fromkeys(run, 1) | {run[0]: value.shape[1]}
    return permute(reshape(value, [sizes.get(dim, x.shape[dim]) for dim in order(x)]), inverse(order(x)))


def is_float(node: Node) -> bool:
    return operators.representable(node) and node.dtype != torch.bool and node.source.dtype != torch.bool
