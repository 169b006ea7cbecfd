"""The arithmetic of memory, as pure functions. docs/method.md explains each formula."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from apps.benchmarks.judge.verdict import Outcome, Verdict

PRIOR_WEIGHT = 3  # A prior counts as much as this many outcomes in the very same situation.
FAILURE = -0.1
REAL_WIN = math.log(1.1)
RECALLED_MOVES = 3
AGE_DECAY = 0.5
OTHER_DEVICE = 0.5
OTHER_DTYPE = 0.5
SATURATED = 0.75
FIT = 0.3
NEARNESS = 0.2
PREDICATE = 0.02
EXPLORATION = 0.15
RECENT = 8


@dataclass(slots=True)
class Tally:
    """Weighted outcomes."""

    weight: float = 0.0
    gains: float = 0.0

    def add(self, weight: float, gain: float) -> None:
        self.weight += weight
        self.gains += weight * gain


def gain(parent: Verdict, child: Verdict) -> float:
    """The log of how much faster a step made its parent. Each speedup is over eager as timed beside it."""
    if child.verdict == Outcome.REJECTED:
        return FAILURE
    if not (parent.timing and child.timing and parent.speedup and child.speedup):
        return 0.0
    if child.timing.low <= parent.timing.high and parent.timing.low <= child.timing.high:
        return 0.0
    return max(-1.0, min(1.0, math.log(child.speedup / parent.speedup)))


def similarity(distance: float) -> float:
    return math.exp(-(distance**2))


def weight(distance: float, *, same_device: bool, same_dtype: bool) -> float:
    return similarity(distance) * (1 if same_device else OTHER_DEVICE) * (1 if same_dtype else OTHER_DTYPE)


def value(prior: float, tally: Tally) -> float:
    return (PRIOR_WEIGHT * prior + tally.gains) / (PRIOR_WEIGHT + tally.weight)


def attention(gains: Sequence[float]) -> list[float]:
    """A weight for each of these moves, oldest first. Recent and fruitful ones weigh most."""
    raw = [math.exp(gain - AGE_DECAY * age) for age, gain in enumerate(reversed(gains))]
    return [item / sum(raw) for item in reversed(raw)]


def exploration(total: float, own: float) -> float:
    return EXPLORATION * math.sqrt(math.log(1 + total) / (1 + own))


def drift(origin: Sequence[float], wins: Sequence[Sequence[float]]) -> list[float]:
    """A vector that starts at `origin` and moves toward the situations in which it won."""
    return [
        (PRIOR_WEIGHT * start + sum(rest)) / (PRIOR_WEIGHT + len(wins))
        for start, *rest in zip(origin, *wins, strict=True)
    ]


def turned_bad(recent: Sequence[float]) -> bool:
    """Whether the latest gains, at least five of them, are mostly losses and a loss on the whole."""
    return len(recent) >= 5 and sum(recent) < 0 and 2 * sum(gain < 0 for gain in recent) > len(recent)
