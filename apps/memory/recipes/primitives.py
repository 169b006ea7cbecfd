"""The nodes that only our kernels compute, and the layouts that flow through a graph."""

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch

from apps.memory.recipes import operators
from apps.memory.recipes.graph import Node, Order, aten, blank

VIEWS = ("reshape", "permute", "expand", "slice")
MAX_JOINED = 4  # Every piece of a concatenation is computed at every position.
SMALLEST_SCALE, LARGEST_SCALE = 2.0**-110, 2.0**126  # 2^15 over either is a normal float.


def cast(x: Node, dtype: torch.dtype) -> Node:
    return x if x.dtype == dtype else aten._to_copy(x, dtype=dtype)


def wide(x: Node) -> Node:
    return cast(x, torch.float32)


def reshape(x: Node, shape: Sequence[int]) -> Node:
    x = x.source if x.op == "reshape" else x
    return x if x.shape == tuple(shape) else aten.reshape(x, list(shape))


def permute(x: Node, dims: Sequence[int]) -> Node:
    if x.op == "permute":
        x, dims = x.source, [x["dims"][dim] % x.rank for dim in dims]
    return x if list(dims) == sorted(dims) else aten.permute(x, list(dims))


def inverse(dims: Sequence[int]) -> list[int]:
    return sorted(range(len(dims)), key=list(dims).__getitem__)


def per_channel(x: Node, rank: int) -> Node:
    """A vector, shaped to broadcast along dimension 1."""
    return reshape(x, [x.numel, *[1] * (rank - 2)])


def padded(x: Node, dim: int, size: int) -> Node:
    """With zeros after the end of a dimension."""
    shape = [size - length if each == dim % x.rank else length for each, length in enumerate(x.shape)]
    return aten.cat([x, aten.zeros(shape, dtype=x.dtype, device=x.meta.device)], dim) if shape[dim] else x


def cropped(x: Node, shape: Sequence[int]) -> Node:
    for dim, size in enumerate(shape):
        x = aten.slice(x, dim, 0, size) if size < x.shape[dim] else x
    return x


def channels_last(rank: int) -> Order:
    return (0, *range(2, rank), 1)


def stored(x: Node, layout: Order | None = None, after: Node | None = None) -> Node:
    """`x` in memory, in this layout. By default it keeps the layout of what it is computed from.

    `after` names a node whose kernel works `x` out on the way, and should be the one to store it.
    """
    if x.constant:
        layout = layout or tuple(range(x.rank))
        return permute(aten.contiguous(permute(x, layout)), inverse(layout))
    return Node("stored", {"self": x, "layout": layout, "after": after}, blank(x.shape, x.dtype, layout), own=True)


def binade(x: Node) -> Node:
    """The largest power of two that is at most `x`, kept within range. Dividing by it rounds nothing."""
    x = aten.clamp(x, SMALLEST_SCALE, LARGEST_SCALE)
    if x.constant:
        return aten.exp2(aten.floor(aten.log2(x)))
    return Node("binade", {"self": x}, x.meta, own=True)


def magnitude(x: Node, dims: Sequence[int]) -> Node:
    """The binade of the largest finite value along `dims`."""
    size = aten.abs(wide(x))
    return binade(aten.amax(aten.masked_fill(size, aten.logical_not(aten.lt(size, math.inf)), 0.0), list(dims), True))


def window(x: Node, sizes: Sequence[int], taps: Sequence[int], fill: float, **geometry: Sequence[int]) -> Node:
    """Sliding windows over the last dimensions of `x`, by `stride`, `padding` and `dilation`.

    Those dimensions become `sizes`, and are followed by `taps`. Outside `x`, the value is `fill`.
    """
    shape = [*x.shape[: x.rank - len(taps)], *sizes, *taps]
    return Node("window", {"self": x, "fill": fill, **geometry}, blank(shape, x.dtype), own=True)


def reduce(kind: str, x: Node, dims: Sequence[int], serial: bool = False) -> Node:
    """One loop over `dims`, slowest first. They stay, with a size of 1. One thread runs a `serial` loop."""
    shape = [1 if dim in dims else size for dim, size in enumerate(x.shape)]
    args = {"self": x, "kind": kind, "dims": tuple(dims), "serial": serial}
    return Node("reduce", args, blank(shape, torch.float32), own=True)


def over_windows(kind: str, x: Node, taps: int) -> Node:
    """Reduce the last `taps` dimensions away."""
    return reshape(reduce(kind, x, range(x.rank - taps, x.rank), serial=True), x.shape[:-taps])


def template(writer: Callable[..., None], meta: torch.Tensor, **args: Any) -> Node:
    """A node with a kernel of its own, which also takes in the elementwise work that follows it.

    `writer(kernel, node, finish)` fills in the kernel, and calls `finish(scope, position, value)` with its results.
    """
    return Node("template", {**args, "writer": writer}, meta, own=True)


def is_view(node: Node) -> bool:
    return node.op in VIEWS and not node.constant


def is_elementwise(node: Node) -> bool:
    if node.constant or not operators.representable(node):
        return False
    if node.op == "cat":
        return len(node["tensors"]) <= MAX_JOINED
    return (node.op == "batch_norm" and not node["training"]) or operators.pattern(node) is not None


def computed(node: Node) -> bool:
    """Whether a kernel that needs this node can work it out in place, given its inputs."""
    if is_view(node):
        return operators.representable(node)
    return node.own and (node.op in ("reduce", "window", "template") or is_elementwise(node))


def base(node: Node) -> Node:
    return base(node.source) if is_view(node) else node


def dense_order(meta: torch.Tensor) -> Order:
    return tidy(sorted(range(meta.dim()), key=lambda dim: -meta.stride()[dim]), meta.shape)


def tidy(layout: Sequence[int], shape: Sequence[int]) -> Order:
    """Dimensions of size 1 can go anywhere. Leaving them in place makes equal layouts compare equal."""
    moving = iter([dim for dim in layout if shape[dim] > 1])
    return tuple(next(moving) if size > 1 else dim for dim, size in enumerate(shape))


@cache
def order(node: Node) -> Order:
    """The layout in which the node lies, or in which it is cheapest to compute."""
    return tidy(_order(node), node.shape)


def _order(node: Node) -> Sequence[int]:
    if node.op == "stored":
        return node["layout"] or order(node.source)
    if not (computed(node) or is_elementwise(node)) or node.op == "template":
        return dense_order(node.meta)
    source = node.source
    if node.op == "permute":
        return [[dim % node.rank for dim in node["dims"]].index(dim) for dim in order(source)]
    if node.op == "reshape":
        return dense_order(blank(source.shape, source.dtype, order(source)).reshape(node.shape))
    if node.op == "window":
        return [*order(source), *range(source.rank, node.rank)]
    if node.op in ("slice", "reduce"):
        return order(source)
    plain = tuple(range(node.rank))
    full = [x for x in node.inputs if x.rank == node.rank and (node.op == "cat" or x.shape == node.shape)]
    return next((order(x) for x in full if order(x) != plain and not x.constant), plain)
