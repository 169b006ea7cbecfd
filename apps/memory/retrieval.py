"""The two nearest-neighbour searches behind a piece of advice."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from django.core.exceptions import EmptyResultSet
from django.db import connection, transaction
from django.db.models import BooleanField, F, Func, IntegerField, OuterRef, QuerySet, Subquery
from django.db.models.expressions import Combinable, RawSQL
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
        StoredSituation.objects.alias(newest=Subquery(_newest(team, OuterRef("pk")).values("id")[:1]))
        .filter(newest__isnull=False)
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
    newest = _newest(team, RawSQL("near.id", []))
    rows = newest.values_list("id", "direction", "previous", "strategy", "gain")
    source = "unnest(%s::bigint[], %s::float8[]) AS near (id, weight)"
    found = _in_turn(rows[:OUTCOMES], source, [list(weights), list(weights.values())], OUTCOMES)
    return [Outcome._make([*outcome, weight]) for _, weight, *outcome in found]


def nearest_strategies(situation: Situation, strategies: QuerySet[Strategy]) -> list[Candidate]:
    return list(map(Candidate._make, _nearest(situation, strategies)))


def first_direction(
    situation: Situation, strategies: QuerySet[Strategy], directions: list[str]
) -> tuple[str | None, list[Candidate]]:
    """The first of the directions that has any of these strategies, and its nearest."""
    own = _nearest(situation, strategies.filter(direction_id=RawSQL("wanted.slug", [])))
    found = _in_turn(own, "unnest(%s::text[]) AS wanted (slug)", [directions], CANDIDATES)
    first = found[0][0] if found else None
    return first, [Candidate(*candidate) for direction, *candidate in found if direction == first]


def _nearest(situation: Situation, strategies: QuerySet[Strategy]) -> QuerySet[Strategy, Any]:
    count = "(SELECT count(*) FROM jsonb_object_keys(%(expressions)s))"
    keys = Func("applies", template=count, output_field=IntegerField())
    near = strategies.annotate(predicates=keys, distance=L2Distance("vector", situation.vector))
    rows = near.values_list("id", "slug", "current", "prior", "predicates", "distance")
    # The sum forces an exact sort. Every win moves a vector, and HNSW can lose a row among its earlier versions.
    return rows.order_by(F("distance") + 0)[:CANDIDATES]


def _in_turn(rows: QuerySet[Any, Any], source: str, values: list[Any], limit: int) -> list[tuple[Any, ...]]:
    """Each row of `source`, joined to its `rows`. The ORM has no LATERAL, which is what stops reading at the limit."""
    try:
        sql, params = rows.query.sql_with_params()
    except EmptyResultSet:
        return []
    with connection.cursor() as cursor:
        cursor.execute(f"SELECT * FROM {source}, LATERAL ({sql}) AS own LIMIT {limit}", [*values, *params])
        return cursor.fetchall()


def _newest(team: Team | None, situation: Combinable) -> QuerySet[Evidence]:
    """An array and not an equality, so that only the situation's index gives this order.

    Where one situation holds most of the evidence, PostgreSQL would otherwise read it all in search of a rare one's.
    """
    is_in = Func(
        "situation", situation, arg_joiner=" = ANY(ARRAY[", template="%(expressions)s])", output_field=BooleanField()
    )
    return Evidence.objects.counted().visible_to_team(team).filter(is_in).order_by("situation_id", "-id")
