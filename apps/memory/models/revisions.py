from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import msgspec
from django.contrib.postgres.fields import ArrayField
from django.contrib.postgres.search import SearchVectorField
from django.db import models
from django.urls import reverse
from msgspec import structs
from pgvector.django import HnswIndex, VectorField

from apps.accounts.models import Role, Team, User
from apps.benchmarks.models import Kernel
from apps.memory.content import Conflict, Content, Refused, combine
from apps.memory.models.review import OPEN, Event, Reviewed, ReviewedQuerySet, State, audience, curating

if TYPE_CHECKING:
    from apps.memory.models.evidence import Evidence
    from apps.memory.models.strategies import Strategy

MEANING_DIMENSIONS = 384


class Origin(models.TextChoices):
    LIBRARY = "library", "Shipped library"
    PERSON = "person", "Written by a person"
    RUN = "run", "Distilled from a win"
    WINNER = "winner", "A winning kernel"
    FAILURES = "failures", "Repeated failures"
    MERGE = "merge", "Left over from a merge"
    IMPORT = "import", "Imported"


def drawn_for(team: Team | None, evidence: Iterable["Evidence"], kernel: Kernel | None) -> Team | None:
    """The team that alone may see a proposal with these sources, or None if everyone may."""
    tasks = [row.task for row in evidence] + ([kernel.revision.task] if kernel else [])
    teams = {team, *map(audience, tasks)} - {None}
    if len(teams) > 1:
        raise Refused("A proposal cannot draw on the private work of two teams.")
    return next(iter(teams), None)


class RevisionQuerySet(ReviewedQuerySet["Revision"]):
    def add(
        self,
        strategy: "Strategy",
        content: Content,
        author: User | None,
        origin: str,
        *,
        team: Team | None = None,
        evidence: Iterable["Evidence"] = (),
        kernel: Kernel | None = None,
        base: "Revision | None" = None,
        replaces: "Revision | None" = None,
    ) -> "Revision":
        """The next revision of a strategy, as a proposal. The caller is `curating`."""
        evidence = list(evidence)
        number = (strategy.revisions.aggregate(last=models.Max("number"))["last"] or 0) + 1
        revision = self.create(
            strategy=strategy,
            number=number,
            author=author,
            origin=origin,
            team=drawn_for(team, evidence, kernel),
            kernel=kernel or (replaces.kernel if replaces else None),
            base=base,
            replaces=replaces,
            **msgspec.to_builtins(content),
        )
        revision.cited.set([*evidence, *(replaces.cited.all() if replaces else [])])
        revision.log(author, "edited" if replaces else "proposed")
        return revision


