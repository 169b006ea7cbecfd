from typing import Self

from django.db import models
from django.db.models.functions import Coalesce
from django.urls import reverse

from apps.accounts.models import Role, Team, User
from apps.benchmarks.models import Kernel
from apps.memory.content import Refused, check_text
from apps.memory.models.graph import Transition
from apps.memory.models.review import MAX_TEXT, Event, Reviewed, ReviewedQuerySet, State, audience, curating, require
from apps.memory.models.revisions import Revision

Subject = Revision | Transition | Kernel


class AnnotationQuerySet(ReviewedQuerySet["Annotation"]):
    def shown_to(self, user: User) -> Self:
        return self.visible_to(user).exclude(state=State.SUPERSEDED).select_related("author")

    def with_heir(self) -> Self:
        """Adds `heir`: the id of the strategy that one is about, or of the strategy that this was merged into."""
        return self.annotate(heir=Coalesce("revision__strategy__merged_into", "revision__strategy"))

    def write(
        self, subject: Subject, author: User | None, text: str, *, line: int | None = None, guidance: bool = False
    ) -> "Annotation":
        """A note for people or, as `guidance`, a proposal of words for prompts. It is as visible as its subject."""
        if author:
            require(author, Role.ENGINEER)
        _check(text)
        team: Team | None = None
        if isinstance(subject, Kernel):
            team, length = audience(subject.revision.task), len(lines(subject))
            if not line or not 1 <= line <= length:
                raise Refused(f"Choose a line from 1 to {length}.")
        elif isinstance(subject, Revision):
            team = subject.team
        about = {subject._meta.model_name or "": subject, "line": line if isinstance(subject, Kernel) else None}
        with curating():
            state = State.PROPOSED if guidance else State.NOTE
            annotation = self.create(text=text, author=author, team=team, state=state, **about)
            annotation.log(author, "proposed" if guidance else "wrote")
        return annotation


class Annotation(Reviewed):
    """Words about a strategy, a transition or one line of a kernel."""

    revision = models.ForeignKey(Revision, models.PROTECT, null=True, blank=True, related_name="annotations")
    transition = models.ForeignKey(Transition, models.PROTECT, null=True, blank=True, related_name="annotations")
    kernel = models.ForeignKey(Kernel, models.CASCADE, null=True, blank=True, related_name="annotations")
    line = models.PositiveIntegerField(null=True, blank=True)
    text = models.TextField()

    objects = AnnotationQuerySet.as_manager()

    class Meta:
        ordering = ["id"]
        constraints = [
            models.CheckConstraint(
                name="annotation_has_one_subject",
                condition=models.Q(revision__isnull=False, transition=None, kernel=None, line=None)
                | models.Q(revision=None, transition__isnull=False, kernel=None, line=None)
                | models.Q(revision=None, transition=None, kernel__isnull=False, line__isnull=False),
            )
        ]

    def __str__(self) -> str:
        return f"{'a note' if self.state == State.NOTE else 'guidance'} on {self.about}"

    def get_absolute_url(self) -> str:
        return reverse("memory:annotation", args=[self.pk])

    @property
    def about(self) -> str:
        if self.kernel:
            return f"line {self.line} of kernel {self.kernel}"
        return self.revision.title if self.revision else str(self.transition)

    @property
    def quoted_line(self) -> str:
        return lines(self.kernel)[self.line - 1].strip()[:200] if self.kernel and self.line else ""

    @property
    def for_prompt(self) -> str:
        if self.revision:  # By slug, because the title of the revision that it was written on may be unreviewed.
            return f"On {self.revision.strategy.heir.slug}: {self.text}"
        return f"On {f'the line `{self.quoted_line}`' if self.kernel else self.about}: {self.text}"

    def log(self, actor: User | None, action: str, comment: str = "") -> None:
        Event.objects.log(actor, action, comment, annotation=self, team=self.team)

    def promote(self, reviewer: User, comment: str = "") -> None:
        with self._deciding(reviewer):
            self._require_second_person(reviewer)
            self.move(State.PROMOTED, reviewer, "promoted", comment)
            for earlier in self.lineage[1:]:
                if earlier.state == State.PROMOTED:
                    earlier.move(State.RETIRED, reviewer, "retired", "Other words took its place.")

    def retire(self, reviewer: User, comment: str = "") -> None:
        with curating(self):
            self._require(reviewer, Role.REVIEWER)
            if self.state != State.PROMOTED:
                raise Refused("This guidance is not in use.")
            self.move(State.RETIRED, reviewer, "retired", comment)

    def edit(self, editor: User, text: str) -> "Annotation":
        """Propose other words. If someone else's edit came first, both stand, for a reviewer to choose between."""
        _check(text)
        with curating(self):
            self._require(editor, Role.ENGINEER)
            if self.is_open:
                self.state = State.SUPERSEDED
                self.save(update_fields=["state"])
            about = {field: getattr(self, field) for field in ("revision", "transition", "kernel", "line", "team")}
            edited = Annotation.objects.create(text=text, author=editor, replaces=self, **about)
            edited.log(editor, "edited")
        return edited


def waiting_for(user: User) -> int:
    """How many proposals that this person can see are waiting for a reviewer."""
    proposals = (Revision.objects.visible_to(user), Annotation.objects.visible_to(user))
    return sum(rows.filter(state=State.PROPOSED).count() for rows in proposals)


def lines(kernel: Kernel) -> list[str]:
    return kernel.source.removesuffix("\n").split("\n")


def _check(text: str) -> None:
    check_text(text)
    if not text.strip() or len(text) > MAX_TEXT:
        raise Refused(f"An annotation has from 1 to {MAX_TEXT:,} characters.")
