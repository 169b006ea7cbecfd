import math
from datetime import datetime
from functools import cached_property
from typing import Any, ClassVar

import msgspec
from django.db import models, transaction
from django.urls import reverse
from django.utils import timezone

from apps.accounts.models import User
from apps.benchmarks.judge.verdict import Outcome, Verdict
from apps.benchmarks.models.boards import Board
from apps.benchmarks.models.devices import Device
from apps.benchmarks.models.tasks import Kernel, TaskRevision, TaskScoped

UNBOUNDED = 1e300
DISQUALIFICATION = ["disqualified_at", "disqualified_by", "disqualified_for"]


def _storable(value: Any) -> Any:
    """PostgreSQL's JSON holds no NUL, lone surrogate, infinity or NaN, and a kernel can cause any of them."""
    match value:
        case dict():
            return {_storable(key): _storable(item) for key, item in value.items()}
        case list():
            return [_storable(item) for item in value]
        case str():
            return value.encode(errors="replace").decode().replace("\0", "?")
        case float() if not math.isfinite(value):
            return UNBOUNDED
    return value


class EvaluationQuerySet(TaskScoped["Evaluation"]):
    @transaction.atomic
    def record(
        self,
        revision: TaskRevision,
        kernel: Kernel | None,
        device: Device,
        verdict: Verdict,
        *,
        confirmed: bool = False,
    ) -> "Evaluation":
        timing, worst, details = verdict.timing, verdict.worst, _storable(msgspec.to_builtins(verdict))
        evaluation = Evaluation(
            revision=revision,
            kernel=kernel,
            device=device,
            stack=verdict.device.stack if verdict.device else device.stack,
            verdict=verdict.verdict,
            reason=details["reason"],
            speedup=verdict.speedup,
            speedup_vs_compile=verdict.speedup_vs_compile,
            speedup_vs_incumbent=verdict.speedup_vs_incumbent,
            speedup_vs_tf32=verdict.speedup_vs_tf32,
            incumbent=revision.kernels.filter(digest=verdict.incumbent).first() if verdict.incumbent else None,
            worst_speedup=worst.speedup if worst else None,
            worst_workload=worst.name if worst else "",
            workload=verdict.workload,
            kernel_ms=timing.kernel_ms if timing else None,
            confirmed=confirmed and verdict.verdict == Outcome.CORRECT and verdict.workload is None,
            disturbed=bool(timing and timing.disturbed),
            details=details,
        )
        if kernel and (barred := kernel.locked_evaluations().exclude(disqualified_by=None).first()):
            for field in DISQUALIFICATION:
                setattr(evaluation, field, getattr(barred, field))
        evaluation.save()
        if kernel and evaluation.confirmed:
            Board.objects.get_or_create(revision=revision, device=device, stack=evaluation.stack)[0].refresh()
        return evaluation


class Evaluation(models.Model):
    """The judge's verdict on a kernel or, with no kernel, on the reference itself."""

    task_path: ClassVar[str] = "revision__task__"

    revision = models.ForeignKey(TaskRevision, models.CASCADE, related_name="evaluations")
    kernel = models.ForeignKey(Kernel, models.CASCADE, null=True, blank=True, related_name="evaluations")
    device = models.ForeignKey(Device, models.PROTECT, related_name="evaluations")
    stack = models.CharField(max_length=200)
    verdict = models.CharField(max_length=16, choices=[(item.value, item.value) for item in Outcome])
    reason = models.TextField(blank=True)
    speedup = models.FloatField(null=True, blank=True)
    speedup_vs_compile = models.FloatField(null=True, blank=True)
    speedup_vs_incumbent = models.FloatField(null=True, blank=True)
    speedup_vs_tf32 = models.FloatField(null=True, blank=True, help_text="Over eager with TF32 on.")
    incumbent = models.ForeignKey(
        Kernel, models.SET_NULL, null=True, blank=True, related_name="+", help_text="The one that was timed beside it."
    )
    worst_speedup = models.FloatField(null=True, blank=True, help_text="Over eager, if the task lists workloads.")
    worst_workload = models.TextField(blank=True, default="", db_default="")
    workload = models.PositiveSmallIntegerField(
        null=True, blank=True, help_text="Set if it was judged on this entry of WORKLOADS alone."
    )
    kernel_ms = models.FloatField(null=True, blank=True)
    confirmed = models.BooleanField(default=False, help_text="Measured afresh after it won. Boards rank only these.")
    disturbed = models.BooleanField(default=False, db_default=False, help_text="Timed while other programs were busy.")
    details = models.JSONField()
    created_at = models.DateTimeField(auto_now_add=True)
    disqualified_at = models.DateTimeField(null=True, blank=True)
    disqualified_by = models.ForeignKey(User, models.PROTECT, null=True, blank=True, related_name="+")
    disqualified_for = models.TextField(blank=True)

    objects = EvaluationQuerySet.as_manager()

    class Meta:
        indexes = [
            models.Index(name="confirmed_by_revision", fields=["revision"], condition=models.Q(confirmed=True)),
            models.Index(name="evaluation_by_verdict", fields=["verdict", "-id"]),
        ]
        constraints = [
            models.CheckConstraint(
                name="timing_only_with_a_pass",
                condition=models.Q(verdict="correct", speedup__isnull=False, kernel_ms__isnull=False)
                | ~models.Q(verdict="correct")
                & models.Q(speedup=None, speedup_vs_compile=None, kernel_ms=None, confirmed=False),
            )
        ]

    def __str__(self) -> str:
        return f"{self.speedup:.2f}×" if self.speedup else self.verdict

    def get_absolute_url(self) -> str:
        return reverse("evaluation", args=[self.pk])

    @cached_property
    def report(self) -> Verdict:
        return msgspec.convert(self.details, Verdict)

    @property
    def interval(self) -> tuple[float, float]:
        """The 95% interval of the speedup."""
        return self.details["timing"]["low"], self.details["timing"]["high"]

    @property
    def speedup_vs_current_incumbent(self) -> float | None:
        return self.speedup_vs_incumbent if self.incumbent_id == self.revision.incumbent_id else None

    @property
    def stale(self) -> bool:
        return self.stack != self.device.stack

    def disqualify(self, reviewer: User | None, reason: str) -> None:
        """A reviewer strikes out all measurements of the kernel, past and future. The hub itself, this one alone."""
        self._rule(timezone.now(), reviewer, reason, alone=reviewer is None)

    def reinstate(self) -> None:
        self._rule(None, None, "", alone=False)

    @transaction.atomic
    def _rule(self, moment: datetime | None, reviewer: User | None, reason: str, *, alone: bool) -> None:
        # Saved one by one, because the memory withdraws evidence when it sees an evaluation saved.
        for entry in self.kernel.locked_evaluations() if self.kernel and not alone else [self]:
            entry.disqualified_at, entry.disqualified_by, entry.disqualified_for = moment, reviewer, reason
            entry.save(update_fields=DISQUALIFICATION)
        self.refresh_from_db(fields=DISQUALIFICATION)
        for board in self.revision.boards.order_by("id"):
            board.refresh()
