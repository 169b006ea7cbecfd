import math
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime, timedelta
from typing import Any, ClassVar, Self

from django.contrib.postgres.fields import ArrayField
from django.core.validators import MaxValueValidator, MinValueValidator
from django.db import IntegrityError, models, transaction
from django.db.models.functions import Now
from django.utils import timezone
from django.utils.text import Truncator
from django_q.tasks import async_task

from apps.accounts.models import Team, User
from apps.benchmarks.judge.verdict import Language
from apps.benchmarks.models import Device, Evaluation, Kernel, TaskRevision
from apps.benchmarks.models.tasks import TaskScoped
from apps.memory.content import storable
from apps.memory.models import Revision, audience
from apps.memory.terms import Memory
from apps.optimizer.limits import MAX_CANDIDATES, MAX_HINT, MAX_REGIONS, MAX_STEPS
from apps.optimizer.models import charges
from apps.optimizer.models.providers import default_model
from apps.optimizer.models.queue import LEASE, Ticket, Worker, queue_name
from apps.optimizer.models.steps import Step, StepStatus, Writer
from apps.optimizer.policies import Policy

TASK = "apps.optimizer.tasks.advance"
BENCH_PREFIX = "bench-"  # With a digest of its options, the idempotency key of a run of `kernelhub bench`.
NOTE_CHARACTERS = 1000


class RunError(ValueError):
    """What was asked of a run cannot be done. The message is for the person who asked."""


class Kind(models.TextChoices):
    SEARCH = "search"
    SUBMISSION = "submission"  # One kernel is judged and confirmed.
    PREFLIGHT = "preflight"  # The reference is vetted and profiled.
    EXPORT = "export"  # One confirmed kernel is tried as a package.


class Status(models.TextChoices):
    QUEUED = "queued"
    RUNNING = "running"
    FINISHED = "finished"
    FAILED = "failed"
    CANCELLED = "cancelled"


class Phase(models.TextChoices):
    PROFILE = "profile", "Profiling the reference"
    REGIONS = "regions", "Optimizing its parts"
    RECIPES = "recipes", "Applying recipes"
    WRITE = "write", "Writing kernels"
    SWEEP = "sweep", "Sweeping parameters"
    COMBINE = "combine", "Combining the winners"
    CONFIRM = "confirm", "Confirming the winner"
    DISTIL = "distil", "Proposing a strategy"
    DONE = "done", "Done"


ACTIVE = (Status.QUEUED, Status.RUNNING)
UNREAD_IN_HISTORY = (
    *("prompt", "reply", "reasoning", "terms", "strategy__strategy__vector", "strategy__strategy__applies"),
    *(f"strategy__{name}" for name in ("meaning", "when", "steps", "pitfalls", "example", "applies")),
)
NO_SEARCH: dict[str, Any] = {"recipes": False, "max_steps": 0, "model": ""}
LANGUAGES = {
    "cuda": (Language.CUDA, Language.TRITON, Language.EXTENSION),
    "cpu": (Language.CPP, Language.EXTENSION),
}


class RunQuerySet(TaskScoped["Run"]):
    def active(self) -> Self:
        return self.filter(status__in=ACTIVE)

    def benched(self) -> Self:
        return self.filter(author=None, idempotency_key__startswith=BENCH_PREFIX)

    def cancel_abandoned(self) -> None:
        """A command that was killed could not cancel its runs, and no other worker serves its lane."""
        alive = Worker.objects.filter(seen_at__gt=Now() - 4 * LEASE).values("lane")
        for run in self.active().exclude(lane="").exclude(lane__in=alive):
            run.cancel()

    def start(self, revision: TaskRevision, device: Device, *, model: str | None = None, **options: Any) -> "Run":
        """Queue a search. `options` are fields of Run; `model` is the hub's own unless given. Raises RunError."""
        run = Run(revision=revision, device=device, model=default_model() if model is None else model, **options)
        languages = LANGUAGES[device.kind]
        run.language = run.language or languages[0]
        if run.language not in languages:
            raise RunError(f"{device} runs kernels in {', '.join(languages)}, not in {run.language}.")
        if run.kind == Kind.SEARCH:
            run.incumbent = run.incumbent or revision.incumbent
        if run.incumbent and run.incumbent.revision_id != revision.pk:
            raise RunError("That kernel belongs to another task.")
        try:
            with transaction.atomic():
                run.save()
                run.enqueue()
        except IntegrityError:
            earlier = Run.objects.filter(author=run.author, idempotency_key=run.idempotency_key)
            if not run.idempotency_key or not earlier:
                raise
            if (earlier[0].revision, earlier[0].device) != (revision, device):
                raise RunError("That idempotency key was used for another task or device.") from None
            return earlier[0]
        return run

    def submit(self, kernel: Kernel, device: Device, **options: Any) -> "Run":
        """Queue one kernel to be judged and confirmed, with no search."""
        return self.start(kernel.revision, device, kind=Kind.SUBMISSION, incumbent=kernel, **NO_SEARCH, **options)

    def preflight(self, revision: TaskRevision, device: Device, **options: Any) -> "Run":
        """Queue the reference to be vetted and profiled. The verdict becomes the run's `baseline`."""
        return self.start(revision, device, kind=Kind.PREFLIGHT, **NO_SEARCH, **options)


