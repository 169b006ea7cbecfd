import secrets
from collections.abc import Iterable
from typing import TYPE_CHECKING, Self

import msgspec
from django.db import models
from django.db.models import Q
from django.db.models.expressions import RawSQL
from django.urls import reverse
from django.utils.text import slugify
from pgvector.django import HnswIndex, VectorField
from psycopg.types.json import Jsonb

from apps.accounts.models import Role, Team, User
from apps.benchmarks.judge.verdict import Language
from apps.benchmarks.models import Kernel
from apps.memory import scoring, winners
from apps.memory.content import Applies, Content, Refused
from apps.memory.models.graph import Direction
from apps.memory.models.review import OPEN, State, curating, require
from apps.memory.models.revisions import Origin, Revision, drawn_for
from apps.memory.situation import DIMENSIONS, Situation, expected

if TYPE_CHECKING:
    from apps.memory.models.evidence import Evidence

WINNERS = "fusion"  # The direction that a winning kernel is filed under, unless its proposer says otherwise.


class StrategyQuerySet(models.QuerySet["Strategy"]):
    def promoted(self, team: Team | None = None) -> Self:
        """Those that reach runs on tasks with this audience."""
        return self.filter(Q(team=None) | Q(team=team), current__isnull=False)

    def promoted_for(self, user: User) -> Self:
        return self.filter(Q(team=None) | Q(team__in=user.teams.all()), current__isnull=False)

    def visible_to(self, user: User) -> Self:
        return self.filter(models.Exists(Revision.objects.visible_to(user).filter(strategy=models.OuterRef("pk"))))

    def applicable(self, situation: Situation) -> Self:
        languages = [situation.language]
        if situation.language == Language.EXTENSION:
            languages.append(Language.CUDA if situation.kind == "cuda" else Language.CPP)
        predicates = [
            ("languages", "?|", languages),
            ("devices", "?|", [situation.kind]),
            ("operators", "?|", sorted(situation.operators)),
            ("alongside", "?|", sorted(situation.operators)),
            ("bottlenecks", "?|", [situation.bottleneck]),
            ("dtypes", "?|", [situation.dtype]),
            ("min_architecture", "<=", situation.architecture),
            ("min_launches", "<=", situation.launches),
            ("min_registers", "<=", situation.registers),
            ("max_bandwidth_share", ">=", situation.bandwidth_share),
            ("max_compute_share", ">=", situation.compute_share),
            ("spills", "=", situation.spills),
            ("gradients", "=", situation.gradients),
        ]
        # One that is absent holds. As lookups, these took the ORM longer to build than the database to run.
        column = "memory_strategy.applies"
        tests = [f"(NOT {column} ? '{key}' OR {column} -> '{key}' {operator} %s)" for key, operator, _ in predicates]
        values = [list(map(str, value)) if isinstance(value, list) else Jsonb(value) for *_, value in predicates]
        return self.filter(RawSQL(" AND ".join(tests), values, models.BooleanField()))

    def propose(
        self,
        direction: Direction,
        content: Content,
        *,
        author: User | None,
        origin: Origin = Origin.PERSON,
        team: Team | None = None,
        evidence: Iterable["Evidence"] = (),
        kernel: Kernel | None = None,
        slug: str = "",
    ) -> Revision:
        """A new strategy, waiting for review. A kernel or evidence of a team-only task keeps it within that team."""
        content, evidence = content.checked(), list(evidence)
        kernel = kernel or next((row.child.kernel for row in evidence), None)
        with curating():
            # A slug is shown with every later revision, so it must not quote a title that only a team may see.
            words = "strategy" if drawn_for(team, evidence, kernel) else slugify(content.title)[:60].replace("-", "_")
            slug = slug or f"{words}_{secrets.token_hex(4)}".lstrip("_")
            strategy = self.create(slug=slug, direction=direction, vector=expected(content.applies))
            revision = Revision.objects.add(
                strategy, content, author, origin, team=team, evidence=evidence, kernel=kernel
            )
            revision.cited.filter(strategy=None).update(strategy=strategy, revision=revision)
        return revision

    def propose_winner(
        self, kernel: Kernel, author: User, *, title: str = "", direction: Direction | None = None
    ) -> Revision:
        """A recipe that calls the kernel wherever its task's graph is found, waiting for review."""
        require(author, Role.ENGINEER)
        content, direction = winners.content_of(kernel, title), direction or Direction.objects.get(slug=WINNERS)
        with curating():
            earlier = Revision.objects.visible_to(author).filter(kernel=kernel, origin=Origin.WINNER)
            if earlier.filter(Q(state__in=OPEN) | Q(state=State.PROMOTED, strategy__retired=False)).exists():
                raise Refused("This kernel has been proposed as a recipe already.")
            return self.propose(direction, content, author=author, origin=Origin.WINNER, kernel=kernel)


