"""After a real win that no strategy explains, the LLM words a strategy. It reaches no run until it is promoted."""

import json

import msgspec

from apps.memory import content, scoring
from apps.memory.models import Evidence
from apps.memory.situation import Situation, predicates
from apps.optimizer import replies
from apps.optimizer.models import Run

# A model supplies words alone: never a recipe, which is code that other people's runs would execute.
WORDED = ("title", "when", "steps", "pitfalls", "metric", "example", "syntax")


def candidate(run: Run) -> Evidence | None:
    if not run.model or run.spent_budget:
        return None
    wins = Evidence.objects.counted().filter(child__steps__run=run, revision=None, gain__gte=scoring.REAL_WIN)
    return wins.order_by("-gain", "id").first()


def read(reply: str, evidence: Evidence) -> content.Content:
    """Raises Refused or SourceError for a reply that holds no strategy."""
    for block in replies.blocks(reply):
        try:
            data = json.loads(block, strict=False)
        except (ValueError, RecursionError):
            continue
        if isinstance(data, dict):
            applies = msgspec.to_builtins(predicates(Situation.at(evidence.parent)))
            return content.parse({key: data[key] for key in WORDED if key in data} | {"applies": applies})
    raise content.Refused("The reply holds no JSON object.")
