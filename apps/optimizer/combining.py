"""Different kernels may win different workloads. A run's last step joins the winners in one kernel."""

from apps.benchmarks.judge.verdict import Mode, WorkloadResult
from apps.memory.models import Revision
from apps.memory.recipes import client as recipes
from apps.optimizer.models import Kind, Run, Step, Writer


def applied(last: Step | None) -> list[recipes.Recipe]:
    """The recipes that lead from the reference to a recipe's step."""
    found = as_recipes(last.recipes if last else [])
    for step in last.lineage if last else []:
        if step.part and step.part.result:
            job = step.part.revision.job(step.part.result.kernel, step.part.device.kind)
            found.append(recipes.Recipe(f"winner_of_run_{step.part_id}", recipes.graft(job)))
    return found


def as_recipes(revisions: list[int]) -> list[recipes.Recipe]:
    rows = Revision.objects.filter(pk__in=revisions).values_list("pk", "strategy__slug", "recipe")
    known = {pk: recipes.Recipe(slug, source) for pk, slug, source in rows}
    return [known[pk] for pk in revisions]


def winners(run: Run) -> list[Step | None]:
    """For each workload, the fastest step overall, unless another or the reference beats it there beyond noise."""
    count = len(run.evaluation_of(None).report.workloads)
    steps = [step for step in run.steps.correct().select_related("evaluation") if _can_join(run, step)]
    results = {step: found for step in steps if len(found := run.evaluation_of(step).report.workloads) == count}
    return [_winner({step: found[index] for step, found in results.items()}) for index in range(count) if results]


def plan(run: Run) -> bool:
    if run.kind != Kind.SEARCH or run.steps.filter(writer=Writer.COMBINE).exists():
        return False
    chosen = winners(run)
    if len(set(chosen)) < 2:
        return False
    names = [workload.name for workload in run.evaluation_of(None).report.workloads]
    setting = "; ".join(f"{name}: {step or 'the reference'}" for name, step in zip(names, chosen, strict=True))
    parent = run.steps.correct().first()
    run.steps.create(number=run.steps.count() + 1, writer=Writer.COMBINE, parent=parent, setting=setting)
    return True


def choices(run: Run) -> list[recipes.Choice]:
    """Recipes are applied afresh, so that they share one guard and one set of packed weights."""
    return [
        step.kernel.source if step and step.kernel and step.writer != Writer.RECIPE else applied(step)
        for step in winners(run)
    ]


def _can_join(run: Run, step: Step) -> bool:
    """A written kernel is built again whenever a weight changes, which in training is at every call."""
    return step.writer == Writer.RECIPE or (run.revision.mode == Mode.EVAL and not run.revision.gradients)


def _winner(results: dict[Step, WorkloadResult]) -> Step | None:
    overall, here = next(iter(results)), max(results, key=lambda step: results[step].speedup)
    if results[here].timing.high < 1:
        return None
    return here if results[here].timing.low > results[overall].timing.high else overall