class Strategy(models.Model):
    """A technique's identity, evidence and place. What it says is in its revisions."""

    slug = models.SlugField(max_length=100, unique=True)
    direction = models.ForeignKey(Direction, models.PROTECT, related_name="strategies")
    current = models.OneToOneField(
        Revision, models.PROTECT, null=True, blank=True, related_name="+", help_text="The revision that runs get."
    )
    retired = models.BooleanField(default=False)
    merged_into = models.ForeignKey("self", models.PROTECT, null=True, blank=True, related_name="absorbed")
    vector = VectorField(dimensions=DIMENSIONS)
    shipped = models.CharField(max_length=64, blank=True, help_text="The digest of its folder in the library.")
    # Copies from the current revision, so that retrieval reads one narrow table.
    team = models.ForeignKey(Team, models.PROTECT, null=True, blank=True, related_name="+")
    applies = models.JSONField(default=dict, blank=True)
    prior = models.FloatField(default=0)
    has_recipe = models.BooleanField(default=False)

    objects = StrategyQuerySet.as_manager()

    class Meta:
        verbose_name_plural = "strategies"
        indexes = [HnswIndex(name="strategy_vector", fields=["vector"], opclasses=["vector_l2_ops"])]

    def __str__(self) -> str:
        return self.slug

    def get_absolute_url(self) -> str:
        return reverse("memory:strategy", args=[self.slug])

    @property
    def heir(self) -> "Strategy":
        """The strategy that holds its evidence and guidance. A merge hands on earlier ones, so there is no chain."""
        return self.merged_into or self

    def point_at(self, revision: Revision) -> None:
        self.current, self.retired, self.team_id = revision, False, revision.team_id
        self.applies, self.prior, self.has_recipe = revision.applies, revision.prior, bool(revision.recipe)

    def serve(self, revision: Revision) -> None:
        if self.merged_into_id:
            self._take_back_evidence()
        self.point_at(revision)
        self.save()
        self.relocate()

    def relocate(self) -> None:
        origin = expected(msgspec.convert(self.applies, Applies))
        self.vector = scoring.drift(origin, self.evidence.winning_vectors())
        self.save(update_fields=["vector"])

    def retire(self, reviewer: User, comment: str = "") -> None:
        with curating(self):
            require(reviewer, Role.REVIEWER)
            if not Strategy.objects.promoted_for(reviewer).contains(self):
                raise Refused("This strategy is not in use.")
            self.withdraw(reviewer, "retired", comment)

    def refile(self, direction: Direction, reviewer: User) -> None:
        """A proposal lands under the direction that its step took, which its writer need not have followed."""
        with curating(self):
            require(reviewer, Role.REVIEWER)
            face = self.face(reviewer)
            if self.shipped or not face or self.current not in (None, face):
                raise Refused("Only a strategy of your own organization, and one that you can see, can be moved.")
            self.direction = direction
            self.save()
            face.log(reviewer, "moved", f"To {direction}.")

    def withdraw(self, actor: User | None, action: str, comment: str = "") -> None:
        if self.current:
            self.current.log(actor, action, comment)
        self.current, self.retired = None, True
        self.save()

    def merge_into(self, target: "Strategy", reviewer: User) -> Revision | None:
        """Hand this one's evidence to `target` and retire it. Returns a proposal of any pitfalls left over."""
        with curating(self, target):
            require(reviewer, Role.REVIEWER)
            source, kept = self.face(reviewer), target.current
            if target == self or not kept or not Strategy.objects.promoted_for(reviewer).contains(target):
                raise Refused("A strategy can be merged only into another one that is in use.")
            if not source or self.merged_into_id or (self.current and self.current != source):
                raise Refused("This strategy cannot be merged: it is merged already, or another team uses it.")
            proposals = list(self.revisions.visible_to(reviewer).open())
            if any(kept.team_id not in (None, item.team_id) for item in [source, *proposals]):
                raise Refused("That strategy is for one team only, so others would lose this one.")
            note = f"Into “{kept.title}”."
            for proposal in proposals:
                proposal.move(State.MERGED, reviewer, "merged", note)
            if not self.current and not source.is_open:
                source.log(reviewer, "merged", note)
            self.merged_into = target
            self.withdraw(reviewer, "merged", note)
            self.absorbed.update(merged_into=target)
            self.evidence.update(strategy=target)
            target.relocate()
            return kept.add_pitfalls(source.pitfalls, source.author, Origin.MERGE, team=source.team)

    def face(self, user: User) -> Revision | None:
        """The revision that stands for this strategy in this person's eyes."""
        visible = self.revisions.visible_to(user)
        return visible.filter(pk=self.current_id or 0).first() or visible.first()

    def _take_back_evidence(self) -> None:
        own = self.evidence.model.objects.filter(revision__strategy=self)
        holders = list(Strategy.objects.filter(pk__in=own.values("strategy")).exclude(pk=self.pk))
        own.update(strategy=self)
        self.merged_into = None
        for holder in holders:
            holder.relocate()
