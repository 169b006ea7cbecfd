"""A task's list of workloads, and the sizes that lie between them."""

import inspect
import itertools
import math
import numbers
import reprlib
from collections.abc import Callable
from random import Random
from typing import Any

from apps.benchmarks.judge.source import SourceError
from apps.benchmarks.judge.verdict import Axes, Workload

MAX_WORKLOADS = 16
MAX_TEXT = 40
TRIES = 50
EXAMPLE = '({"tokens": 16}, 0.7)'


def read(listed: object, get_inputs: Callable[..., object]) -> list[Workload]:
    """Raises SourceError unless `listed` is a sound WORKLOADS."""
    if not isinstance(listed, list | tuple) or not listed:
        raise SourceError(f"WORKLOADS must be a list of one or more pairs like {EXAMPLE}, not {reprlib.repr(listed)}")
    if len(listed) > MAX_WORKLOADS:
        raise SourceError(f"WORKLOADS has {len(listed):,} entries; the limit is {MAX_WORKLOADS}")
    found: list[Workload] = []
    for index, entry in enumerate(listed):
        place = f"WORKLOADS[{index}]"
        found.append(workload := _workload(entry, place))
        if (first := [other.axes for other in found].index(workload.axes)) < index:
            raise SourceError(f"{place} repeats WORKLOADS[{first}] ({workload.name})")
        try:
            inspect.signature(get_inputs).bind(**workload.axes)
        except TypeError as error:
            raise SourceError(f"get_inputs must take the axes of {place} as keywords: {error}") from error
    heaviest = max(workload.weight for workload in found)
    total = sum(workload.weight / heaviest for workload in found)
    return [Workload(workload.axes, workload.weight / heaviest / total) for workload in found]


def alone(workloads: list[Workload], index: int) -> Workload:
    if not 0 <= index < len(workloads):
        raise SourceError(f"the task has no workload {index}: they count from 0 to {len(workloads) - 1}")
    return Workload(workloads[index].axes, 1.0)


def between(workloads: list[Workload], random: Random) -> list[Axes]:
    """In each gap between neighbouring workloads an odd size, and one as round as both of them if they are round.

    All axes move together, on a logarithmic scale, so that no tensor outgrows its size at both ends.
    """
    listed = [workload.axes for workload in workloads]
    found: list[Axes] = []
    for low, high in neighbours(listed):
        ends = {axis: (count, _counts(high)[axis]) for axis, count in _counts(low).items() if count != high[axis]}
        before = len(found)
        for rounded in (_odd, _aligned):
            if len(found) == before or any(math.gcd(*pair) > 1 for pair in ends.values()):
                drawn = (low | _inside(ends, rounded, random.random()) for _ in range(TRIES))
                found += itertools.islice((axes for axes in drawn if axes not in listed + found), 1)
    return found


def neighbours(listed: list[Axes]) -> list[tuple[Axes, Axes]]:
    """The two ends of each gap."""
    ordered = sorted(listed, key=lambda axes: (_family(axes), _volume(axes)))
    return [(low, high) for low, high in itertools.pairwise(ordered) if _family(low) == _family(high)]


def _workload(entry: Any, place: str) -> Workload:
    if not (isinstance(entry, list | tuple) and len(entry) == 2 and isinstance(entry[0], dict) and entry[0]):
        raise SourceError(f"{place} must be a pair of axes and a weight like {EXAMPLE}, not {reprlib.repr(entry)}")
    axes, weight = entry
    if isinstance(weight, bool) or not isinstance(weight, numbers.Real) or not 0 < weight < 1e300:  # type: ignore[operator]
        raise SourceError(f"the weight of {place} must be a number above 0, not {reprlib.repr(weight)}")
    for axis in axes:
        if not (isinstance(axis, str) and axis.isidentifier() and len(axis) <= MAX_TEXT):
            raise SourceError(f"an axis of {place} must be named like a keyword, not {reprlib.repr(axis)}")
    return Workload({axis: _value(value, f"{axis} in {place}") for axis, value in axes.items()}, float(weight))


def _value(value: Any, place: str) -> int | float | str | bool:
    if isinstance(value, bool) or (type(value) is str and value.isprintable() and len(value) <= MAX_TEXT):
        return value
    if isinstance(value, numbers.Real) and abs(value) < 2**63:  # type: ignore[operator]
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    raise SourceError(f"{place} must be a number, a bool or a short string, not {reprlib.repr(value)}")


def _counts(axes: Axes) -> dict[str, int]:
    return {axis: value for axis, value in axes.items() if type(value) is int and value >= 0}


def _family(axes: Axes) -> str:
    """Only workloads that differ in nothing but their counts have sizes between them."""
    return repr(sorted((axis, "" if axis in _counts(axes) else repr(value)) for axis, value in axes.items()))


def _volume(axes: Axes) -> tuple[int, list[tuple[str, int]]]:
    return math.prod(_counts(axes).values()), sorted(_counts(axes).items())


def _inside(ends: dict[str, tuple[int, int]], rounded: Callable[[float, int, int], int], share: float) -> Axes:
    return {axis: rounded((a + 1) ** (1 - share) * (b + 1) ** share - 1, a, b) for axis, (a, b) in ends.items()}


def _odd(size: float, start: int, end: int) -> int:
    return min(int(size) | 1, max(start, end))


def _aligned(size: float, start: int, end: int) -> int:
    step = math.gcd(start, end)
    return round(size / step) * step
