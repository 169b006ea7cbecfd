"""Whole models: the parts that take the time get runs of their own, and their winners are put back."""

from collections.abc import Callable
from functools import partial
from typing import Any

from apps.benchmarks.judge.client import Judge, ScriptError
from apps.benchmarks.judge.source import SourceError
from apps.benchmarks.models import Task, TaskRevision
from apps.memory.content import storable
from apps.memory.recipes import client as recipes
from apps.optimizer.models import Kind, Phase, Run, Writer

INHERITED = ("author", "lane", "recipes", "memory_mode", "policy", "candidates", "language", "hint", "max_steps")


def is_wanted(run: Run) -> bool:
    return run.kind == Kind.SEARCH and run.regions > 0


def perform(run: Run, judge: Judge, device: str) -> Callable[[Run], None]:
    """Cut the model. The run then waits with no ticket, until the last of its parts to end wakes it."""
    if run.parts.exists():
        return _collect
    try:
        return partial(_start_parts, regions=recipes.regions(judge, run.revision.job(None, device)))
    except ScriptError as error:
        return partial(_go_on, note=f"The model could not be cut: {error}")


def next_to_put_back(run: Run) -> Run | None:
    won = run.parts.filter(result__kernel__isnull=False, result__disqualified_at=None)
    return won.exclude(pk__in=run.steps.exclude(part=None).values("part")).order_by("id").first()


def _start_parts(run: Run, regions: list[recipes.Region]) -> None:
    if not run.is_active:
        return
    regions = regions[: run.regions]
    for region in regions:
        try:
            revision = _task_for(run, region)
        except SourceError as error:
            run.note(f"{region.path} could not be cut out: {error}")
            continue
        part = Run.objects.start(revision, run.device, whole=run, **_options(run, len(regions)))
        alike = f", with {region.calls - 1} more like it," * (region.calls > 1)
        run.note(f"{region.path}{alike} takes {region.share:.0%} of the time. It is optimized in {part}.")
    if not run.parts.exists():
        _go_on(run, "No submodule that takes much of the time could be cut out, so the model is optimized as one.")


def _task_for(run: Run, region: recipes.Region) -> TaskRevision:
    """A part that an earlier run on this model has cut out keeps its task, if the same people still see both."""
    whole, task = run.revision, run.revision.task
    content = {"source": storable(region.source), "precision": whole.precision, "mode": whole.mode}
    alike = TaskRevision.objects.filter(task__team=task.team, task__visibility=task.visibility, **content)
    if known := alike.filter(runs__whole__revision__task=task).first():
        return known
    name = storable(f"{task.name[:130]}: {region.path}")[:200]
    part = Task.objects.create(name=name, author=task.author, team=task.team, visibility=task.visibility)
    return part.revise(content["source"], author=run.author, precision=whole.precision, mode=whole.mode)


def _options(run: Run, count: int) -> dict[str, Any]:
    """The parts and the whole get equal shares of the budgets. An outside agent is asked about the whole alone."""
    return {name: getattr(run, name) for name in INHERITED} | {
        "model": run.model if run.writer == Writer.LLM else "",
        "max_tokens": run.max_tokens and run.max_tokens // (count + 1),
        "max_cost": run.max_cost and run.max_cost / (count + 1),
        "max_seconds": run.max_seconds and run.max_seconds // 2,
    }


def _collect(run: Run) -> None:
    if not run.parts.active().exists():
        for part in run.parts.all():
            run.tokens, run.cost = run.tokens + part.tokens, run.cost + part.cost
        _go_on(run, "")


def _go_on(run: Run, note: str) -> None:
    run.note(note)
    run.phase = Phase.RECIPES
