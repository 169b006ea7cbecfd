from collections.abc import Iterable
from typing import TYPE_CHECKING, ClassVar, NamedTuple, Self

from django.db import models, transaction
from django.db.models.functions import Exp, Ln
from django.urls import reverse

from apps.accounts.models import User
from apps.benchmarks.judge.verdict import WorkloadResult
from apps.benchmarks.models.devices import Device
from apps.benchmarks.models.tasks import TaskRevision, TaskScoped

if TYPE_CHECKING:
    from apps.benchmarks.models.evaluations import Evaluation, EvaluationQuerySet


class Place(NamedTuple):
    rank: int
    tied: bool
    evaluation: "Evaluation"


class Winner(NamedTuple):
    result: WorkloadResult
    evaluation: "Evaluation"


def _trusted(evaluations: Iterable["Evaluation"]) -> list["Evaluation"]:
    """Those from a busy host count only where there are no others."""
    entries = list(evaluations)
    return [entry for entry in entries if not entry.disturbed] or entries


def winners(ranking: list[Place]) -> list[Winner]:
    """The fastest kernel on each workload. Of those within noise of it, the one that ranks highest."""
    contests: dict[str, list[Winner]] = {}
    for evaluation in _trusted(place.evaluation for place in ranking):
        for result in evaluation.report.workloads if evaluation.worst_workload else []:
            contests.setdefault(result.name, []).append(Winner(result, evaluation))
    found = []
    for entries in contests.values():
        fastest = max((entry.result for entry in entries), key=lambda result: result.speedup)
        found.append(
            next(
                entry for entry in entries if entry.result is fastest or entry.result.timing.high >= fastest.timing.low
            )
        )
    return found


def places(evaluations: Iterable["Evaluation"]) -> list[Place]:
    """Fastest first, and timings from a busy host after all others.

    A kernel ties with the fastest of its group when their 95% intervals overlap. Within a tie the earlier kernel stands
    first, so that noise cannot take a record from its holder.
    """
    groups: list[list[Evaluation]] = []
    for evaluation in sorted(evaluations, key=lambda entry: (entry.disturbed, -(entry.speedup or 0))):
        leader = groups[-1][0] if groups else None
        if leader and leader.disturbed == evaluation.disturbed and evaluation.interval[1] >= leader.interval[0]:
            groups[-1].append(evaluation)
        else:
            groups.append([evaluation])
    ranked: list[Place] = []
    for group in groups:
        rank = len(ranked) + 1
        ranked += [
            Place(rank, len(group) > 1, entry) for entry in sorted(group, key=lambda entry: entry.kernel_id or 0)
        ]
    return ranked


def geomean(field: str) -> Exp:
    return Exp(models.Avg(Ln(field)))


class BoardQuerySet(TaskScoped["Board"]):
    def held(self) -> Self:
        return self.filter(record__isnull=False)

    def current(self) -> Self:
        return self.filter(stack=models.F("device__stack"))

    def outdated(self) -> Self:
        """Measured on software that the device no longer runs, and not yet on the software that it does."""
        successors = Board.objects.current().filter(
            revision=models.OuterRef("revision"), device=models.OuterRef("device")
        )
        return self.held().exclude(stack=models.F("device__stack")).exclude(models.Exists(successors))

    def standings(self, name: models.F | models.Func) -> models.QuerySet:
        """The records grouped by `name`, those who hold the most first."""
        return (
            self.held()
            .filter(disturbed=False)
            .values(name=name)
            .annotate(
                records=models.Count("*"),
                geomean=geomean("speedup"),
                geomean_vs_compile=geomean("speedup_vs_compile"),
                best=models.Max("speedup"),
            )
            .order_by("-records", "-geomean", "name")
        )


class Board(models.Model):
    """The contest on one task revision, device model and software stack. `refresh` copies its record here."""

    task_path: ClassVar[str] = "revision__task__"

    revision = models.ForeignKey(TaskRevision, models.CASCADE, related_name="boards")
    device = models.ForeignKey(Device, models.PROTECT, related_name="boards")
    stack = models.CharField(max_length=200)
    record = models.OneToOneField("Evaluation", models.SET_NULL, null=True, blank=True, related_name="record_of")
    debut = models.ForeignKey(
        "Evaluation",
        models.SET_NULL,
        null=True,
        blank=True,
        related_name="+",
        help_text="The first confirmation of the record's kernel. Whoever measures it again later gets no credit.",
    )
    holder = models.ForeignKey(User, models.SET_NULL, null=True, blank=True, related_name="+")
    speedup = models.FloatField(null=True, blank=True)
    speedup_vs_compile = models.FloatField(null=True, blank=True)
    speedup_vs_incumbent = models.FloatField(null=True, blank=True)
    worst_speedup = models.FloatField(null=True, blank=True)
    disturbed = models.BooleanField(default=False, db_default=False, help_text="The record was timed on a busy host.")
    entries = models.PositiveIntegerField(default=0)
    set_at = models.DateTimeField(null=True, blank=True, db_index=True)

    objects = BoardQuerySet.as_manager()

    class Meta:
        constraints = [models.UniqueConstraint(name="one_board_per_contest", fields=["revision", "device", "stack"])]

    def __str__(self) -> str:
        return f"{self.revision} on {self.device}"

    def get_absolute_url(self) -> str:
        return reverse("board", args=[self.pk])

    @property
    def stale(self) -> bool:
        return self.stack != self.device.stack

    def measurements(self) -> "EvaluationQuerySet":
        """Every confirmed measurement of a kernel, oldest first."""
        confirmed = self.revision.evaluations.filter(confirmed=True, kernel__isnull=False)
        here = confirmed.filter(device=self.device_id, stack=self.stack)
        return here.select_related("kernel__author", "disqualified_by").defer("kernel__source").order_by("id")

    def ranking(self) -> list[Place]:
        """Each kernel's newest measurement counts, not its luckiest."""
        by_kernel: dict[int | None, list[Evaluation]] = {}
        for entry in self.measurements().filter(disqualified_at=None):
            by_kernel.setdefault(entry.kernel_id, []).append(entry)
        return places(_trusted(entries)[-1] for entries in by_kernel.values())

    def winners(self) -> list[Winner]:
        return winners(self.ranking())

    def history(self) -> list["Evaluation"]:
        """The measurements that beat the record of their day by more than noise, newest first."""
        records: list[Evaluation] = []
        for entry in _trusted(self.measurements().filter(disqualified_at=None)):
            if not records or (
                entry.kernel_id != records[-1].kernel_id and entry.interval[0] > records[-1].interval[1]
            ):
                records.append(entry)
        return records[::-1]

    @transaction.atomic
    def refresh(self) -> None:
        Board.objects.select_for_update().get(pk=self.pk)
        self.revision.refresh_from_db(fields=["incumbent"])
        ranking = self.ranking()
        self.entries = len(ranking)
        self.record = record = ranking[0].evaluation if ranking else None
        kernel = record.kernel if record else None
        self.holder = kernel.author if kernel else None
        self.debut = kernel.evaluations.filter(confirmed=True).earliest("id") if kernel else None
        self.speedup, self.speedup_vs_compile, self.set_at = (
            (record.speedup, record.speedup_vs_compile, record.created_at) if record else (None, None, None)
        )
        self.speedup_vs_incumbent = record.speedup_vs_current_incumbent if record else None
        self.worst_speedup = record.worst_speedup if record else None
        self.disturbed = bool(record and record.disturbed)
        self.save()
