"""The shapes of a run page: the tree of attempts, and the curve of the best so far. Places are in percent."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from apps.benchmarks.models import Evaluation
from apps.optimizer.models import Step

MAX_DEPTH = 4
MAX_LABELS = 16
TOP, BOTTOM, FLOOR = 6.0, 80.0, 88.0


class Branch(NamedTuple):
    step: Step
    depth: int
    parent: int | None  # Its number.


class Level(NamedTuple):
    name: str
    speedup: float
    y: float


class Point(NamedTuple):
    step: Step
    x: float
    y: float
    kind: str  # "best", "correct" or "failed"
    labelled: bool


class Curve(NamedTuple):
    ticks: list[Level]
    levels: list[Level]
    points: list[Point]
    segments: list[tuple[float, float, float, float]]

    @property
    def has_failures(self) -> bool:
        return any(point.kind == "failed" for point in self.points)


def tree(steps: Sequence[Step]) -> list[Branch]:
    """Depth first. The child that the search went on from continues a line; the others are set in."""
    children: dict[int | None, list[Step]] = defaultdict(list)
    for step in steps:
        children[step.parent_id].append(step)

    def below(parent: Step | None, depth: int) -> list[Branch]:
        branches = []
        siblings = children[parent.pk if parent else None]
        line = max(siblings, key=lambda step: (bool(children[step.pk]), step.number), default=None)
        for step in sorted(siblings, key=lambda step: step is line):
            level = depth if step is line else min(depth + 1, MAX_DEPTH)
            branches += [Branch(step, level, parent.number if parent else None), *below(step, level)]
        return branches

    return below(None, 0)


def curve(steps: Sequence[Step], measured: Evaluation | None) -> Curve:
    """On a logarithmic axis, against the baselines and the limit that `measured` found."""
    done = [step for step in steps if step.finished_at]
    speedups = {step: step.speedup for step in done if step.evaluation and not step.evaluation.disqualified_at}
    baselines = _baselines(measured)
    values = [*baselines.values(), *filter(None, speedups.values())]
    low, high = math.floor(math.log2(min(values))), max(1, math.ceil(math.log2(max(values))))

    def y(speedup: float) -> float:
        return BOTTOM - (BOTTOM - TOP) * (math.log2(speedup) - low) / (high - low)

    points, segments, best, since = [], [], 1.0, 0.0
    for index, step in enumerate(done):
        x, speedup = 100 * (index + 1) / (len(done) + 1), speedups.get(step)
        kind = "failed" if not speedup else "best" if speedup > best and (step.gain or 0) > 0 else "correct"
        if speedup and kind == "best":
            segments += [(since, y(best), x, y(best)), (x, y(best), x, y(speedup))]
            best, since = speedup, x
        points.append(Point(step, x, y(speedup) if speedup else FLOOR, kind, index % -(-len(done) // MAX_LABELS) == 0))
    segments.append((since, y(best), 100.0, y(best)))
    ticks = [Level("", 2.0**power, y(2.0**power)) for power in range(low, high + 1, -(-(high - low) // 6))]
    return Curve(ticks, [Level(name, value, y(value)) for name, value in baselines.items()], points, segments)


def _baselines(measured: Evaluation | None) -> dict[str, float]:
    if not measured or not (timing := measured.report.timing):
        return {"eager": 1.0}
    profile = measured.report.profile
    times = {"eager": timing.eager_ms, "compile": timing.compile_ms, "limit": profile.limit_ms if profile else None}
    return {name: timing.eager_ms / ms for name, ms in times.items() if ms}
