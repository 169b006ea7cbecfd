from typing import TYPE_CHECKING, ClassVar, Self, TypeVar

from django.core.exceptions import PermissionDenied
from django.db import models, transaction
from django.urls import reverse

from apps.accounts.models import Role, Team, User
from apps.benchmarks.judge import source as sources
from apps.benchmarks.judge.verdict import Job, Language, Mode, Precision

if TYPE_CHECKING:
    from apps.benchmarks.models.evaluations import Evaluation

M = TypeVar("M", bound=models.Model)


class Visibility(models.TextChoices):
    ORGANIZATION = "organization"
    TEAM = "team"


class TaskScoped(models.QuerySet[M]):
    """Rows that inherit the visibility of a task. The model names the way there in `task_path`."""

    def visible_to(self, user: User) -> Self:
        return self._open_or_of(user.teams.all())

    def visible_to_team(self, team: Team | None) -> Self:
        return self._open_or_of([team] if team else [])

    def _open_or_of(self, teams: models.QuerySet[Team] | list[Team]) -> Self:
        path = self.model.task_path  # type: ignore[attr-defined]
        is_open = models.Q(**{f"{path}visibility": Visibility.ORGANIZATION})
        return self.filter(is_open | models.Q(**{f"{path}team__in": teams}))


class Task(models.Model):
    """A name and its owners. What is optimized is one of its revisions."""

    task_path: ClassVar[str] = ""

    name = models.CharField(max_length=200)
    suite = models.CharField(max_length=200, blank=True)
    team = models.ForeignKey(Team, models.PROTECT, null=True, blank=True, related_name="tasks")
    author = models.ForeignKey(User, models.PROTECT, null=True, blank=True, related_name="tasks")
    visibility = models.CharField(max_length=16, choices=Visibility, default=Visibility.ORGANIZATION)
    created_at = models.DateTimeField(auto_now_add=True)

    objects = TaskScoped.as_manager()

    class Meta:
        ordering = ["-id"]
        constraints = [
            models.CheckConstraint(
                name="private_task_has_a_team",
                condition=models.Q(visibility=Visibility.ORGANIZATION) | models.Q(team__isnull=False),
                violation_error_message="A task that only its team may see needs a team.",
            )
        ]

    def __str__(self) -> str:
        return self.name

    def get_absolute_url(self) -> str:
        return reverse("task", args=[self.pk])

    @property
    def private(self) -> bool:
        return self.visibility == Visibility.TEAM

    @staticmethod
    def teams_for(user: User, task: "Task | None" = None) -> models.QuerySet[Team]:
        """The teams to which this person may give a task."""
        return Team.objects.filter(models.Q(pk__in=user.teams.all()) | models.Q(pk=task.team_id if task else None))

    def managed_by(self, user: User) -> bool:
        """Whether this person may rename the task, revise it and change who sees it."""
        if not user.has_role(Role.ENGINEER):
            return False
        if self.team_id:
            return user.teams.filter(pk=self.team_id).exists() or (not self.private and user.has_role(Role.ADMIN))
        return self.author_id in (None, user.pk) or user.has_role(Role.ADMIN)

    def require_manager(self, user: User) -> None:
        if not self.managed_by(user):
            raise PermissionDenied(
                "Only the engineers of a task's team may change it, or its author if it has no team."
            )

    def revise(
        self,
        source: str,
        *,
        author: User | None = None,
        precision: str = Precision.STANDARD,
        mode: str = Mode.EVAL,
        gradients: bool = False,
    ) -> "TaskRevision":
        """Add a revision, unless the newest one says the same. Raises SourceError for a file that cannot be a task."""
        sources.check_task(source)
        content = {"source": source, "precision": precision, "mode": mode, "gradients": gradients}
        with transaction.atomic():
            Task.objects.select_for_update().get(pk=self.pk)
            newest = self.revisions.first()
            if newest and all(getattr(newest, field) == value for field, value in content.items()):
                return newest
            return self.revisions.create(number=newest.number + 1 if newest else 1, author=author, **content)


