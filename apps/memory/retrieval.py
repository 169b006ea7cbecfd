"""The two nearest-neighbour searches behind a piece of advice."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

from django.db import connection, transaction
from django.db.models import Exists, OuterRef, QuerySet
from django.db.models.expressions import RawSQL
from pgvector.django import L2Distance

from apps.accounts.models import Team
from apps.memory import scoring
from apps.memory.models import Evidence, StoredSituation, Strategy
from apps.memory.scoring import Tally
from apps.memory.situation import Situation

SITUATIONS = 64
OUTCOMES = 1000
CANDIDATES = 50
# With these, a search goes on past rows that a filter removes, and its results come in order.
SETTINGS = {"hnsw.ef_search": "100", "hnsw.iterative_scan": "strict_order", "jit": "off"}


class Outcome(NamedTuple):
    id: int
    direction: str
    previous: str | None
    strategy: int | None
    gain: float
    weight: float


class Candidate(NamedTuple):
    id: int
    slug: str
    revision: int
    prior: float
    predicates: int
    distance: float


@dataclass
class Experience:
    """Nearby outcomes, summed for each thing that has a value."""

    outcomes: list[Outcome]
    total: Tally = field(default_factory=Tally)
    directions: defaultdict[str, Tally] = field(default_factory=lambda: defaultdict(Tally))
    transitions: defaultdict[tuple[str | None, str], Tally] = field(default_factory=lambda: defaultdict(Tally))
    strategies: defaultdict[int | None, Tally] = field(default_factory=lambda: defaultdict(Tally))

    def __post_init__(self) -> None:
        for _, direction, previous, strategy, gain, weight in self.outcomes:
            self.total.add(weight, gain)
            self.directions[direction].add(weight, gain)
            self.transitions[previous, direction].add(weight, gain)
            self.strategies[strategy].add(weight, gain)


@contextmanager
def searching() -> Iterator[None]:
    with transaction.atomic(savepoint=False), connection.cursor() as cursor:
        calls = ", ".join(["set_config(%s, %s, true)"] * len(SETTINGS))
        cursor.execute(f"SELECT {calls}", [part for pair in SETTINGS.items() for part in pair])
        yield


def nearest_situations(situation: Situation, team: Team | None) -> dict[int, float]:
    """The weight of each, heaviest first. One with no evidence that this team may use does not even take a place."""
    near = (
        StoredSituation.objects.filter(Exists(_usable(team).filter(situation=OuterRef("pk"))))
        .annotate(distance=L2Distance("vector", situation.vector))
        .order_by("distance")
        .values_list("id", "distance", "device__name", "dtype")[:SITUATIONS]
    )
    weights = {
        id: scoring.weight(distance, same_device=device == situation.device, same_dtype=dtype == situation.dtype)
        for id, distance, device, dtype in near
    }
    return dict(sorted(weights.items(), key=lambda item: (-item[1], item[0])))


def nearest_outcomes(situation: Situation, team: Team | None) -> list[Outcome]:
    """The newest evidence of the nearest situations."""
    weights = nearest_situations(situation, team)
    newest = _usable(team).filter(situation_id=RawSQL("near.id", [])).order_by("-id")
    sql, params = newest.values_list("id", "direction", "previous", "strategy", "gain")[
        :OUTCOMES
    ].query.sql_with_params()
    with connection.cursor() as cursor:
        # The ORM has no LATERAL, which is what stops the reading at the limit however much evidence there is.
        cursor.execute(
            f"SELECT newest.*, near.weight FROM unnest(%s::bigint[], %s::float8[]) AS near (id, weight), "
            f"LATERAL ({sql}) AS newest LIMIT {OUTCOMES}",
            [list(weights), list(weights.values()), *params],
        )
        return list(map(Outcome._make, cursor.fetchall()))


def nearest_strategies(situation: Situation, strategies: QuerySet[Strategy]) -> list[Candidate]:
    near = strategies.annotate(distance=L2Distance("vector", situation.vector)).order_by("distance")
    rows = near.values_list("id", "slug", "current", "prior", "applies", "distance")[:CANDIDATES]
    return [Candidate(id, slug, current, prior, len(applies), far) for id, slug, current, prior, applies, far in rows]


def _usable(team: Team | None) -> QuerySet[Evidence]:
    return Evidence.objects.counted().visible_to_team(team)
