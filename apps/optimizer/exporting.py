"""A run's result as a wheel. A worker of its device tries the package first, in a run of its own."""

from collections.abc import Callable
from functools import partial

from django.db import transaction
from msgspec.structs import replace

from apps.accounts.models import User
from apps.benchmarks.export.wheel import Refused, Wheel
from apps.benchmarks.judge.client import Judge
from apps.benchmarks.models import Evaluation, TaskRevision
from apps.memory.content import storable
from apps.optimizer.models import Kind, Phase, Run, RunError, Status
from apps.optimizer.models.runs import NO_SEARCH
from apps.optimizer.reports import KEEP_THE_REFERENCE


def result_of(run: Run) -> Evaluation:
    """Raises RunError unless the run has a result that may be shipped."""
    if run.result is None:
        why = "has not finished yet" if run.is_active else "has no confirmed result"
        raise RunError(f"Run {run.pk} {why}, so there is nothing to export.")
    if run.result.disqualified_at:
        raise RunError(f"The kernel of run {run.pk} has been disqualified: {run.result.disqualified_for}")
    return run.result


def wheel_of(result: Evaluation, device: str = "") -> Wheel:
    """`device` is this host's name for the device on which the package is to be tried."""
    revision = result.revision
    job = revision.job(result.kernel, device or result.device.kind)
    job = replace(job, kernel=job.kernel or revision.source + KEEP_THE_REFERENCE)
    return Wheel(revision.task.name, revision.number, job, result.report, result.created_at.isoformat())


def trial_of(run: Run) -> Run | None:
    """The latest export of the same kernel on the same device model. Raises RunError."""
    kernel = result_of(run).kernel
    return Run.objects.filter(kind=Kind.EXPORT, revision=run.revision, device=run.device, incumbent=kernel).first()


@transaction.atomic
def request(run: Run, author: User) -> Run:
    """The export that is finished or under way, or else a new one. Raises RunError."""
    TaskRevision.objects.select_for_update(no_key=True).values("pk").get(pk=run.revision_id)
    if (trial := trial_of(run)) and (trial.is_active or trial.interface):
        return trial
    options = {"kind": Kind.EXPORT, "phase": Phase.CONFIRM, "incumbent": result_of(run).kernel, **NO_SEARCH}
    return Run.objects.start(run.revision, run.device, author=author, **options)


def packed(run: Run) -> tuple[Wheel, bytes]:
    """Raises RunError until an export has finished."""
    trial = trial_of(run)
    if not (trial and trial.interface):
        raise RunError(trial.error if trial and trial.error else f"The wheel of run {run.pk} has not been made yet.")
    wheel = wheel_of(result_of(run))
    return wheel, wheel.pack(trial.interface)


def perform(trial: Run, judge: Judge, device: str) -> Callable[[Run], None]:
    results = Evaluation.objects.filter(
        revision=trial.revision, device=trial.device, kernel=trial.incumbent, runs__isnull=False, disqualified_at=None
    )
    try:
        if not (result := results.order_by("id").last()):
            raise Refused("The kernel has been disqualified.")
        return partial(_store, interface=wheel_of(result, device).inspect(judge))
    except Refused as refusal:
        return partial(Run.end, status=Status.FAILED, error=str(refusal))


def _store(trial: Run, interface: str) -> None:
    trial.interface, trial.phase = storable(interface), Phase.DONE
