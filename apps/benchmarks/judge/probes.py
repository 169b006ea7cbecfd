"""The kinds of input on which a kernel is tried, and the error allowed on each."""

import secrets
from dataclasses import dataclass, field

import torch

from apps.benchmarks.judge import compare
from apps.benchmarks.judge.verdict import Precision

STANDARD_ERROR = 1e-4
RANGE_ERROR = 1e-2
LAST_PLACES = 3
MARGIN = 4  # Times the reference's own error.
PARTS, UNEVEN = 64, 4.0
USELESS = 0.1  # An allowance above this would pass wrong answers.


@dataclass(frozen=True)
class Kind:
    name: str
    signed: tuple[int, ...] = ()  # The input blocks whose elements get random signs.
    scale: float = 1.0
    is_uneven: bool = False  # Each part has a scale of its own, which an average over the elements does not erase.

    @property
    def is_range(self) -> bool:
        return not 1e-3 < self.scale < 1e3

    def __str__(self) -> str:
        changes = ["with random signs"] * bool(self.signed) + [f"scaled by {self.scale:g}"] * (self.scale != 1)
        changes += ["scaled part by part"] * self.is_uneven
        return " ".join(["the task's inputs", " and ".join(changes)]).strip()


PLAIN = Kind("plain")
SCALES = {"large": 16.0, "small": 1 / 16, "huge": 1e5, "tiny": 1e-5}


@dataclass(frozen=True)
class Probe:
    kind: Kind
    seed: int = field(default_factory=lambda: secrets.randbits(62))


def apply(probe: Probe, index: int, values: torch.Tensor, *, stir: bool) -> None:
    """Change the floats of one input block in place. `stir` makes new values for a task that repeats its own.

    Raises OverflowError if the dtype cannot hold them.
    """
    kind, is_signed = probe.kind, index in probe.kind.signed
    if not (is_signed or stir or kind.scale != 1 or kind.is_uneven):
        return
    generator = torch.Generator(values.device).manual_seed(probe.seed + index + 1)
    top = compare.largest(values)
    if top == 0 and is_signed:  # Zeros, such as a first hidden state, have no sign to vary.
        values.uniform_(0, 1, generator=generator)
        top = 1.0
    has_mask = not top < compare.SMALLEST_FILL and compare.scale(values) < top / compare.FILL_GAP
    if (compare.SMALLEST_FILL if has_mask else top) * kind.scale * UNEVEN**kind.is_uneven > torch.finfo(
        values.dtype
    ).max:
        raise OverflowError
    if kind.is_uneven and not has_mask:
        count = min(PARTS, values.numel())
        powers = values.new_empty(count, 1).uniform_(-1, 1, generator=generator)
        values.view(-1)[: values.numel() // count * count].view(count, -1).mul_(UNEVEN**powers)
    for _, (piece,) in compare.chunks(values):
        changed = piece.clone() if has_mask else piece
        if is_signed:
            changed.copysign_(torch.empty_like(piece).uniform_(-1, 1, generator=generator))
        if stir:
            changed.mul_(torch.empty_like(piece).uniform_(0.5, 1, generator=generator))
        if kind.scale != 1:
            changed.mul_(kind.scale)
        if has_mask:
            torch.where(piece.abs() < compare.SMALLEST_FILL, changed, piece, out=piece)


def floor(dtype: torch.dtype, precision: Precision) -> float:
    return max(LAST_PLACES * torch.finfo(dtype).eps, 0 if precision == Precision.EXACT else STANDARD_ERROR)


def allowance(reference_error: float, dtype: torch.dtype, kind: Kind, precision: Precision) -> float:
    return max(MARGIN * reference_error, floor(dtype, precision), RANGE_ERROR * kind.is_range)
