"""What a kernel was validated for, and what export found out about calling it."""

import ast
import math
import pprint
from dataclasses import asdict, dataclass
from typing import Self

from .nests import Outline

Axes = dict[str, int | float | str | bool]


@dataclass(frozen=True)
class Span:
    """The sizes from one workload to the next, from which the judge drew an unseen one."""

    low: Axes
    high: Axes
    sample: Axes
    steps: dict[str, int]  # For each axis that moves, what its values are multiples of.
    readings: dict[str, tuple[int, int, int]]  # An axis shows in this one of `nests.numbers`, with a slope and offset.

    def locate(self, numbers: list[int]) -> Axes | None:
        """The axes that would give these sizes, if they lie in the span. As in the judge, all move together."""
        axes, earliest, latest = dict(self.low), 0.0, 1.0
        for axis, (position, slope, offset) in self.readings.items():
            start, end, step = int(self.low[axis]), int(self.high[axis]), self.steps[axis]
            axes[axis] = value = (numbers[position] - offset) // slope if position < len(numbers) else -1
            if value % step or not min(start, end) <= value <= max(start, end):
                return None
            edges = (max(value - step / 2, -0.5), value + step / 2)
            shares = [math.log((edge + 1) / (start + 1), (end + 1) / (start + 1)) for edge in edges]
            earliest, latest = max(earliest, min(shares)), min(latest, max(shares))
        return axes if earliest <= latest else None


@dataclass(frozen=True)
class Interface:
    device: str  # "cpu" or "cuda"
    capability: tuple[int, int] | None
    training: tuple[bool, ...]  # The judged mode, then the other if the reference does the same in both.
    gradients: bool
    tolerance: float
    workloads: tuple[Axes, ...]
    forms: tuple[str, ...]  # Of each workload's inputs, as `nests.settled` leaves them.
    spans: tuple[Span, ...]
    ranges: dict[int, tuple[float, float]]  # Of the numbers among the leaves of the inputs that the task draws.
    names: tuple[str, ...]  # Of the reference's arguments.
    inputs: Outline
    mutated: tuple[int, ...]  # Among the leaves of the inputs.
    outputs: Outline | None  # None if no operator can return them.
    returned: tuple[int | None, ...]  # For each leaf of the outputs, the leaf of the inputs that it is.
    weights: dict[str, str]  # Their forms, by path.
    parameters: tuple[str, ...]
    attributes: tuple[str, ...]  # Tensors that do not move with their module.
    state: tuple[str, ...]  # Those that a call updates.
    fixed: tuple[str, ...] = ()  # Those whose initial values the kernel may rely on.
    tied: tuple[tuple[str, str], ...] = ()  # Parameters that are another, which comes second.
    packs: bool = True  # Whether the kernel keeps anything that it worked out from the weights.
    capturable: bool = True

    def dumps(self) -> str:
        return pprint.pformat(asdict(self), width=120, sort_dicts=False) + "\n"

    @classmethod
    def loads(cls, text: str) -> Self:
        fields = ast.literal_eval(text)
        return cls(**fields | {"spans": tuple(Span(**span) for span in fields["spans"])})
