from typing import ClassVar

from django.contrib.postgres.fields import ArrayField
from django.db import models
from django.utils import timezone

from apps.benchmarks.judge.source import SourceError
from apps.benchmarks.judge.verdict import Outcome
from apps.benchmarks.models import Evaluation, Kernel
from apps.benchmarks.models.tasks import TaskScoped
from apps.memory.models import Revision
from apps.optimizer import replies


class Writer(models.TextChoices):
    RECIPE = "recipe"
    LLM = "llm", "LLM"
    AGENT = "agent"
    PERSON = "person"
    SWEEP = "sweep"


class StepStatus(models.TextChoices):
    WRITING = "writing"
    JUDGING = "judging"
    JUDGED = "judged"
    DUPLICATE = "duplicate", "Same as an earlier step"
    FAILED = "failed", "No kernel"
    UNANSWERED = "unanswered", "No reply"


class StepQuerySet(TaskScoped["Step"]):
    def correct(self) -> "StepQuerySet":
        """Those whose kernel passed and still stands, fastest first."""
        passed = self.filter(status=StepStatus.JUDGED, evaluation__verdict=Outcome.CORRECT)
        standing = passed.filter(evaluation__disqualified_at=None).exclude(confirmation__verdict=Outcome.REJECTED)
        return standing.order_by("-evaluation__speedup", "number")


class Step(models.Model):
    """One move in a run: a parent, a direction, what was written and what the judge said."""

    task_path: ClassVar[str] = "run__revision__task__"

    run = models.ForeignKey("Run", models.CASCADE, related_name="steps")
    number = models.PositiveIntegerField()
    writer = models.CharField(max_length=8, choices=Writer)
    status = models.CharField(max_length=12, choices=StepStatus, default=StepStatus.WRITING)
    parent = models.ForeignKey(
        "self", models.CASCADE, null=True, blank=True, related_name="children", help_text="None is the reference."
    )
    repairs = models.ForeignKey("self", models.CASCADE, null=True, blank=True, related_name="+")

    variant_of = models.ForeignKey(
        "self",
        models.CASCADE,
        null=True,
        blank=True,
        related_name="variants",
        help_text="Whose reply held this kernel.",
    )
    setting = models.TextField(blank=True, help_text="What a sweep changed, such as BLOCK=512.")

    direction = models.ForeignKey("memory.Direction", models.PROTECT, null=True, blank=True, related_name="steps")
    strategy = models.ForeignKey("memory.Revision", models.PROTECT, null=True, blank=True, related_name="uses")
    offered = ArrayField(models.BigIntegerField(), default=list, blank=True, help_text="Strategy revisions retrieved.")
    terms = models.JSONField(null=True, blank=True, help_text="Memory's scores: why this direction won.")

    prompt = models.TextField(blank=True)
    reply = models.TextField(blank=True)
    reasoning = models.TextField(blank=True)
    prompt_tokens = models.PositiveIntegerField(default=0)
    completion_tokens = models.PositiveIntegerField(default=0)
    cost = models.DecimalField(max_digits=16, decimal_places=6, default=0, help_text="In dollars.")

    kernel = models.ForeignKey(Kernel, models.CASCADE, null=True, blank=True, related_name="steps")
    evaluation = models.ForeignKey(Evaluation, models.CASCADE, null=True, blank=True, related_name="steps")
    confirmation = models.ForeignKey(Evaluation, models.CASCADE, null=True, blank=True, related_name="+")
    gain = models.FloatField(null=True, blank=True, help_text="Over the parent, as memory counts it.")
    error = models.TextField(blank=True, help_text="Why there is no kernel.")
    created_at = models.DateTimeField(auto_now_add=True)
    finished_at = models.DateTimeField(null=True, blank=True)

    objects = StepQuerySet.as_manager()

    class Meta:
        ordering = ["number"]
        constraints = [
            models.UniqueConstraint(name="one_step_per_number", fields=["run", "number"]),
            models.UniqueConstraint(name="one_open_step_per_run", fields=["run"], condition=models.Q(finished_at=None)),
        ]

    def __str__(self) -> str:
        return f"step {self.number}"

    @property
    def tokens(self) -> int:
        return self.prompt_tokens + self.completion_tokens

    @property
    def speedup(self) -> float | None:
        return self.evaluation.speedup if self.evaluation else None

    @property
    def verdict(self) -> str | None:
        """None while the step is open. A step that yields no kernel counts as rejected."""
        if self.evaluation:
            return self.evaluation.verdict
        return Outcome.REJECTED.value if self.finished_at else None

    @property
    def reason(self) -> str:
        return self.evaluation.reason if self.evaluation else self.error

    @property
    def standing_gain(self) -> float:
        """Nothing while either of the two measurements is disqualified."""
        ends = (self.evaluation, self.run.evaluation_of(self.parent))
        return 0.0 if any(end and end.disqualified_at for end in ends) else self.gain or 0.0

    @property
    def twin(self) -> "Step | None":
        """The earlier step of this run in which the same kernel was judged."""
        return self.run.steps.filter(kernel=self.kernel, status=StepStatus.JUDGED, number__lt=self.number).first()

    @property
    def lineage(self) -> list["Step"]:
        """The steps from the reference to this one."""
        return [*self.parent.lineage, self] if self.parent else [self]

    def receive(self, reply: str, *, truncated: bool = False) -> None:
        """Store a writer's reply, with the kernel and the strategy that it names."""
        self.reply, self.status = reply, StepStatus.JUDGING
        if (named := replies.strategy(reply)) and not self.repairs:
            offered = Revision.objects.filter(pk__in=self.offered).select_related("strategy")
            self.strategy = next((item for item in offered if replies.spelled(item.strategy.slug) == named), None)
            if self.strategy:  # Flat memory offers strategies of several directions.
                self.direction_id = self.strategy.strategy.direction_id
        try:
            self.take(replies.kernels(reply)[0])
        except SourceError as error:
            self.error = "The reply was cut off at the model's limit of tokens. " * truncated + str(error)
            self.save()

    def take(self, source: str) -> None:
        self.kernel = self.run.revision.add_kernel(source, parent=self.parent.kernel if self.parent else None)
        self.status = StepStatus.JUDGING
        self.save()

    def finish(self, status: StepStatus) -> None:
        self.status, self.finished_at = status, timezone.now()
        self.save()
