"""Who and what holds the records, and which strategies have gained most."""

from collections.abc import Mapping
from typing import NamedTuple

from django.db.models import Avg, Count, F, FloatField, Q, QuerySet, Sum
from django.db.models.functions import Cast, Coalesce, Exp, NullIf

from apps.accounts.models import User
from apps.benchmarks.models.boards import BoardQuerySet
from apps.memory.models import Strategy

NEWEST_OUTCOMES = 10_000


class Grouping(NamedTuple):
    name: F | Coalesce
    blank: str  # What the records without a name are called.


GROUPINGS = {
    "suite": Grouping(F("revision__task__suite"), "In no suite"),
    "team": Grouping(F("revision__task__team__name"), "In no team"),
    "person": Grouping(Coalesce("holder__username", "debut__runs__author__username"), "Nobody signed in"),
    "model": Grouping(F("debut__runs__model"), "No LLM"),
}
STANDING_COLUMNS = ["name", "records", "geomean", "geomean_vs_compile", "best"]


def standings_of(boards: BoardQuerySet, by: str) -> QuerySet:
    rows = boards.current().standings(GROUPINGS[by].name)
    if by != "model":
        return rows
    priced = rows.annotate(dollars=Coalesce(Avg(Cast("debut__runs__cost", FloatField())), 0.0))
    return priced.annotate(speedup_per_dollar=F("geomean") / NullIf("dollars", 0.0))


def strategy_standings_of(evidence: QuerySet, user: User) -> list[Mapping[str, object]]:
    """What each promoted strategy gained in the newest of these outcomes."""
    older = evidence.order_by("-id").values_list("pk", flat=True)[NEWEST_OUTCOMES:].first()
    return list(
        evidence.filter(pk__gt=older or 0, strategy__in=Strategy.objects.promoted_for(user))
        .values(slug=F("strategy__slug"), title=F("strategy__current__title"))
        .annotate(tries=Count("*"), wins=Count("pk", filter=Q(gain__gt=0)), total=Sum("gain"), mean=Exp(Avg("gain")))
        .order_by("-total", "slug")
    )
