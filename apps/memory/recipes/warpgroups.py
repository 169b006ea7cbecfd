"""A convolution on Hopper's tensor cores, in one kernel that reads and writes the task's own layout."""

import math
from collections.abc import Callable
from itertools import accumulate
from pathlib import Path
from string import Template

import torch

from apps.benchmarks.judge.verdict import Precision
from apps.memory.recipes import direct, linear_maps
from apps.memory.recipes.graph import Node, Program, aten, blank, literal
from apps.memory.recipes.indexing import Index
from apps.memory.recipes.kernel import Kernel
from apps.memory.recipes.patches import ROWS, Column, Tiling, best_tiling
from apps.memory.recipes.primitives import cast, magnitude, padded, permute, reshape, stored, template, wide
from apps.memory.recipes.scopes import Position, Scope

KERNEL = Template(Path(__file__).with_name("warpgroups.cu").read_text().strip())
THREADS, MOST_LOADS, MOST_COLUMNS = 128, 80, 2048
HEADROOM = 2.0**14
FULL_CHANNELS = 32  # cuDNN takes as long over fewer.
FLOAT_RATE, TENSOR_RATE, BYTE_RATE = 34e12, 550e12, 2.6e12


def convolve(program: Program, conv: Node, like: Node | None = None) -> Node | None:
    """None where another way should be faster. It is as precise as PyTorch is with this convolution, or with `like`."""
    if program.capability != 90 or program.job.precision == Precision.EXACT:
        return None
    if not linear_maps.is_layer(conv, "convolution") or conv["groups"] > 8:
        return None
    coarse = conv.dtype != torch.float32 or linear_maps.rounds_to_tf32(program, like or conv)
    tiling = best_tiling(conv, precise=not coarse)
    if not tiling or sum(map(len, tiling.columns)) > MOST_COLUMNS or not worthwhile(program, conv, tiling):
        return None
    weight = wide(conv["weight"])
    weight = linear_maps.ungrouped(weight, conv["groups"]) if conv["groups"] > 1 else weight
    weight = permute(weight, [1, 0, *range(2, conv.rank)]) if conv["transposed"] else weight
    weight = reshape(weight, [tiling.outputs, tiling.inputs, -1])
    scale = magnitude(weight, [1, 2]) / HEADROOM
    packed, scale = _fragments(weight / scale, tiling), reshape(scale, [tiling.outputs, 1])
    shift = reshape(wide(conv["bias"]), scale.shape) if conv["bias"] else aten.zeros_like(scale)
    affine = stored(padded(aten.cat([scale, shift], 1), 0, tiling.passes * ROWS // tiling.woven))
    meta = blank(conv.shape, torch.float32)
    result = template(convolution, meta, self=wide(conv.source), weight=packed, affine=affine, tiling=tiling)
    return cast(result, conv.dtype)


def worthwhile(program: Program, conv: Node, tiling: Tiling) -> bool:
    work, read, written = linear_maps.flops(conv), conv.source.numel, conv.numel
    if tiling.precise or direct.suits(program, conv):
        rival = work * conv["groups"] / FLOAT_RATE + 4 * (read + written) * (1 + conv["transposed"]) / BYTE_RATE
    else:  # cuDNN in 16 bits, with its passes to change the layout and, from float32, to measure the range.
        work *= max(conv["groups"], FULL_CHANNELS // tiling.inputs)
        rival = work / TENSOR_RATE + conv.dtype.itemsize * (3 * read + 2 * written) / BYTE_RATE
    return tiling.seconds < rival


def _steps(tiling: Tiling) -> tuple[int, list[list[Column]]]:
    """How many instructions are issued together, and the columns, padded to fill them.

    Each takes two columns. With a fourth, the registers run out and the compiler makes each wait for the last.
    """

    def filled(count: int, together: int) -> int:
        return -(-count // (2 * together)) * 2 * together

    together = min((3, 2, 1), key=lambda n: sum(filled(len(p), n) for p in tiling.columns) * (1 + 0.4 / n))
    nothing = (None,) * tiling.woven
    return together, [
        phase + [Column(phase[-1].offset, taps=nothing) for _ in range(filled(len(phase), together) - len(phase))]
        for phase in tiling.columns
    ]


def _fragments(weight: Node, tiling: Tiling) -> Node:
    """In the order in which threads hold them: [pass, step, thread, 8]."""
    channels, taps = ROWS // tiling.woven, weight.shape[2]
    weight = padded(padded(padded(weight, 0, tiling.passes * channels), 1, 8 * tiling.groups), 2, taps + 1)
    high = cast(weight, torch.float16)
    halves = aten.cat([high, cast(weight - wide(high), torch.float16)], 1) if tiling.precise else high
    halves = permute(reshape(halves, [weight.shape[0], -1, 8, taps + 1]), [0, 1, 3, 2])
    picks = [
        (column.half * tiling.groups + column.group) * (taps + 1) + (taps if tap is None else tap)
        for phase in _steps(tiling)[1]
        for column in phase
        for tap in column.taps
    ]
    picked = aten.index_select(reshape(halves, [weight.shape[0], -1, 8]), 1, literal(torch.tensor(picks)))
    picked = permute(reshape(picked, [tiling.passes, channels, -1, 2, tiling.woven, 8]), [0, 2, 1, 4, 3, 5])
    return stored(permute(reshape(picked, [-1, 4, 2, 8, 2, 4, 2]), [0, 1, 3, 5, 4, 2, 6]))


def convolution(kernel: Kernel, node: Node, finish: Callable[[Scope, Position, str], None]) -> None:
    tiling, source = node["tiling"], node.source

    def position(x: Node) -> Position:
        return tuple(map(Index.over, ["sample", "channel", *"zyx"[5 - x.rank :]], x.shape))

    reading, writing = Scope(kernel, 1, source.numel + 1), Scope(kernel, 1, node.numel)
    value = reading.value(source, position(source), whole=False)
    reading.body.append(f"values[i][c] = inside && group * 8 + c < {tiling.inputs} ? {value} : 0.0f;")
    finish(writing, position(node), "sum")

    together, phases = _steps(tiling)
    columns = [column.offset for phase in phases for column in phase]
    each = -(-tiling.items // THREADS)
    rounds = -(-each * min(tiling.inputs, 8) // MOST_LOADS)
    sizes = {"tile": tiling.tile, "patch": tiling.patch, "tiles": tiling.counts}
    for name in ("inputs", "outputs", "stride", "spread", "shift", "phases"):
        sizes[name] = [getattr(axis, name) for axis in tiling.axes]
    text = KERNEL.substitute(
        {f"{name}_{dim}": size for name, triple in sizes.items() for dim, size in zip("zyx", triple, strict=True)},
        places=", ".join(str(a | b - a << 16) for a, b in zip(columns[::2], columns[1::2], strict=True)),
        starts=", ".join(map(str, accumulate((len(phase) // 2 for phase in phases), initial=0))),
        steps=len(columns) // 2,
        together=together,
        loads=-(-each // rounds),
        weight=kernel.reading(node["weight"]),
        affine=kernel.reading(node["affine"]),
        **{name: int(getattr(tiling, name)) for name in ("items", "groups", "inputs", "outputs", "precise")},
        **{name: getattr(tiling, name) for name in ("strips", "plane_strips", "woven", "passes")},
    )
    kernel.shared, kernel.at_once = tiling.shared, 3
    kernel.compose(text, [reading, writing], blocks=tiling.batch * math.prod(tiling.counts), threads=THREADS)