def is_served(ticket: Ticket) -> bool:
    return any(worker.queue == ticket.queue for worker in Worker.objects.serving().select_related("device"))


class Run(models.Model):
    """One search on one task and device model. `apps.optimizer.tasks` advances it."""

    task_path: ClassVar[str] = "revision__task__"

    revision = models.ForeignKey(TaskRevision, models.CASCADE, related_name="runs")
    device = models.ForeignKey(Device, models.PROTECT, related_name="runs")
    author = models.ForeignKey(User, models.PROTECT, null=True, blank=True, related_name="runs")
    kind = models.CharField(max_length=12, choices=Kind, default=Kind.SEARCH)
    idempotency_key = models.CharField(max_length=200, blank=True, help_text="Starting twice with one gives one run.")
    lane = models.CharField(max_length=32, blank=True, help_text="Set if a command's own workers serve it.")

    incumbent = models.ForeignKey(Kernel, models.CASCADE, null=True, blank=True, related_name="+")
    recipes = models.BooleanField(default=True, help_text="Try recipes before the writer.")
    regions = models.PositiveSmallIntegerField(
        default=0,
        db_default=0,
        validators=[MaxValueValidator(MAX_REGIONS)],
        help_text="Cut out at most this many parts of the model, and optimize each in a run of its own.",
    )
    whole = models.ForeignKey(
        "self",
        models.CASCADE,
        null=True,
        blank=True,
        related_name="parts",
        help_text="The run on the model that this task was cut from.",
    )
    writer = models.CharField(max_length=8, choices=Writer.choices[1:3], default=Writer.LLM)
    model = models.CharField(max_length=200, blank=True)
    memory_mode = models.CharField(
        max_length=12, choices=[(item.value, item.value) for item in Memory], default=Memory.HTAM.value
    )
    policy = models.CharField(max_length=8, choices=[(item.value, item.value) for item in Policy], default="greedy")
    candidates = models.PositiveSmallIntegerField(
        default=1, validators=[MinValueValidator(1), MaxValueValidator(MAX_CANDIDATES)], help_text="Kernels to a reply."
    )
    language = models.CharField(max_length=16, choices=[(item.value, item.value) for item in Language], blank=True)
    hint = models.TextField(blank=True, max_length=MAX_HINT, help_text="Goes into every later prompt.")
    max_steps = models.PositiveSmallIntegerField(default=6, validators=[MaxValueValidator(MAX_STEPS)])
    max_tokens = models.PositiveIntegerField(null=True, blank=True)
    max_cost = models.DecimalField(
        max_digits=16, decimal_places=6, null=True, blank=True, validators=[MinValueValidator(0)], help_text="Dollars."
    )
    max_seconds = models.PositiveIntegerField(null=True, blank=True)

    status = models.CharField(max_length=12, choices=Status, default=Status.QUEUED)
    phase = models.CharField(max_length=12, choices=Phase, default=Phase.PROFILE)
    baseline = models.ForeignKey(Evaluation, models.CASCADE, null=True, blank=True, related_name="+")
    matches = ArrayField(
        models.BigIntegerField(), null=True, blank=True, help_text="The recipes that fit the best kernel, once known."
    )
    result = models.ForeignKey(
        Evaluation,
        models.CASCADE,
        null=True,
        blank=True,
        related_name="runs",
        help_text="The confirming measurement. It has no kernel if the reference is kept.",
    )
    proposal = models.ForeignKey(Revision, models.SET_NULL, null=True, blank=True, related_name="+")
    interface = models.JSONField(null=True, blank=True, help_text="What an export found out about calling its kernel.")
    tokens = models.PositiveBigIntegerField(default=0)
    cost = models.DecimalField(max_digits=16, decimal_places=6, default=0, help_text="In dollars.")
    notes = ArrayField(models.TextField(), default=list, blank=True, help_text="What a reader should know.")
    error = models.TextField(blank=True)
    created_at = models.DateTimeField(auto_now_add=True)
    started_at = models.DateTimeField(null=True, blank=True)
    finished_at = models.DateTimeField(null=True, blank=True)
    paused = models.DurationField(default=timedelta, help_text="How long it lay stopped before it was resumed.")

    objects = RunQuerySet.as_manager()

    class Meta:
        ordering = ["-id"]
        indexes = [models.Index(name="run_active", fields=["-id"], condition=models.Q(status__in=ACTIVE))]
        constraints = [
            models.UniqueConstraint(
                name="one_run_per_key", fields=["author", "idempotency_key"], condition=~models.Q(idempotency_key="")
            )
        ]

    def __str__(self) -> str:
        return f"run {self.pk}"

    @property
    def is_active(self) -> bool:
        return self.status in ACTIVE

    @property
    def seconds(self) -> float:
        return self.seconds_until(self.finished_at) if self.finished_at else 0.0

    def seconds_until(self, moment: datetime) -> float:
        return (moment - self.started_at - self.paused).total_seconds() if self.started_at else 0.0

    @property
    def is_benched(self) -> bool:
        return self.author_id is None and self.idempotency_key.startswith(BENCH_PREFIX)

    @property
    def has_writer(self) -> bool:
        return self.writer == Writer.AGENT or bool(self.model)

    @property
    def spent_budget(self) -> str:
        """The budget that allows no more requests, if there is one."""
        if self.max_tokens is not None and self.tokens >= self.max_tokens:
            return f"{self.max_tokens:,} tokens"
        if self.max_cost is not None and self.cost >= self.max_cost:
            return f"${self.max_cost.normalize():f}"
        return ""

    @property
    def lost_its_writer(self) -> bool:
        """Whether the LLM's failures ended the writing, or were all of it."""
        asked = self.steps.filter(writer=Writer.LLM, variant_of=None).order_by("number")
        lost = [status == StepStatus.UNANSWERED for status in asked.values_list("status", flat=True)]
        had_room = len(lost) < self.max_steps and self.seconds < (self.max_seconds or math.inf)
        return bool(lost) and lost[-1] and not self.spent_budget and (had_room or all(lost))

    @property
    def team(self) -> Team | None:
        """Whose private memory it may use. A run that everyone can read uses none."""
        return audience(self.revision.task)

    @property
    def payer(self) -> Team | None:
        return charges.payer(self.author, self.revision.task.team)

    @property
    def open_step(self) -> Step | None:
        return self.steps.filter(finished_at=None).first()

    @property
    def awaited_step(self) -> Step | None:
        """The step whose prompt waits for an outside agent."""
        return self.steps.filter(writer=Writer.AGENT, status=StepStatus.WRITING).first() if self.is_active else None

    @property
    def best_step(self) -> Step | None:
        """`result` is the figure that holds."""
        return self.steps.winning().first()

    @property
    def best(self) -> Evaluation | None:
        step = None if self.result else self.best_step
        return self.result or (step.evaluation if step else self.baseline)

    @property
    def queue_position(self) -> int | None:
        """How many others go first. None unless it waits for a worker."""
        ticket = Ticket.objects.waiting().filter(run=self).first()
        return ticket.position if ticket else None

    @property
    def lacks_worker(self) -> bool:
        ticket = Ticket.objects.waiting().filter(run=self).first()
        return ticket is not None and not is_served(ticket)

    def history(self) -> list[Step]:
        """Its steps without their long texts, in one query. Following their parents takes no other."""
        steps = self.steps.select_related("evaluation", "strategy__strategy").defer(*UNREAD_IN_HISTORY).in_bulk()
        for step in steps.values():
            step.parent = steps.get(step.parent_id or 0)
        return sorted(steps.values(), key=lambda step: step.number)

    def evaluation_of(self, step: Step | None) -> Evaluation:
        """Of a judged step or, for None, of the reference."""
        evaluation = step.evaluation if step else self.baseline
        assert evaluation, f"{step or 'The reference'} has not been judged."
        return evaluation

    def accepts(self, evaluation: Evaluation) -> bool:
        """Whether this is faster than the reference beyond noise. A submission goes on the board at any speed."""
        timing = evaluation.report.timing
        return bool(timing and not evaluation.disqualified_at and (timing.low > 1 or self.kind == Kind.SUBMISSION))

    def note(self, text: str) -> None:
        text = Truncator(storable(text)).chars(NOTE_CHARACTERS)
        if text and text not in self.notes:
            self.notes.append(text)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Reload the row, keep others from it, and save it at the end."""
        with transaction.atomic():
            # Only what never changes is joined: after a wait for the lock, a join is not made again.
            rows = Run.objects.select_related("revision__task", "device")
            self.refresh_from_db(from_queryset=rows.select_for_update(no_key=True, of=["self"]))
            yield
            self.save()

    def enqueue(self) -> None:
        """Ask for the next piece of work."""
        if queue := self._queue():
            async_task(TASK, self.pk, cluster=queue)

    def _queue(self) -> str:
        """Empty while it waits for an agent or for its parts. A device's queue never waits for a writer."""
        writer = self.steps.filter(status=StepStatus.WRITING).values_list("writer", flat=True).first()
        if writer == Writer.AGENT or (self.phase == Phase.REGIONS and self.parts.active().exists()):
            return ""
        device = None if writer == Writer.LLM or self.phase == Phase.DISTIL else self.device
        return queue_name(device, self.model, self.lane)

    def end(self, status: Status, error: str = "") -> None:
        self.status, self.error, self.finished_at = status, storable(error), timezone.now()
        if whole := self.whole:
            self.save()
            with whole.locked():  # It has waited for its parts with no ticket.
                if whole.is_active and whole.phase == Phase.REGIONS and not Ticket.objects.filter(run=whole).exists():
                    whole.enqueue()

    def cancel(self) -> None:
        """Stop, and keep what was found. Work that is under way is still stored when it ends."""
        with self.locked():
            if self.is_active:
                self.end(Status.CANCELLED)
                Ticket.objects.waiting().filter(run=self).delete()
        for part in self.parts.active():
            part.cancel()

    def resume(self, *, lane: str = "") -> None:
        """Go on from where a cancelled or failed run stopped. Raises RunError."""
        with self.locked():
            if self.status not in (Status.CANCELLED, Status.FAILED):
                raise RunError("Only a cancelled or failed run can be resumed.")
            if self.started_at and self.finished_at:
                self.paused += timezone.now() - self.finished_at
            self.status, self.error, self.finished_at, self.lane = Status.QUEUED, "", None, lane
            if self.baseline and self.baseline.speedup is None:
                self.baseline = None  # The task was refused, perhaps for want of memory or time.
            for part in self.parts.filter(status=Status.CANCELLED) if self.phase == Phase.REGIONS else ():
                part.resume(lane=lane)
            queue, tickets = self._queue(), Ticket.objects.filter(run=self)
            (tickets.waiting() if queue else tickets).delete()
            if not tickets.update(queue=queue):  # A worker that still holds it may be dead, and its lane with it.
                self.enqueue()

    def add_hint(self, text: str) -> None:
        with self.locked():
            self.hint = f"{self.hint}\n{storable(text)}".strip()

    def answer(self, number: int, reply: str) -> None:
        """Take an outside agent's reply to the prompt of step `number`. Raises RunError."""
        with self.locked():
            step = self.awaited_step
            if not step or step.number != number:
                raise RunError(f"Step {number} of {self} is not waiting for a reply.")
            if step.plans.filter(reply=storable(reply)).exclude(reply="").exists():
                raise RunError(f"Step {number} of {self} has that plan already. Fetch its new prompt.")
            step.receive(storable(reply))
            self.enqueue()
