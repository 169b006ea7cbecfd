"""A float32 convolution on a GPU's ordinary cores, for filters too shallow to fill its tensor cores."""

import math
from collections.abc import Callable

import torch

from apps.memory.recipes.graph import Node, Program, aten, blank, literal
from apps.memory.recipes.indexing import Index, divisors, unflatten
from apps.memory.recipes.kernel import Kernel
from apps.memory.recipes.linear_maps import is_layer, with_bias
from apps.memory.recipes.primitives import cropped, padded, permute, reshape, stored, template, wide, window
from apps.memory.recipes.scopes import Position, Scope

MOST_CHANNELS, MOST_PRODUCTS = 8, 300  # Of the input, and for each output.
SUMS, THREADS = 64, 128
UNROLLED_TAPS = 49
PIECES = """\
__shared__ __align__(16) float filters[{weights}];
const Int tile = blockIdx.x % {tiles}, spot = Int(blockIdx.x / {tiles}) * {threads} + threadIdx.x;
for (int i = threadIdx.x; i < {weights}; i += {threads}) filters[i] = {pointer}[tile * {weights} + i];
__syncthreads();
if (spot >= {spots}) return;
@
// The last rows overlap those before them, so that none needs a test.
const Int first = min(Int(({row}) * {rows}), Int({last}));
float sums[{outputs}][{rows}] = {{}};
#pragma unroll {ahead}
for (Int channel = 0; channel < {channels}; ++channel) {{
#pragma unroll {unrolled}
for (Int at = 0; at < {taps}; ++at) {{
@
}}
}}
#pragma unroll
for (Int o = 0; o < {outputs}; ++o) {{
@
}}"""


def suits(program: Program, conv: Node) -> bool:
    if not is_layer(conv, "convolution") or conv.dtype != torch.float32:
        return False
    channels, taps = conv.source.shape[1] // conv["groups"], math.prod(conv["weight"].shape[2:])
    if conv["transposed"]:
        if conv["groups"] > 1 or set(conv["dilation"]) != {1}:
            return False
        taps = math.prod(len(offsets) for offsets in _offsets(conv))
    # A small filter over more channels gains only if it would have to change its layout for the tensor cores.
    apart = channels % 8 or sum(node.op == "convolution" for node in program.nodes) == 1
    shallow = channels <= MOST_CHANNELS or (apart and channels * taps <= SUMS)
    return shallow and channels * taps <= MOST_PRODUCTS and (conv["groups"] == 1 or conv.shape[1] > conv["groups"])


def convolve(conv: Node) -> Node:
    if conv["transposed"]:
        return with_bias(_transposed(conv), conv)
    geometry = {name: conv[name] for name in ("stride", "padding", "dilation")}
    windows = window(conv.source, conv.shape[2:], conv["weight"].shape[2:], 0.0, **geometry)
    return with_bias(_filtered(windows, conv["weight"], conv["groups"]), conv)


