"""Every finished step, with all that went into it and came of it. There may be millions, so no models are built."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import islice
from typing import Any

from msgspec import Struct

from apps.accounts.models import Team
from apps.benchmarks.judge.verdict import Outcome
from apps.optimizer.models import Plan, Run, Step, Writer
from apps.optimizer.models.steps import reason_of
from apps.optimizer.reports import StepReport

RUNS_AT_ONCE = 50
OF_A_RUN = ("id", "revision__task__name", "revision__source", "device__name", "model", "memory_mode")
OF_A_STEP = (
    *("id", "run_id", "number", "parent_id", "writer", "direction_id", "strategy__strategy__slug", "setting", "gain"),
    *("error", "created_at", "finished_at", "prompt", "reasoning", "reply", "kernel__source", "confirmation__speedup"),
    *("evaluation__verdict", "evaluation__reason", "evaluation__speedup", "evaluation__disqualified_at"),
)


class PlanReport(Struct, frozen=True):
    text: str
    faults: list[str]
    prompt: str  # These two are empty if the plan came with the kernel.
    reply: str


class Move(Struct, frozen=True):
    """One line of a trajectory."""

    run: int
    task: str
    reference: str
    device: str
    model: str
    memory: str
    step: StepReport
    gain: float | None
    disqualified: bool
    confirmed_speedup: float | None
    plans: list[PlanReport]
    prompt: str
    reasoning: str
    reply: str
    kernel: str | None


def moves(team: Team | None) -> Iterator[Move]:
    """A few runs at a time, so that what their steps share is read once and the first line comes at once."""
    runs = Run.objects.visible_to_team(team).order_by("id").values_list(*OF_A_RUN, named=True).iterator(RUNS_AT_ONCE)
    while some := {run.id: run for run in islice(runs, RUNS_AT_ONCE)}:
        finished = Step.objects.filter(run__in=list(some), finished_at__isnull=False)
        steps = list(finished.order_by("run_id", "number").values_list(*OF_A_STEP, named=True))
        numbers, plans = {step.id: step.number for step in steps}, defaultdict(list)
        written = Plan.objects.filter(step__run__in=list(some)).values_list("step", *PlanReport.__struct_fields__)
        for step_id, *plan in written:
            plans[step_id].append(PlanReport(*plan))
        for step in steps:
            yield _move(some[step.run_id], step, numbers.get(step.parent_id), plans[step.id])


def _move(run: Any, step: Any, parent: int | None, plans: list[PlanReport]) -> Move:
    report = StepReport(
        number=step.number,
        parent=parent,
        writer=step.writer,
        direction=step.direction_id,
        strategy=step.strategy__strategy__slug,
        setting=step.setting,
        verdict=step.evaluation__verdict or Outcome.REJECTED.value,
        speedup=step.evaluation__speedup,
        reason=reason_of(step.error, step.evaluation__reason),
        seconds=(step.finished_at - step.created_at).total_seconds(),
    )
    return Move(
        run=run.id,
        task=run.revision__task__name,
        reference=run.revision__source,
        device=run.device__name,
        model=run.model if step.writer == Writer.LLM else "",
        memory=run.memory_mode,
        step=report,
        gain=step.gain,
        disqualified=bool(step.evaluation__disqualified_at),
        confirmed_speedup=step.confirmation__speedup,
        plans=plans,
        prompt=step.prompt,
        reasoning=step.reasoning,
        reply=step.reply,
        kernel=step.kernel__source,
    )
