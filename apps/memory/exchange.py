"""Memory as a JSON file. It carries words, never numbers learned: those come only from this hub's own judge."""

import json
from collections import defaultdict
from dataclasses import dataclass
from typing import Annotated, Literal

import msgspec
from django.db.models import QuerySet
from msgspec import Meta, Struct

from apps.memory.content import Content, Gain, Prose, Refused, check_text
from apps.memory.models import Annotation, Direction, Origin, Revision, State, Strategy, Transition
from apps.memory.models.review import curating

Slug = Annotated[str, Meta(pattern=r"^[-\w]+\Z", max_length=100)]


class DirectionEntry(Struct):
    slug: Slug
    title: str = ""
    summary: str = ""


class StrategyEntry(Struct):
    slug: Slug
    direction: Slug
    content: Content
    guidance: list[Prose] = []


class TransitionEntry(Struct):
    source: Slug
    target: Slug
    when: Prose
    why: Prose
    risk: Prose
    prior: Gain
    guidance: list[Prose] = []


class Document(Struct):
    directions: list[DirectionEntry]
    strategies: list[StrategyEntry]
    transitions: list[TransitionEntry]
    version: Literal[1] = 1


@dataclass
class Imported:
    proposed: int = 0
    known: int = 0


def export() -> Document:
    """What is promoted for the whole organization. Nothing of a single team's is in it."""
    on_strategy, on_transition = defaultdict(list), defaultdict(list)
    guidance = Annotation.objects.with_heir().filter(state=State.PROMOTED, team=None)
    for strategy, transition, text in guidance.values_list("heir", "transition", "text"):  # type: ignore[misc]
        on_strategy[strategy].append(text)
        on_transition[transition].append(text)
    revisions = Revision.objects.filter(pk__in=Strategy.objects.promoted().values("current"))
    return Document(
        [DirectionEntry(item.slug, item.title, item.summary) for item in Direction.objects.all()],
        [
            StrategyEntry(item.strategy.slug, item.strategy.direction_id, item.content, on_strategy[item.strategy_id])
            for item in revisions.select_related("strategy").defer("meaning").order_by("strategy__slug")
        ],
        [
            TransitionEntry(it.source_id, it.target_id, it.when, it.why, it.risk, it.prior, on_transition[it.pk])
            for it in Transition.objects.all()
        ],
    )


def read(data: bytes) -> Document:
    try:
        return msgspec.convert(json.loads(data), Document)
    except (ValueError, RecursionError) as error:
        raise Refused(f"This is not an export of memory: {error}") from error


def propose(document: Document) -> Imported:
    """Propose all that this hub has not seen yet, or else nothing. No run changes until a reviewer promotes."""
    with curating():
        directions = Direction.objects.in_bulk()
        transitions = {(item.source_id, item.target_id): item for item in Transition.objects.all()}
        named = {entry.slug for entry in document.directions} | {entry.direction for entry in document.strategies}
        unknown = sorted(named - directions.keys())
        unknown += [
            f"{a} → {b}" for it in document.transitions if ((a := it.source), (b := it.target)) not in transitions
        ]
        if unknown:
            raise Refused(f"This hub has no such direction or transition: {', '.join(unknown[:10])}.")
        fresh = []
        for strategy in document.strategies:
            fresh += _propose_strategy(strategy, directions[strategy.direction])
        for entry in document.transitions:
            fresh += _propose_transition(entry, transitions[entry.source, entry.target])
    return Imported(proposed=sum(fresh), known=len(fresh) - sum(fresh))


def _propose_strategy(entry: StrategyEntry, direction: Direction) -> list[bool]:
    content, shared = entry.content.checked(), Revision.objects.filter(team=None)
    known = next((item for item in shared.filter(title=content.title) if item.content == content), None)
    if known:
        revision = known
    elif namesake := shared.filter(strategy__slug=entry.slug).first():
        strategy = namesake.strategy
        revision = Revision.objects.add(strategy, content, None, Origin.IMPORT, base=strategy.current)
    else:
        slug = entry.slug if entry.slug.isascii() and not Strategy.objects.filter(slug=entry.slug).exists() else ""
        revision = Strategy.objects.propose(direction, content, author=None, origin=Origin.IMPORT, slug=slug)
    said = Annotation.objects.with_heir().filter(heir=revision.strategy.heir.pk)  # type: ignore[misc]
    return [not known, *(_propose_guidance(revision, said, text) for text in entry.guidance)]


def _propose_transition(entry: TransitionEntry, transition: Transition) -> list[bool]:
    """A transition's own words belong to the library, so different ones arrive as guidance."""
    words = [
        getattr(entry, part) for part in ("when", "why", "risk") if getattr(entry, part) != getattr(transition, part)
    ]
    return [_propose_guidance(transition, transition.annotations.all(), text) for text in words + entry.guidance]


def _propose_guidance(subject: Revision | Transition, said: QuerySet[Annotation], text: str) -> bool:
    check_text(text)
    if said.filter(team=None, text=text).exclude(state=State.NOTE).exists():
        return False
    Annotation.objects.write(subject, None, text, guidance=True)
    return True
