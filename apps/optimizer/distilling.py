"""After a real win that no strategy explains, the LLM words a strategy. It reaches no run until it is promoted."""

import json
from collections.abc import Callable

import msgspec

from apps.benchmarks.judge.source import SourceError
from apps.memory import content, scoring
from apps.memory.models import Evidence, Origin, Strategy
from apps.memory.situation import Situation, predicates
from apps.optimizer import llm, prompts, replies
from apps.optimizer.models import Phase, Run

# A model supplies words alone: never a recipe, which is code that other people's runs would execute.
WORDED = ("title", "when", "steps", "pitfalls", "metric", "example", "syntax")


def candidate(run: Run) -> Evidence | None:
    if not run.model or run.is_out_of_tokens:
        return None
    wins = Evidence.objects.counted().filter(child__steps__run=run, revision=None, gain__gte=scoring.REAL_WIN)
    return wins.order_by("-gain", "id").first()


def distil(run: Run) -> Callable[[Run], None]:
    evidence, tokens, proposal, problem = candidate(run), 0, None, ""
    if evidence:
        try:
            completion = llm.complete(run.model, prompts.for_distilling(run, evidence))
            tokens = completion.prompt_tokens + completion.completion_tokens
            proposal = _read(completion.text, evidence)
        except (llm.ProviderError, content.Refused, SourceError) as error:
            problem = f"No strategy could be drawn from this run's win. {error}"

    def save(run: Run) -> None:
        run.tokens, run.phase = run.tokens + tokens, Phase.DONE
        run.note(problem)
        if evidence and proposal:
            source = {"author": run.author, "origin": Origin.RUN, "evidence": [evidence]}
            run.proposal = Strategy.objects.propose(evidence.direction, proposal, **source)  # type: ignore[arg-type]
            run.note(f"Proposed for review: {proposal.title}")

    return save


def _read(reply: str, evidence: Evidence) -> content.Content:
    for block in replies.blocks(reply):
        try:
            data = json.loads(block, strict=False)
        except (ValueError, RecursionError):
            continue
        if isinstance(data, dict):
            applies = msgspec.to_builtins(predicates(Situation.of(evidence.parent.report)))
            return content.parse({key: data[key] for key in WORDED if key in data} | {"applies": applies})
    raise content.Refused("The reply holds no JSON object.")
