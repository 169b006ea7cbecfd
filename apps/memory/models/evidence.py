import re
from typing import ClassVar, Self

from django.db import models
from pgvector.django import HnswIndex, VectorField

from apps.benchmarks.judge.verdict import Outcome
from apps.benchmarks.models import Device, Evaluation, Task, Visibility
from apps.benchmarks.models.tasks import TaskScoped
from apps.memory import scoring
from apps.memory.content import Refused
from apps.memory.models.graph import Direction
from apps.memory.models.review import audience, curating
from apps.memory.models.revisions import Origin, Revision
from apps.memory.models.strategies import Strategy
from apps.memory.situation import DIMENSIONS, Situation, Vector

REMEMBERED_WINS = 50
FAILURES_FOR_A_PITFALL = 3


class StoredSituation(models.Model):
    """The vector of all the evidence from one situation. HNSW loses recall among duplicates, so each is kept once."""

    vector = VectorField(dimensions=DIMENSIONS)
    device = models.ForeignKey(Device, models.PROTECT, related_name="+")
    dtype = models.CharField(max_length=32)

    class Meta:
        constraints = [models.UniqueConstraint(name="one_row_per_situation", fields=["vector", "device", "dtype"])]
        indexes = [HnswIndex(name="evidence_vector", fields=["vector"], opclasses=["vector_l2_ops"])]

    def __str__(self) -> str:
        return f"{self.dtype} on {self.device}"


class EvidenceQuerySet(TaskScoped["Evidence"]):
    def counted(self) -> Self:
        return self.filter(withdrawn=False)

    def follow_rulings(self) -> None:
        """A gain compares two evaluations, and is withdrawn while either is disqualified."""
        with curating():
            standing = self.filter(child__disqualified_at=None, parent__disqualified_at=None)
            self.update(withdrawn=~models.Exists(standing.filter(pk=models.OuterRef("pk"))))
            self.relocate_holders()

    def described(self) -> Self:
        rows = self.select_related("task", "parent", "child__device", "child__kernel").order_by("-id")
        return rows.defer("parent__details", "child__details", "child__kernel__source")

    def winning_vectors(self) -> list[Vector]:
        """Everyone's runs read the vectors that these move, so team-only wins are left out."""
        wins = self.counted().filter(gain__gt=0, task__visibility=Visibility.ORGANIZATION).order_by("-id")
        return [list(map(float, row)) for row in wins.values_list("situation__vector", flat=True)[:REMEMBERED_WINS]]

    def relocate_holders(self) -> None:
        """Recompute the vectors that this evidence has moved, or would move."""
        with curating():
            for holder in self._holders():
                holder.relocate()

    def forget(self) -> None:
        """Delete this evidence, and with it all its effects."""
        with curating():
            holders = self._holders()
            self.delete()
            for holder in holders:
                holder.relocate()

    def _holders(self) -> list[Direction | Strategy]:
        wins = self.filter(gain__gt=0)
        directions = Direction.objects.filter(pk__in=wins.values("direction"))
        return [*directions, *Strategy.objects.filter(pk__in=wins.values("strategy"))]

    def record(
        self,
        *,
        parent: Evaluation,
        child: Evaluation,
        direction: Direction,
        revision: Revision | None = None,
        previous: str | None = None,
    ) -> "Evidence":
        """Remember that a step in `direction`, after one in `previous`, turned `parent` into `child`."""
        situation, gain = Situation.of(parent.report), scoring.gain(parent.report, child.report)
        with curating():
            stored, _ = StoredSituation.objects.get_or_create(
                vector=situation.vector, device_id=parent.device_id, dtype=situation.dtype
            )
            strategy = Strategy.objects.get(pk=revision.strategy_id).heir if revision else None
            struck = Evaluation.objects.filter(pk__in=[parent.pk, child.pk], disqualified_at__isnull=False)
            evidence = self.create(
                situation=stored,
                task_id=child.revision.task_id,
                parent=parent,
                child=child,
                direction=direction,
                previous_id=previous,
                strategy=strategy,
                revision=revision,
                gain=gain,
                withdrawn=struck.exists(),
                failure=signature(child.reason) if child.verdict == Outcome.REJECTED else "",
            )
            if gain > 0:
                self.filter(pk=evidence.pk).relocate_holders()
            if evidence.failure:
                evidence.propose_pitfall()
        return evidence


class Evidence(models.Model):
    """One judged outcome. Scores are computed from these rows when they are needed, so withdrawing one is enough."""

    task_path: ClassVar[str] = "task__"

    situation = models.ForeignKey(StoredSituation, models.PROTECT, related_name="evidence", db_index=False)
    task = models.ForeignKey(Task, models.CASCADE, related_name="evidence")
    parent = models.ForeignKey(Evaluation, models.CASCADE, related_name="+")
    child = models.ForeignKey(Evaluation, models.CASCADE, related_name="evidence")
    direction = models.ForeignKey(Direction, models.PROTECT, related_name="evidence", db_index=False)
    previous = models.ForeignKey(Direction, models.PROTECT, null=True, blank=True, related_name="+", db_index=False)
    strategy = models.ForeignKey(
        Strategy, models.PROTECT, null=True, blank=True, related_name="evidence", db_index=False
    )
    revision = models.ForeignKey(Revision, models.PROTECT, null=True, blank=True, related_name="evidence")
    gain = models.FloatField()
    failure = models.CharField(max_length=200, blank=True, help_text="The judge's reason, without its particulars.")
    withdrawn = models.BooleanField(default=False, help_text="A copy, which spares retrieval two large joins.")
    created_at = models.DateTimeField(auto_now_add=True)

    objects = EvidenceQuerySet.as_manager()

    class Meta:
        verbose_name_plural = "evidence"
        indexes = [
            models.Index(
                name="evidence_by_situation",
                fields=["situation", "-id"],
                include=["withdrawn", "task", "direction", "previous", "strategy", "gain"],
            ),
            models.Index(name="evidence_by_strategy", fields=["strategy", "-id"]),
            models.Index(name="evidence_by_direction", fields=["direction", "-id"]),
        ]

    def __str__(self) -> str:
        return f"{self.gain:+.2f} for {self.direction_id}"

    def propose_pitfall(self) -> Revision | None:
        """Propose a pitfall the first time that a strategy has failed in this same way often enough."""
        if not (self.strategy and self.strategy.current):
            return None
        team = audience(self.task)
        alike = self.strategy.evidence.filter(failure=self.failure)
        failures = list(alike.counted().visible_to_team(team).order_by("-id")[:FAILURES_FOR_A_PITFALL])
        known = Revision.objects.visible_to_team(team).filter(origin=Origin.FAILURES, cited__in=alike)
        if len(failures) < FAILURES_FOR_A_PITFALL or known.exists():
            return None
        pitfall = f"The judge has repeatedly rejected kernels that follow this strategy with: {self.failure}"
        try:
            return self.strategy.current.add_pitfalls([pitfall], None, Origin.FAILURES, evidence=failures)
        except Refused:  # Its list of pitfalls is full, which must not cost a run its step.
            return None


def signature(reason: str) -> str:
    """What failures of one kind have in common: the line that names the error, without paths and numbers."""
    lines = [line.strip() for line in reason.splitlines() if line.strip()]
    line = next((line for line in lines if re.search(r"(?i)error\b.*:\s*\S", line)), lines[0] if lines else "")
    line = re.sub(r"(?<!\S)\S*/\S+", "…", line[:1000])
    return re.sub(r"(?<![\w.])(0x[0-9a-f]+|\d+(\.\d+)?(e[+-]?\d+)?)", "N", line)[:200]
