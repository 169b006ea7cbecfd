"""One step's question to memory: which direction next, and which of its strategies?"""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
from django.db.models import Case, Q, QuerySet, When

from apps.accounts.models import Team
from apps.benchmarks.models import Task
from apps.memory import retrieval, scoring
from apps.memory.models import Annotation, Direction, Revision, State, Strategy, Transition
from apps.memory.retrieval import Candidate, Experience
from apps.memory.situation import Situation
from apps.memory.terms import DirectionTerms, Memory, MoveTerms, StrategyTerms, Terms

STRATEGIES = 3
GUIDANCE = 12
UNREAD = ("meaning", "recipe", "applies", "strategy__vector", "strategy__applies")


@dataclass(frozen=True)
class Advice:
    direction: Direction
    transition: Transition | None  # From the last direction taken.
    strategies: list[Revision]  # Best first.
    guidance: list[str]
    terms: dict[str, Any]  # Terms, as JSON.
    others: list[Revision]  # The next best, of any direction.


def advise(
    situation: Situation,
    history: Sequence[tuple[str, float]] = (),
    *,
    team: Team | None = None,
    mode: Memory | str = Memory.HTAM,
    tried: Collection[int] = (),
    among: Collection[int] | None = None,
    task: Task | None = None,
    others: int = 0,
) -> Advice | None:
    """What to try next, or None if memory has nothing to offer.

    `history` holds the directions that led here with their gains, oldest first. `team` is the task's `audience`.
    `among` limits the choice, as to strategies whose recipes match. A mask then only puts a direction last.
    """
    mode = Memory(mode)
    if mode == Memory.NONE:
        return None
    usable = Strategy.objects.promoted(team).applicable(situation).exclude(pk__in=tried)
    if among is not None:
        usable = usable.filter(pk__in=among)
    directions = {direction.slug: direction for direction in Direction.objects.all()}
    moves = _moves(history if mode in (Memory.HTAM, Memory.FROZEN) else [], directions)
    onward = Transition.objects.filter(source__in=[move.direction for move in moves])
    transitions = {(item.source_id, item.target_id): item for item in onward}
    with retrieval.searching():
        experience = Experience(retrieval.nearest_outcomes(situation, team))
        if mode == Memory.FLAT:
            scores, candidates = [], retrieval.nearest_strategies(situation, usable)
        else:
            scores = [_score(item, situation, moves, transitions, experience) for item in directions.values()]
            scores.sort(key=lambda terms: -terms.score)
            candidates = _descend(scores, situation, usable, past_masks=among is not None)
        if not (best := _rank(candidates, experience)[:STRATEGIES]):
            return None
        remaining = usable.exclude(current__in=[item.revision for item in best])
        rest = _rank(retrieval.nearest_strategies(situation, remaining), experience)[:others] if others else []
    offered = [item.revision for item in (*best, *rest)]
    found = Revision.objects.select_related("strategy").defer(*UNREAD).in_bulk(offered)
    revisions = [found[pk] for pk in offered]
    direction = directions[revisions[0].strategy.direction_id]
    transition = transitions.get((moves[-1].direction, direction.slug)) if moves else None
    if transition:
        transition.source = directions[transition.source_id]
    reasons = [msgspec.structs.replace(item, title=found[item.revision].title) for item in best]
    terms = Terms(mode, direction.slug, situation.bottleneck, len(experience.outcomes), moves, scores, reasons)
    guidance = _guidance(revisions, len(best), transition, task, team)
    first, further = revisions[: len(best)], revisions[len(best) :]
    return Advice(direction, transition, first, guidance, msgspec.to_builtins(terms), further)


def _moves(history: Sequence[tuple[str, float]], directions: dict[str, Direction]) -> list[MoveTerms]:
    recent = [move for move in history if move[0] in directions][-scoring.RECALLED_MOVES :]
    weights = scoring.attention([gain for _, gain in recent])
    return [
        MoveTerms(slug, directions[slug].title, gain, weight)
        for (slug, gain), weight in zip(recent, weights, strict=True)
    ]


def _score(
    direction: Direction,
    situation: Situation,
    moves: list[MoveTerms],
    transitions: dict[tuple[str, str], Transition],
    experience: Experience,
) -> DirectionTerms:
    def onward(move: MoveTerms) -> float:
        pair = (move.direction, direction.slug)
        return scoring.value(transitions[pair].prior if pair in transitions else 0, experience.transitions[pair])

    tally = experience.directions[direction.slug]
    saturated = situation.saturates(direction.resource, scoring.SATURATED)
    return DirectionTerms(
        slug=direction.slug,
        title=direction.title,
        fit=scoring.FIT * direction.fit[situation.bottleneck],
        nearness=scoring.NEARNESS * scoring.similarity(math.dist(direction.vector, situation.vector)),
        value=scoring.value(direction.prior, tally),
        history=sum(move.attention * onward(move) for move in moves),
        exploration=scoring.exploration(experience.total.weight, tally.weight),
        evidence=tally.weight,
        masked=f"{direction.resource} is saturated" if saturated else "",
    )


def _descend(
    scores: list[DirectionTerms], situation: Situation, usable: QuerySet[Strategy], *, past_masks: bool
) -> list[Candidate]:
    """The strategies of the best direction that has any. Those passed over on the way are marked."""
    order = [terms for terms in sorted(scores, key=lambda terms: bool(terms.masked)) if past_masks or not terms.masked]
    chosen, candidates = retrieval.first_direction(situation, usable, [terms.slug for terms in order])
    for terms in order:
        if terms.slug == chosen:
            terms.masked = ""
            break
        terms.masked = "no untried strategy applies" + " to this step" * past_masks
    return candidates


def _rank(candidates: list[Candidate], experience: Experience) -> list[StrategyTerms]:
    def terms(candidate: Candidate) -> StrategyTerms:
        tally = experience.strategies[candidate.id]
        return StrategyTerms(
            slug=candidate.slug,
            title="",
            revision=candidate.revision,
            predicates=scoring.PREDICATE * candidate.predicates,
            nearness=scoring.NEARNESS * scoring.similarity(candidate.distance),
            value=scoring.value(candidate.prior, tally),
            exploration=scoring.exploration(total, tally.weight),
            evidence=tally.weight,
        )

    total = sum(experience.strategies[candidate.id].weight for candidate in candidates)
    return sorted(map(terms, candidates), key=lambda item: (-item.score, item.slug))


def _guidance(
    revisions: list[Revision], leading: int, transition: Transition | None, task: Task | None, team: Team | None
) -> list[str]:
    """The newest. What concerns the strategies after the `leading` ones gets only the room that is left."""
    strategies = [revision.strategy_id for revision in revisions]
    about = Q(heir__in=strategies)
    if transition:
        about |= Q(transition=transition)
    if task:
        about |= Q(kernel__revision__task=task)
    promoted = Annotation.objects.visible_to_team(team).with_heir().filter(about, state=State.PROMOTED)
    order = [Case(When(heir__in=minor, then=1), default=0), "-id"] if (minor := strategies[leading:]) else ["-id"]
    return [annotation.for_prompt for annotation in promoted.order_by(*order)[:GUIDANCE]]