class TaskRevision(models.Model):
    task_path: ClassVar[str] = "task__"

    task = models.ForeignKey(Task, models.CASCADE, related_name="revisions")
    number = models.PositiveIntegerField()
    source = models.TextField()
    precision = models.CharField(max_length=16, choices=[(item.value, item.value) for item in Precision])
    mode = models.CharField(max_length=8, choices=[(item.value, item.value) for item in Mode])
    gradients = models.BooleanField(default=False)
    incumbent = models.ForeignKey(
        "Kernel",
        models.SET_NULL,
        null=True,
        blank=True,
        related_name="+",
        help_text="The kernel in production, which every confirming measurement times as well.",
    )
    author = models.ForeignKey(User, models.PROTECT, null=True, blank=True, related_name="+")
    created_at = models.DateTimeField(auto_now_add=True)

    objects = TaskScoped.as_manager()

    class Meta:
        ordering = ["-number"]
        constraints = [models.UniqueConstraint(name="one_revision_per_number", fields=["task", "number"])]

    def __str__(self) -> str:
        return f"{self.task} r{self.number}"

    def get_absolute_url(self) -> str:
        return reverse("revision", args=[self.task_id, self.number])

    def add_kernel(self, source: str, *, parent: "Kernel | None" = None, author: User | None = None) -> "Kernel":
        """The kernel with this source, which keeps its first parent and author if it is already known."""
        details = {"source": source, "language": sources.language(source), "parent": parent, "author": author}
        return self.kernels.get_or_create(digest=sources.digest(source), defaults=details)[0]

    @transaction.atomic
    def set_incumbent(self, kernel: "Kernel | None") -> None:
        """Boards then show no speedup that was measured against another."""
        if kernel and kernel.revision_id != self.pk:
            raise ValueError("That kernel belongs to another task.")
        self.incumbent = kernel
        self.save(update_fields=["incumbent"])
        for board in self.boards.order_by("id"):
            board.refresh()

    def job(self, kernel: "Kernel | None", device: str, *, confirm: bool = False, workload: int | None = None) -> Job:
        """Ask about a kernel, or about the reference alone.

        Confirming builds the extension, and times torch.compile and the incumbent.
        """
        return Job(
            self.source,
            kernel.source if kernel else None,
            device,
            Precision(self.precision),
            Mode(self.mode),
            self.gradients,
            compile_baseline=confirm,
            extension=confirm,
            workload=workload,
            incumbent=self.incumbent.source if confirm and self.incumbent else None,
        )


class Kernel(models.Model):
    task_path: ClassVar[str] = "revision__task__"

    revision = models.ForeignKey(TaskRevision, models.CASCADE, related_name="kernels")
    digest = models.CharField(max_length=64)
    source = models.TextField()
    language = models.CharField(max_length=16, choices=[(item.value, item.value) for item in Language])
    parent = models.ForeignKey("self", models.SET_NULL, null=True, blank=True, related_name="children")
    author = models.ForeignKey(User, models.PROTECT, null=True, blank=True, related_name="kernels")
    created_at = models.DateTimeField(auto_now_add=True)

    objects = TaskScoped.as_manager()

    class Meta:
        indexes = [
            models.Index(name="kernel_by_digest", fields=["digest"]),
            models.Index(name="kernel_by_language", fields=["language", "-id"]),
        ]
        constraints = [models.UniqueConstraint(name="one_kernel_per_content", fields=["revision", "digest"])]

    def __str__(self) -> str:
        return self.digest[:10]

    def get_absolute_url(self) -> str:
        return reverse("kernel", args=[self.pk])

    @property
    def is_incumbent(self) -> bool:
        return self.revision.incumbent_id == self.pk

    def leave_production(self) -> None:
        if self.is_incumbent:
            self.revision.set_incumbent(None)

    def locked_evaluations(self) -> models.QuerySet["Evaluation"]:
        """Its evaluations. No other transaction can add or disqualify one until this one ends."""
        Kernel.objects.select_for_update(no_key=True).values("pk").get(pk=self.pk)
        return self.evaluations.all()