class Revision(Reviewed):
    """One immutable wording of a strategy. Promoted means that it passed review; runs get the current one."""

    strategy = models.ForeignKey("Strategy", models.PROTECT, related_name="revisions")
    number = models.PositiveIntegerField()
    origin = models.CharField(max_length=16, choices=Origin)
    base = models.ForeignKey(
        "self", models.PROTECT, null=True, blank=True, related_name="+", help_text="The promoted revision it changes."
    )
    kernel = models.ForeignKey(
        Kernel, models.SET_NULL, null=True, blank=True, related_name="+", help_text="The kernel it was drawn from."
    )
    cited: "models.ManyToManyField[Evidence, Any]" = models.ManyToManyField(
        "Evidence", blank=True, related_name="citations"
    )
    title = models.CharField(max_length=200)
    when = models.TextField()
    steps = ArrayField(models.TextField())
    pitfalls = ArrayField(models.TextField(), blank=True)
    metric = models.TextField(blank=True)
    prior = models.FloatField()
    applies = models.JSONField(blank=True)
    example = models.TextField(blank=True)
    syntax = models.CharField(max_length=8)
    recipe = models.TextField(blank=True)
    # Both are for searching, and are filled in by the first page that needs them.
    words = SearchVectorField(null=True, blank=True)
    meaning = VectorField(dimensions=MEANING_DIMENSIONS, null=True, blank=True)

    objects = RevisionQuerySet.as_manager()

    class Meta:
        ordering = ["-number"]
        constraints = [models.UniqueConstraint(name="one_wording_per_number", fields=["strategy", "number"])]
        indexes = [HnswIndex(name="revision_meaning", fields=["meaning"], opclasses=["vector_cosine_ops"])]

    def __str__(self) -> str:
        return f"{self.title} r{self.number}"

    def save(self, **options: Any) -> None:
        if not self._state.adding and not set(options.get("update_fields") or ["*"]) <= {"state", "team", "meaning"}:
            raise TypeError("A revision never changes. Use edit() to make a new one.")
        super().save(**options)

    def get_absolute_url(self) -> str:
        return reverse("memory:revision", args=[self.pk])

    @property
    def content(self) -> Content:
        return msgspec.convert({field: getattr(self, field) for field in Content.__struct_fields__}, Content)

    @property
    def is_current(self) -> bool:
        return self.strategy.current_id == self.pk

    @property
    def is_stale(self) -> bool:
        """Whether promoting it would undo a change that was promoted after it was written."""
        return self.is_open and self.strategy.current_id not in (None, self.base_id)

    @property
    def was_released(self) -> bool:
        """Whether a team released it, or the proposal that it is an edit of."""
        return Event.objects.filter(revision__in=self.lineage, action="released").exists()

    def log(self, actor: User | None, action: str, comment: str = "") -> None:
        Event.objects.log(actor, action, comment, revision=self, team=self.team)

    def promote(self, reviewer: User, comment: str = "") -> None:
        with self._deciding(reviewer):
            self._require_second_person(reviewer)
            self._require_no_loss_of_audience()
            if self.is_stale:
                raise Refused("The strategy has changed since this was written. Edit it to bring it up to date.")
            self._require_no_later_retirement()
            self.move(State.PROMOTED, reviewer, "promoted", comment)
            self.strategy.serve(self)

    def restore(self, reviewer: User, comment: str = "") -> None:
        """Roll the strategy back to this revision, which undoes a later promotion, a retirement or a merge."""
        with curating(self):
            self._require(reviewer, Role.REVIEWER)
            if self.state != State.PROMOTED or self.is_current:
                raise Refused("Only a revision that was promoted, and is not in use now, can be restored.")
            self._require_no_loss_of_audience()
            self.log(reviewer, "rolled back to", comment)
            self.strategy.serve(self)

    def release(self, member: User) -> "Revision":
        """Show a team's revision to everyone. One that the team uses already is proposed afresh."""
        with curating(self):
            self._require(member, Role.ENGINEER)
            if not self.team_id or not (self.is_open or self.is_current):
                raise Refused("Only a team's own proposal or strategy can be released.")
            released = self
            if self.is_current:
                if self.replacements.open().exists():
                    raise Refused("This has been released already, and is waiting for review.")
                released = Revision.objects.add(
                    self.strategy, self.content, self.author, self.origin, base=self, replaces=self
                )
            released.team = None
            released.save(update_fields=["team"])
            released.log(member, "released")
            return released

    def edit(self, editor: User, content: Content, *, settled: "Revision | None" = None) -> "Revision":
        """Propose `content` in place of this revision, together with whatever others have changed meanwhile.

        Raises Conflict if they changed the same part. `settled` is a rival that `content` already takes into account.
        """
        with curating(self):
            self._require(editor, Role.ENGINEER)
            content, (rival, ancestor) = content.checked(), self.rival()
            if rival:
                rival._require(editor, Role.ENGINEER)
                start = settled or ancestor
                try:
                    content = combine(start.content if start else None, rival.content, content).checked()
                except Conflict as conflict:
                    conflict.revision = rival.pk
                    raise
            if content == (rival or self).content and (rival or self).state in (State.PROMOTED, *OPEN):
                raise Refused("Nothing has changed.")
            return self.head()._succeed(content, editor, rival or self, self.team)

    def head(self) -> "Revision":
        """The proposal that this one has become through edits."""
        return self.replacements.get().head() if self.state == State.SUPERSEDED else self

    def rival(self) -> tuple["Revision | None", "Revision | None"]:
        """The revision, if any, whose changes an edit of this one must keep, and the wording that both started from."""
        head, current = self.head(), self.strategy.current
        if head != self and head.is_open:
            return head, self
        ancestor = self if head.state == State.PROMOTED else self.base
        return (None if current == ancestor else current), ancestor

    def add_pitfalls(
        self,
        pitfalls: Iterable[str],
        author: User | None,
        origin: Origin,
        *,
        team: Team | None = None,
        evidence: Iterable["Evidence"] = (),
    ) -> "Revision | None":
        new = [pitfall for pitfall in pitfalls if pitfall not in self.pitfalls]
        if not new:
            return None
        content = structs.replace(self.content, pitfalls=[*self.pitfalls, *new]).checked()
        team = team or self.team
        return Revision.objects.add(self.strategy, content, author, origin, team=team, evidence=evidence, base=self)

    def _succeed(self, content: Content, editor: User, newest: "Revision", team: Team | None) -> "Revision":
        base = newest if newest.state == State.PROMOTED else newest.base
        replaces, team = None if self.state == State.PROMOTED else self, team or self.team or newest.team
        if self.is_open:
            self.state = State.SUPERSEDED
            self.save(update_fields=["state"])
        origin = self.origin if replaces and self.origin != Origin.LIBRARY else Origin.PERSON
        return Revision.objects.add(self.strategy, content, editor, origin, team=team, base=base, replaces=replaces)

    def _require_no_later_retirement(self) -> None:
        later = Event.objects.filter(revision__strategy=self.strategy, created_at__gt=self.created_at)
        if self.strategy.retired and later.filter(action__in=["retired", "merged"]).exists():
            raise Refused("The strategy was retired after this was written. To use it again, roll it back first.")

    def _require_no_loss_of_audience(self) -> None:
        current = self.strategy.current
        if self.team_id and current and current.team_id != self.team_id:
            raise Refused("Others use this strategy too, so the team has to release this revision first.")
