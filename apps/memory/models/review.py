"""What revisions and guidance have in common: who may see them, how they are reviewed, and the audit trail."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self, TypeVar

from django.db import connection, models, transaction

from apps.accounts.models import Role, Team, User
from apps.benchmarks.models import Task, Visibility
from apps.memory.content import Refused, check_text

M = TypeVar("M", bound=models.Model)
SUBJECTS = ("revision", "kernel", "transition__source", "transition__target")  # What names an annotation.
MAX_TEXT = 4000
CURATION_LOCK = 0x4B48_4D45


class State(models.TextChoices):
    NOTE = "note"  # An annotation that is not guidance.
    PROPOSED = "proposed"
    CHANGES_REQUESTED = "changes_requested"
    PROMOTED = "promoted"
    REJECTED = "rejected"
    SUPERSEDED = "superseded"  # Edited into a newer proposal.
    MERGED = "merged"
    RETIRED = "retired"


OPEN = [State.PROPOSED, State.CHANGES_REQUESTED]


def audience(task: Task) -> Team | None:
    """The team that alone may see what comes of this task, or None if everyone may."""
    return task.team if task.visibility == Visibility.TEAM else None


def require(user: User, role: Role) -> None:
    if not user.has_role(role):
        raise Refused(f"This needs the role of {role.label.lower()}.")


@contextmanager
def curating(*rows: models.Model) -> Iterator[None]:
    """Take memory's one write lock and read these rows afresh. Changes are brief and rare, and may span strategies."""
    with transaction.atomic(), connection.cursor() as cursor:
        cursor.execute("SELECT pg_advisory_xact_lock(%s)", [CURATION_LOCK])
        for row in rows:
            row.refresh_from_db()
        yield


class ReviewedQuerySet(models.QuerySet[M]):
    def visible_to(self, user: User) -> Self:
        return self.filter(models.Q(team=None) | models.Q(team__in=user.teams.all()))

    def visible_to_team(self, team: Team | None) -> Self:
        return self.filter(models.Q(team=None) | models.Q(team=team))

    def open(self) -> Self:
        return self.filter(state__in=OPEN)


class Reviewed(models.Model):
    """Text that reaches runs only once it is promoted. It never changes: an edit is a new row that replaces it."""

    state = models.CharField(max_length=20, choices=State, default=State.PROPOSED, db_index=True)
    author = models.ForeignKey(User, models.PROTECT, null=True, blank=True, related_name="+")
    team = models.ForeignKey(Team, models.PROTECT, null=True, blank=True, related_name="+")
    replaces = models.ForeignKey("self", models.PROTECT, null=True, blank=True, related_name="replacements")
    created_at = models.DateTimeField(auto_now_add=True)

    class Meta:
        abstract = True

    @property
    def is_open(self) -> bool:
        return self.state in OPEN

    @property
    def lineage(self) -> list["Reviewed"]:
        """Itself, and then the rows that it is an edit of."""
        rows = [self]
        while earlier := rows[-1].replaces:
            rows.append(earlier)
        return rows

    def log(self, actor: User | None, action: str, comment: str = "") -> None:
        raise NotImplementedError

    def request_changes(self, reviewer: User, comment: str) -> None:
        if not comment.strip():
            raise Refused("Say what should change.")
        with self._deciding(reviewer):
            self.move(State.CHANGES_REQUESTED, reviewer, "requested changes to", comment)

    def reject(self, reviewer: User, comment: str = "") -> None:
        with self._deciding(reviewer):
            self.move(State.REJECTED, reviewer, "rejected", comment)

    def may_be_promoted_by(self, reviewer: User) -> bool:
        """Its writers need another reviewer. If all of them did, any but its last editor will do."""
        others = User.objects.filter(is_active=True, role__gte=Role.REVIEWER).exclude(pk=reviewer.pk)
        if self.team_id:
            others = others.filter(teams=self.team_id)
        if reviewer.pk == self.author_id:
            return not others.exists()
        authors = {row.author_id for row in self.lineage if row.author_id}
        return reviewer.pk not in authors or not others.exclude(pk__in=authors).exists()

    def move(self, state: State, actor: User | None, action: str, comment: str = "") -> None:
        self.log(actor, action, comment)  # First, because it may refuse the comment.
        self.state = state
        self.save(update_fields=["state"])

    def _require(self, user: User, role: Role) -> None:
        require(user, role)
        if self.team_id and not user.teams.filter(pk=self.team_id).exists():
            raise Refused("This belongs to another team.")

    def _require_open(self) -> None:
        if not self.is_open:
            raise Refused(f"This is not open for review: its state is “{self.get_state_display().lower()}”.")

    def _require_second_person(self, reviewer: User) -> None:
        if not self.may_be_promoted_by(reviewer):
            raise Refused("You wrote this, so another reviewer has to promote it.")

    @contextmanager
    def _deciding(self, reviewer: User) -> Iterator[None]:
        with curating(self):
            self._require(reviewer, Role.REVIEWER)
            self._require_open()
            yield


class EventQuerySet(models.QuerySet["Event"]):
    def visible_to(self, user: User) -> Self:
        teams = user.teams.all()
        return self.filter(
            models.Q(team=None) | models.Q(team__in=teams),
            models.Q(revision__team=None) | models.Q(revision__team__in=teams),
            models.Q(annotation__team=None) | models.Q(annotation__team__in=teams),
        )

    def described(self) -> Self:
        return self.select_related("actor", "revision", *(f"annotation__{subject}" for subject in SUBJECTS))

    def log(self, actor: User | None, action: str, comment: str = "", **subject: Any) -> None:
        check_text(comment)
        if len(comment) > MAX_TEXT:
            raise Refused(f"A comment has at most {MAX_TEXT:,} characters.")
        self.create(actor=actor, action=action, comment=comment, **subject)


class Event(models.Model):
    """One line of the audit trail. What was said while only a team could see it stays with that team."""

    actor = models.ForeignKey(User, models.PROTECT, null=True, blank=True, related_name="+")
    action = models.CharField(max_length=40)
    comment = models.TextField(blank=True)
    revision = models.ForeignKey("Revision", models.PROTECT, null=True, blank=True, related_name="events")
    annotation = models.ForeignKey("Annotation", models.CASCADE, null=True, blank=True, related_name="events")
    team = models.ForeignKey(Team, models.PROTECT, null=True, blank=True, related_name="+")
    created_at = models.DateTimeField(auto_now_add=True)

    objects = EventQuerySet.as_manager()

    class Meta:
        ordering = ["-id"]

    def __str__(self) -> str:
        return f"{self.actor or 'KernelHub'} {self.action} {self.subject}"

    @property
    def subject(self) -> models.Model | None:
        return self.revision or self.annotation