def _offsets(conv: Node) -> list[range]:
    """Along each dimension, the inputs that reach outputs `q * stride` to `q * stride + stride - 1`, relative to q."""
    geometry = zip(conv["weight"].shape[2:], conv["stride"], conv["padding"], strict=True)
    return [range(-((size - 1 - pad) // stride), (stride - 1 + pad) // stride + 1) for size, stride, pad in geometry]


def phase_weights(conv: Node) -> tuple[Node, list[int]]:
    """A transposed convolution is an ordinary one with a set of outputs for each phase of its stride.

    Returns its weights, as [outputs, *phases, inputs, *taps], and its padding.
    """
    weight, count = conv["weight"], conv.rank - 2
    for dim, offsets, stride, pad in zip(
        range(2, conv.rank), _offsets(conv), conv["stride"], conv["padding"], strict=True
    ):
        size = weight.shape[dim]
        taps = [phase + pad - offset * stride for phase in range(stride) for offset in offsets]
        picks = literal(torch.tensor([tap if 0 <= tap < size else size for tap in taps]))
        weight = aten.index_select(padded(weight, dim, size + 1), dim, picks)
    pairs = [size for pair in zip(conv["stride"], map(len, _offsets(conv)), strict=True) for size in pair]
    weight = reshape(weight, [*weight.shape[:2], *pairs])
    dims = [1, *range(2, 2 + 2 * count, 2), 0, *range(3, 2 + 2 * count, 2)]
    return permute(weight, dims), [-offsets.start for offsets in _offsets(conv)]


def _transposed(conv: Node) -> Node:
    count, strides = conv.rank - 2, conv["stride"]
    weight, padding = phase_weights(conv)
    weight = reshape(weight, [conv.shape[1] * math.prod(strides), *weight.shape[1 + count :]])
    sizes = [-(-size // stride) for size, stride in zip(conv.shape[2:], strides, strict=True)]
    ones = [1] * count
    phases = _filtered(
        window(conv.source, sizes, weight.shape[2:], 0.0, stride=ones, padding=padding, dilation=ones), weight, 1
    )
    if set(strides) == {1}:
        return phases
    dims = [0, 1, *(dim for each in range(count) for dim in (2 + count + each, 2 + each))]
    woven = permute(reshape(phases, [*conv.shape[:2], *strides, *sizes]), dims)
    return cropped(reshape(woven, [*conv.shape[:2], *(a * b for a, b in zip(sizes, strides, strict=True))]), conv.shape)


def _filtered(windows: Node, weight: Node, groups: int) -> Node:
    channels, rank = weight.shape[0], weight.rank
    outputs = max(divisors(channels // groups, 16))
    packed = stored(permute(reshape(wide(weight), [channels // outputs, outputs, weight.numel // channels]), [0, 2, 1]))
    meta = blank([windows.shape[0], channels, *windows.shape[2:rank]], torch.float32)
    return template(convolution, meta, windows=windows, weight=packed, groups=groups)


def convolution(kernel: Kernel, node: Node, finish: Callable[[Scope, Position, str], None]) -> None:
    """Each thread sums a few rows of a few output channels. A warp lies along a row, so its accesses are contiguous."""
    windows, (tiles, products, outputs) = node["windows"], node["weight"].shape
    channels, along = windows.shape[1] // node["groups"], node.rank - 2 if node.rank > 3 else 0
    rows, taps = min(node.shape[along], 8, SUMS // outputs), products // channels
    grid = [1 if dim == 1 else -(-size // rows) if dim == along else size for dim, size in enumerate(node.shape)]
    spots, tile = math.prod(grid), Index.over("tile", tiles)
    place = list(unflatten(Index.over("spot", spots), grid))
    head, inner, tail = Scope(kernel, 1, spots), Scope(kernel, rows, windows.numel + 1), Scope(kernel, rows, node.numel)
    row, lane = head.text(place[along]), "k" if rows > 1 else "0"
    place[along] = Index.over("first", node.shape[along] - rows + 1) + Index.over("k", rows)

    place[1] = tile // (tiles // node["groups"]) * channels + Index.over("channel", channels)
    value = inner.value(windows, (*place, *unflatten(Index.over("at", taps), windows.shape[node.rank :])), whole=False)
    weight = f"filters[(channel * {taps} + at) * {outputs} + o]"
    total = f"sums[o][{lane}]"
    inner.body += ["#pragma unroll", f"for (int o = 0; o < {outputs}; ++o) {total} = fmaf({value}, {weight}, {total});"]
    place[1] = tile * outputs + Index.over("o", outputs)
    finish(tail, tuple(place), total)

    text = PIECES.format(
        weights=products * outputs,
        pointer=kernel.reading(node["weight"]),
        last=node.shape[along] - rows,
        unrolled=taps if taps <= UNROLLED_TAPS else windows.shape[-1],
        ahead=max(1, 4 // taps),  # Keeps several loads in flight.
        threads=THREADS,
        tiles=tiles,
        spots=spots,
        row=row,
        rows=rows,
        outputs=outputs,
        channels=channels,
        taps=taps,
    )
    kernel.compose(text, [head, inner, tail], blocks=-(-spots // THREADS) * tiles, threads=THREADS)
