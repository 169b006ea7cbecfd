"""A convolution as matrix products over a patch of its input in shared memory: the geometry, and what it costs.

The patch holds eight channels of a pixel in 16 bytes, pixel after pixel. A tap of the filter is then just an offset.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from itertools import product

from apps.memory.recipes.graph import Node

ROWS, STRIP, STRIPS = 64, 64, 4  # One instruction makes 64 channels of 64 pixels, and a thread has room for four.
BUFFER_BYTES = 4 * 16 * 72 * 4  # Through which each warp turns its sums, to store along rows.
SHARED_BYTES, PROCESSORS, HERTZ = 228 << 10, 132, 1.7e9
BYTES_PER_CYCLE = 12  # Of one processor, with all of them busy.

Triple = tuple[int, int, int]


@dataclass(frozen=True)
class Axis:
    """Position `q` makes the outputs from `q * spread` on. It reads `(q + offset) * stride + phase + shift`."""

    inputs: int = 1
    outputs: int = 1
    stride: int = 1
    spread: int = 1
    shift: int = 0
    taps: tuple[tuple[int, int, int], ...] = ((0, 0, 0),)  # For each: the phase written, the phase read, the offset.

    @property
    def positions(self) -> int:
        return -(-self.outputs // self.spread)

    @cached_property
    def phases(self) -> int:
        return 1 + max(read for _, read, _ in self.taps)

    @cached_property
    def halo(self) -> int:
        return max(offset for _, _, offset in self.taps)


def axes(conv: Node) -> tuple[Axis, ...]:
    """Always three."""
    found = [Axis()] * (5 - conv.rank)
    for dim in range(2, conv.rank):
        stride, padding, dilation = (conv[name][dim - 2] for name in ("stride", "padding", "dilation"))
        sizes, reaches = (conv.source.shape[dim], conv.shape[dim]), range(conv["weight"].shape[dim])
        if conv["transposed"]:
            moves = [divmod(tap * dilation - padding, stride) for tap in reaches]
            taps = tuple((phase, 0, moves[-1][0] - ahead) for ahead, phase in moves)
            found.append(Axis(*sizes, 1, stride, -moves[-1][0], taps))
        else:
            taps = tuple((0, tap * dilation % stride, tap * dilation // stride) for tap in reaches)
            found.append(Axis(*sizes, stride, 1, -padding, taps))
    return tuple(found)


@dataclass(frozen=True)
class Column:
    """Eight channels at one place in the patch, and the weights that multiply them."""

    offset: int
    half: int = 0  # Of the weights.
    group: int = 0
    taps: tuple[int | None, ...] = ()  # For each phase written along a row. None has weights of zero.


@dataclass(frozen=True)
class Tiling:
    axes: tuple[Axis, ...]
    batch: int
    inputs: int
    outputs: int
    itemsize: int
    precise: bool  # Both operands are split into high and low halves.
    tile: Triple  # The positions of one block.

    @cached_property
    def patch(self) -> Triple:
        depth, height, width = (size + axis.halo for size, axis in zip(self.tile, self.axes, strict=True))
        return depth, height, width

    @property
    def groups(self) -> int:
        return -(-self.inputs // 8)

    @cached_property
    def items(self) -> int:
        return self.groups * math.prod(axis.phases for axis in self.axes) * math.prod(self.patch)

    @property
    def shared(self) -> int:
        return 16 * self.items * (1 + self.precise) + BUFFER_BYTES

    @property
    def plane_strips(self) -> int:
        """A strip runs on through the halo into the next row. What it computes there is dropped."""
        return -(-((self.tile[1] - 1) * self.patch[2] + self.tile[2]) // STRIP)

    @property
    def strips(self) -> int:
        return self.tile[0] * self.plane_strips

    @property
    def counts(self) -> list[int]:
        return [-(-axis.positions // size) for axis, size in zip(self.axes, self.tile, strict=True)]

    @property
    def woven(self) -> int:
        """The rows of a product that one channel takes: its phases along a row, so that they are stored together."""
        return 1 << (self.axes[2].spread - 1).bit_length()

    @property
    def passes(self) -> int:
        return -(-self.outputs * self.woven // ROWS)

    @cached_property
    def columns(self) -> list[list[Column]]:
        """For each phase written in depth and height, in the order in which they lie."""
        found: list[dict[tuple[int, int, int], list[int | None]]] = [
            {} for _ in range(self.axes[0].spread * self.axes[1].spread)
        ]
        products = [(0, 0), (1, 0), (0, 1)] if self.precise else [(0, 0)]
        for number, taps in enumerate(product(*(axis.taps for axis in self.axes))):
            written, read, offsets = zip(*taps, strict=True)
            offset = _flat([*read, *offsets], [*(axis.phases for axis in self.axes), *self.patch])
            for (ours, theirs), group in product(products, range(self.groups)):
                key = ours * self.items + group * self.items // self.groups + offset, theirs, group
                phase = found[written[0] * self.axes[1].spread + written[1]]
                phase.setdefault(key, [None] * self.woven)[written[2]] = number
        return [[Column(*key, tuple(phase[key])) for key in sorted(phase)] for phase in found]

    @property
    def seconds(self) -> float:
        depth, height, width = self.axes
        taps = len(depth.taps) * len(height.taps) * len({tap[1:] for tap in width.taps})
        steps = taps * self.groups * (3 if self.precise else 1) / 2 + depth.spread * height.spread / 2
        multiplying = self.passes * steps * (36 * self.strips + 28)
        rows_read = self.items // self.patch[2] * self.inputs / self.groups
        rows_written = self.tile[0] * self.tile[1] * depth.spread * height.spread * self.outputs
        fresh = math.prod(size * axis.phases for size, axis in zip(self.tile, self.axes, strict=True)) * self.inputs
        touched = rows_read * (self.patch[2] * width.stride + 8)
        elements = 0.7 * fresh + 0.3 * touched + rows_written * (self.tile[2] * width.spread + 8)
        moving = max(self.itemsize, 3) * elements / BYTES_PER_CYCLE  # Narrower ones take as many instructions.
        at_once = min(3, SHARED_BYTES // (self.shared + 1100))
        cycles = max(multiplying, moving) + (min(multiplying, moving) + 3000) / at_once
        return cycles * max(self.batch * math.prod(self.counts) / PROCESSORS, 2) / HERTZ


def _flat(position: list[int], shape: list[int]) -> int:
    return sum(at * math.prod(shape[dim + 1 :]) for dim, at in enumerate(position))


def best_tiling(conv: Node, precise: bool) -> Tiling | None:
    """None if no patch leaves room for a second block, which must work while the first waits for memory."""
    found = depth, height, width = axes(conv)

    def evened(axis: Axis, most: int) -> int:
        return -(-axis.positions // -(-axis.positions // most))

    tiles = {
        (evened(depth, planes), evened(height, rows), evened(width, across))
        for planes in range(1, STRIPS + 1)
        for strips in range(1, STRIPS // planes + 1)
        for rows in range(1, 33)
        if (across := (strips * STRIP + width.halo) // rows - width.halo) > 0
    }
    tilings = [
        Tiling(found, conv.shape[0], conv.source.shape[1], conv.shape[1], conv.dtype.itemsize, precise, tile)
        for tile in sorted(tiles)
    ]
    fitting = [tiling for tiling in tilings if 2 * (tiling.shared + 1100) <= SHARED_BYTES and width.spread <= 8]
    return min(fitting, key=lambda tiling: tiling.seconds, default=None)
