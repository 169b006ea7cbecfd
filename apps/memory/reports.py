"""What evidence says on the whole, for pages. Runs weigh it by situation instead; here every outcome counts once."""

from collections import defaultdict
from typing import Any

from django.db.models import Avg, Count, F, Q, QuerySet, Value

from apps.memory import scoring
from apps.memory.models import Evidence
from apps.memory.retrieval import Experience, Outcome

LATEST = 2000


def latest(evidence: QuerySet[Evidence]) -> Experience:
    rows = evidence.order_by("-id").values_list("id", "direction", "previous", "strategy", "gain", Value(1.0))
    return Experience(list(map(Outcome._make, rows[:LATEST])))


def turned_bad(experience: Experience) -> set[int]:
    gains = defaultdict(list)
    for outcome in experience.outcomes:
        if outcome.strategy:
            gains[outcome.strategy].append(outcome.gain)
    return {strategy for strategy, newest in gains.items() if scoring.turned_bad(newest[: scoring.RECENT])}


def by_device(evidence: QuerySet[Evidence], experience: Experience) -> list[dict[str, Any]]:
    """Of the outcomes that `latest` took from this evidence."""
    evidence = evidence.filter(pk__gte=experience.outcomes[-1].id) if experience.outcomes else evidence.none()
    counts = {"wins": Q(gain__gt=0), "ties": Q(gain=0), "losses": Q(gain__lt=0)}
    rows = evidence.values(device=F("situation__device__name")).order_by("device")
    return list(rows.annotate(mean=Avg("gain"), **{name: Count("pk", filter=rule) for name, rule in counts.items()}))
