"""Which strategies promise enough, near a situation, for a verdict, and which have won enough to need none."""

from collections import defaultdict
from typing import NamedTuple

from apps.accounts.models import Team
from apps.memory import retrieval, scoring
from apps.memory.models import Strategy
from apps.memory.situation import Situation

# Another task with the same main operator weighs 0.2 to 0.5, and an unrelated one under 0.1.
LEAST_WINS, LEAST_WEIGHT = 2, 0.4
LEAST_GAIN = 0.03
MOST_LOSSES = 0.25
DOUBTFUL_LOSSES = 0.05
LEAST_PROMISE = 1 / 3  # Of the best value on offer.


class Record(NamedTuple):
    wins: int
    weight: float
    gain: float  # The weighted mean.
    losses: float  # Their share of the weight. A rejection is one.

    @property
    def is_proven(self) -> bool:
        is_known = self.wins >= LEAST_WINS and self.weight >= LEAST_WEIGHT
        return is_known and self.gain >= LEAST_GAIN and self.losses <= MOST_LOSSES

    @property
    def is_doubtful(self) -> bool:
        return self.losses >= DOUBTFUL_LOSSES


def records(situation: Situation, team: Team | None) -> dict[int, Record]:
    """By strategy, from judged outcomes alone. A prior proves nothing."""
    with retrieval.searching():
        outcomes = retrieval.nearest_outcomes(situation, team)
    by_strategy = defaultdict(list)
    for outcome in outcomes:
        if outcome.strategy and outcome.weight:
            by_strategy[outcome.strategy].append(outcome)
    return {strategy: _record(own) for strategy, own in by_strategy.items()}


def promising(strategies: list[Strategy], known: dict[int, Record]) -> list[int]:
    """The ids of those worth a verdict now. A direction that fits well may have only a feeble recipe left."""
    tallies = {pk: scoring.Tally(record.weight, record.weight * record.gain) for pk, record in known.items()}
    values = {item.pk: scoring.value(item.prior, tallies.get(item.pk, scoring.Tally())) for item in strategies}
    best = max(values.values())
    return [pk for pk, value in values.items() if value >= min(best, LEAST_PROMISE * best)]


def _record(outcomes: list[retrieval.Outcome]) -> Record:
    weight = sum(item.weight for item in outcomes)
    gain = sum(item.weight * item.gain for item in outcomes) / weight
    losses = sum(item.weight for item in outcomes if item.gain < 0) / weight
    return Record(sum(item.gain > 0 for item in outcomes), weight, gain, losses)
