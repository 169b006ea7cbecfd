from typing import ClassVar

from django.contrib.postgres.fields import ArrayField
from django.db import models
from django.template.loader import render_to_string
from django.utils import timezone

from apps.benchmarks.judge.source import SourceError
from apps.benchmarks.judge.verdict import Outcome
from apps.benchmarks.models import Evaluation, Kernel
from apps.benchmarks.models.tasks import TaskScoped
from apps.memory.content import storable
from apps.memory.models import Revision
from apps.optimizer import plans, replies

MAX_PLANS = 2
SETTLED = ("id", "prompt", "reply", "reasoning", "terms")  # Long, and stored before a step is finished.


class Writer(models.TextChoices):
    RECIPE = "recipe"
    LLM = "llm", "LLM"
    AGENT = "agent"
    PERSON = "person"
    SWEEP = "sweep"
    COMBINE = "combine"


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

    def winning(self) -> "StepQuerySet":
        """Those that beat their parent and the reference, as measured while searching."""
        return self.correct().filter(gain__gt=0, evaluation__speedup__gt=1)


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
    part = models.ForeignKey(
        "Run", models.CASCADE, null=True, blank=True, related_name="+", help_text="Whose winner this step puts back."
    )
    setting = models.TextField(blank=True, help_text="What a sweep changed, such as BLOCK=512.")

    direction = models.ForeignKey("memory.Direction", models.PROTECT, null=True, blank=True, related_name="steps")
    strategy = models.ForeignKey("memory.Revision", models.PROTECT, null=True, blank=True, related_name="uses")
    offered = ArrayField(models.BigIntegerField(), default=list, blank=True, help_text="Strategy revisions retrieved.")
    along = ArrayField(
        models.BigIntegerField(),
        default=list,
        db_default=[],
        blank=True,
        help_text="Further recipes' revisions applied.",
    )
    dropped = ArrayField(
        models.BigIntegerField(), default=list, db_default=[], blank=True, help_text="Those of its parent's left out."
    )
    terms = models.JSONField(null=True, blank=True, help_text="Memory's scores: why this direction won.")

    idea = models.TextField(blank=True, db_default="", help_text="The change, in the writer's own sentence.")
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
        return reason_of(self.error, self.evaluation.reason if self.evaluation else None)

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

    @property
    def recipes(self) -> list[int]:
        """The revisions that a recipe's step and its ancestors have applied, and not left out again."""
        own = [self.strategy_id, *self.along] if self.strategy_id else []
        return [pk for pk in (self.parent.recipes if self.parent else []) if pk not in self.dropped] + own

    @property
    def label(self) -> str:
        """Names its present prompt in files: step3, and after a plan that came alone, step3-2."""
        turn = 1 + self.plans.exclude(reply="").count()
        return f"step{self.number}" + f"-{turn}" * (turn > 1)

    @property
    def is_planned(self) -> bool:
        """Whether its writer is asked for a plan first."""
        facts = self.run.evaluation_of(None).report.facts if self.run.baseline_id else None
        return bool(facts and not self.repairs_id and plans.is_multi_stage(facts))

    def receive(self, reply: str, *, truncated: bool = False) -> None:
        """Store a writer's reply. After one that holds a plan and no kernel, the step waits for another."""
        self._credit(reply)
        source, self.error = "", "The reply was cut off at the model's limit of tokens. " * truncated
        try:
            source = replies.kernels(reply)[0]
        except SourceError as error:
            self.error += str(error)
        if (plan := self._check_plan(reply)) and not source:
            if not plan.faults or self.plans.count() < MAX_PLANS:
                return self._ask_again(plan, reply)
            self.error = f"No plan passed its check. {' '.join(plan.faults)}"
        self.reply, self.status = reply, StepStatus.JUDGING
        return self.take(source) if source else self.save()

    def _credit(self, reply: str) -> None:
        """A strategy gets evidence only from a writer that says it applied it."""
        self.idea = replies.idea(reply) or self.idea
        if not self.repairs:
            earlier = map(replies.strategy, self.plans.order_by("-id").values_list("reply", flat=True).iterator())
            named = replies.strategy(reply) or next(filter(None, earlier), None)
            offered = Revision.objects.filter(pk__in=self.offered).select_related("strategy")
            brief = offered.only("strategy__slug", "strategy__direction")
            self.strategy = next((item for item in brief if replies.spelled(item.strategy.slug) == named), None)
            if self.strategy:  # Flat memory offers strategies of several directions.
                self.direction_id = self.strategy.strategy.direction_id

    def _check_plan(self, reply: str) -> "Plan | None":
        """Once a plan has passed, only code is of use."""
        if not ((text := replies.plan(reply)) and self.is_planned) or self.plans.filter(faults=[]).exists():
            return None
        facts = self.run.evaluation_of(None).report.facts
        assert facts
        return self.plans.create(text=text, faults=list(map(storable, plans.faults(text, facts, self.run.device.info))))

    def _ask_again(self, plan: "Plan", reply: str) -> None:
        plan.prompt, plan.reply = self.prompt, reply
        plan.save()
        self.prompt, self.error = f"{self.prompt}\n\n{plan.answer}", ""
        self.save()

    def take(self, source: str) -> None:
        self.kernel = self.run.revision.add_kernel(source, parent=self.parent.kernel if self.parent else None)
        self.status = StepStatus.JUDGING
        self.save()

    def finish(self, status: StepStatus) -> None:
        self.status, self.finished_at = status, timezone.now()
        self.save(update_fields=[field.name for field in self._meta.concrete_fields if field.name not in SETTLED])


def reason_of(error: str, judged: str | None) -> str:
    """What was wrong with a reply matters only if its kernel did not pass."""
    return error if judged is None else judged and error + judged


class Plan(models.Model):
    """A plan that a step's writer sent. One that came without a kernel keeps its own prompt and reply."""

    step = models.ForeignKey(Step, models.CASCADE, related_name="plans")
    text = models.TextField()
    faults = ArrayField(models.TextField(), default=list, blank=True)
    prompt = models.TextField(blank=True)
    reply = models.TextField(blank=True)

    class Meta:
        ordering = ["id"]

    def __str__(self) -> str:
        return f"a plan of {self.step}"

    @property
    def answer(self) -> str:
        """What the prompt goes on with."""
        context = {"plan": self, "text": replies.fenced(self.text, "json"), "step": self.step, "run": self.step.run}
        return render_to_string("prompts/planned.md", context).strip()
