"""The phase of recipes: which to apply next, and the sandbox's work of matching and applying them."""

import math
import random
import re
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import msgspec
from django.db.models import QuerySet

from apps.benchmarks.judge.client import Judge, ScriptError
from apps.benchmarks.judge.verdict import Outcome
from apps.memory import proof
from apps.memory.content import storable
from apps.memory.models import Origin, Revision, Strategy
from apps.memory.recipes import client as recipes
from apps.memory.terms import Memory
from apps.optimizer import advising, combining, results
from apps.optimizer.models import Run, Step, StepStatus, Writer

TRIES_PER_RECIPE = 2
CLEAR_LOSS = math.log(0.75)  # No faster parent makes up for more than this.
FEW_WEIGHTS = 0.1  # Algebra can spare reading the weights, but not the inputs.
COMPILES = re.compile(r"^STAGE = Stage\.COMPILE\b", re.M)


def parent_of(run: Run) -> Step | None:
    """Recipes rewrite the task's graph, so they can build only on what recipes made."""
    best = run.steps.correct().filter(writer=Writer.RECIPE, gain__gt=0).values_list("number", flat=True).first()
    return run.history()[best - 1] if best else None


def is_at_the_limit(run: Run, parent: Step | None) -> bool:
    facts = run.evaluation_of(None).report.facts
    has_few_weights = facts and facts.weight_bytes <= FEW_WEIGHTS * facts.compulsory_bytes
    return bool(has_few_weights and advising.share_at_the_limit(run, parent))


def next_move(run: Run, parent: Step | None, done: list[Step]) -> dict[str, Any] | None:
    """The fields of the next step, if a recipe is left that may pay."""
    tried, unspent = advising.strategies(_alone(done)), list(open_recipes(run, parent, done).order_by("slug"))
    matching = [strategy for strategy in unspent if strategy.pk in (run.matches or [])]
    quick = [strategy for strategy in matching if not _compiles(strategy.current)]
    choices = [strategy for strategy in quick if strategy.pk not in tried] or quick
    if not choices and (move := _without_a_doubtful_one(run, parent, done)):
        return move
    # A winner goes first: once other recipes have done the same work, it has nothing left to show.
    winners = [strategy for strategy in choices if strategy.current and strategy.current.origin == Origin.WINNER]
    if not (choices := winners or choices or matching):
        return None
    records = _records(run, parent)
    if not (advice := advising.advice(run, parent, among=proof.promising(choices, records))):
        chosen = random.Random(f"{run.pk} {len(done)}").choice(choices)  # With no memory, chance decides.
        return {"direction": chosen.direction, "strategy": chosen.current}
    move = advising.step_fields(advice)
    if quick and not winners and all((step.gain or 0) > 0 for step in done if step.along):
        proven = [
            item for item in unspent if item.pk not in tried and item.pk in records and records[item.pk].is_proven
        ]
        move["along"] = [
            item.current_id for item in proven if item.current != move["strategy"] and not _compiles(item.current)
        ]
    return move


def match(run: Run, judge: Judge, device: str) -> Callable[[Run], None]:
    parent, done = parent_of(run), [step for step in run.history() if step.writer == Writer.RECIPE]
    strategies, tried = list(open_recipes(run, parent, done)), advising.strategies(_alone(done))
    candidates = [recipes.Recipe(item.slug, item.current.recipe) for item in strategies if item.current]
    request = recipes.Request(run.revision.job(None, device), combining.applied(parent), candidates)
    if not candidates:
        return partial(results.store_matches, matches=[])
    try:
        found, hidden, no_graph = _ask(judge, "matching", request, tuple[list[str], list[str], str])
    except ScriptError as error:
        return partial(results.store_matches, matches=[], note=f"Recipes could not be matched: {error}")
    records = _records(run, parent) if hidden else {}
    beaten = {*tried, *(pk for pk, record in records.items() if record.gain < 0)}
    matches = [item.pk for item in strategies if item.slug in found or (item.slug in hidden and item.pk not in beaten)]
    note = no_graph and f"Most recipes cannot be tried, as they need the task's graph: {no_graph.rstrip('.')}."
    return partial(results.store_matches, matches=matches, note=note)


