"""A run's questions to memory."""

from collections.abc import Collection
from typing import Any

from django.db.models import Q

from apps.memory.advice import Advice, advise
from apps.memory.models import Strategy
from apps.memory.situation import Situation
from apps.optimizer import focus, prompts
from apps.optimizer.models import Run, Step

NEAR_THE_LIMIT = 0.95
PAST_THE_LIMIT = 1.2  # Such a kernel cannot be reading all its inputs, so their size says nothing of its limit.
OTHER_STRATEGIES = 9


def advice(
    run: Run,
    parent: Step | None,
    *,
    tried: Collection[int] = (),
    among: Collection[int] | None = None,
    others: int = 0,
) -> Advice | None:
    lineage = parent.lineage if parent else []
    return advise(
        situation(run, parent),
        [(step.direction_id, step.standing_gain) for step in lineage if step.direction_id],
        team=run.team,
        mode=run.memory_mode,
        tried=tried,
        among=among,
        others=others,
        task=run.revision.task,
    )


def for_writer(run: Run, parent: Step | None, tried: set[int]) -> Advice | None:
    """Nothing that recipes have had their turn at and, while there is any, only what bears on the slowest operator."""
    if run.recipes or (run.incumbent and prompts.RECIPE_HEADING.search(run.incumbent.source)):
        tried |= set(Strategy.objects.filter(has_recipe=True).values_list("pk", flat=True))
    profile = run.evaluation_of(parent).report.profile
    if profile and (family := focus.heaviest(profile, situation(run, parent).operators)):
        names_it = Q(applies__operators__has_key=family) | Q(applies__alongside__has_key=family)
        fitting = Strategy.objects.filter(names_it).values_list("pk", flat=True)
        if found := advice(run, parent, tried=tried, among=list(fitting), others=OTHER_STRATEGIES):
            return found
    return advice(run, parent, tried=tried, others=OTHER_STRATEGIES)


def again(step: Step) -> Advice | None:
    """The strategy that a step applies, as memory words it now."""
    revisions = [step.strategy_id] if step.strategy_id else step.offered[:1]
    offered = Strategy.objects.filter(revisions__in=revisions).values_list("pk", flat=True)
    return advice(step.run, step.parent, among=list(offered)) if step.offered else None


def step_fields(advice: Advice | None) -> dict[str, Any]:
    if not advice:
        return {}
    offered = [revision.pk for revision in (*advice.strategies, *advice.others)]
    return {"direction": advice.direction, "strategy": advice.strategies[0], "offered": offered, "terms": advice.terms}


def situation(run: Run, step: Step | None) -> Situation:
    return Situation.of(run.evaluation_of(step).report, gradients=run.revision.gradients)


def share_at_the_limit(run: Run, step: Step | None) -> float | None:
    """Its share of the bandwidth, if that leaves nothing to gain at any workload.

    Arithmetic can be saved by algebra, and a CPU's caches outrun its memory. Only a GPU's traffic is a true limit.
    """
    shares = [item.profile.bandwidth_share for item in run.evaluation_of(step).report.workloads]
    share = min(shares, default=situation(run, step).bandwidth_share)
    return share if run.device.kind == "cuda" and NEAR_THE_LIMIT <= share <= PAST_THE_LIMIT else None


def strategies(steps: Collection[Step]) -> set[int]:
    return {step.strategy.strategy_id for step in steps if step.strategy}