def write(run: Run, step: Step, judge: Judge, device: str) -> Callable[[Run], None]:
    job = run.revision.job(None, device)
    try:
        if step.writer == Writer.COMBINE:
            source = recipes.combine(judge, job, combining.choices(run))
        elif step.strategy_id:
            new = combining.as_recipes([step.strategy_id, *step.along])
            request = recipes.Request(job, combining.applied(step.parent), new)
            source, slugs = _ask(judge, "write", request, tuple[str, list[str]])
            _keep(step, slugs)
        else:
            source = recipes.write(judge, job, combining.applied(step))
    except ScriptError as error:
        step.error = storable(f"The recipe failed: {error}")
        return lambda run: step.finish(StepStatus.FAILED)
    return lambda run: step.take(storable(source))


def _ask(judge: Judge, function: str, request: recipes.Request, answer: Any) -> Any:
    name, job = f"apps.memory.recipes.composing:{function}", request.job
    return judge.execute(name, msgspec.to_builtins(request), answer, device=job.device, timeout=job.build_timeout)


def _keep(step: Step, slugs: list[str]) -> None:
    """Record which of the recipes that came along found work, and which rival had to give way."""
    inherited = step.parent.recipes if step.parent else []
    names = dict(Revision.objects.filter(pk__in=[*step.along, *inherited]).values_list("pk", "strategy__slug"))
    step.along = [pk for pk in step.along if names[pk] in slugs]
    step.dropped = [pk for pk in inherited if names[pk] not in slugs]
    changes = {"with": step.along, "in place of": step.dropped}
    said = "; ".join(f"{how} {', '.join(names[pk] for pk in which)}" for how, which in changes.items() if which)
    step.setting = f"{step.strategy.strategy.slug} {said}" if said and step.strategy else ""


def open_recipes(run: Run, parent: Step | None, done: list[Step]) -> QuerySet[Strategy]:
    """A recipe that was correct but gained nothing gets a second try, on a faster parent. Any other gets one."""
    steps = [(step.strategy, step) for step in _alone(done) if step.strategy]
    tries = Counter(revision.strategy_id for revision, _ in steps)
    spent = [
        revision.strategy_id
        for revision, step in steps
        if step.parent == parent
        or step.verdict != Outcome.CORRECT
        or (step.gain or 0) < CLEAR_LOSS
        or tries[revision.strategy_id] >= (1 if _compiles(revision) else TRIES_PER_RECIPE)
    ]
    once_applied = [pk for step in (parent.lineage if parent else []) for pk in step.recipes]
    usable = Strategy.objects.promoted(run.team).applicable(advising.situation(run, parent)).filter(has_recipe=True)
    return usable.exclude(pk__in=spent).exclude(revisions__in=once_applied).select_related("current")


def _records(run: Run, parent: Step | None) -> dict[int, proof.Record]:
    return {} if run.memory_mode == Memory.NONE else proof.records(advising.situation(run, parent), run.team)


def _alone(done: list[Step]) -> list[Step]:
    """What several recipes did together says nothing of any one."""
    return [step for step in done if not step.along]


def _without_a_doubtful_one(run: Run, parent: Step | None, done: list[Step]) -> dict[str, Any] | None:
    """A recipe that came along may cost time behind the others' gain. One that has lost nearby is left out once."""
    together = [step for step in (parent.lineage if parent else []) if step.along]
    if not (parent and together):
        return None
    members = {pk for step in together for pk in (step.strategy_id, *step.along)}
    unproven = members.intersection(parent.recipes).difference(*(step.dropped for step in done))
    records = _records(run, together[0].parent)
    for pk, strategy, slug in (
        Revision.objects.filter(pk__in=unproven).order_by("pk").values_list("pk", "strategy", "strategy__slug")
    ):
        if strategy not in records or records[strategy].is_doubtful:
            return {"dropped": [pk], "setting": f"without {slug}"}
    return None


def _compiles(revision: Revision | None) -> bool:
    """Such a recipe takes torch.compile up to minutes, so it gets the last try, and only one."""
    return bool(revision and COMPILES.search(revision.recipe))
