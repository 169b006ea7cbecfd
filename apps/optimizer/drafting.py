"""A task from a description. Only a person can tell whether a draft means what they meant, so it starts no run."""

from django.conf import settings
from django.template.loader import render_to_string

from apps.benchmarks.judge.client import Judge
from apps.benchmarks.judge.source import SourceError
from apps.benchmarks.judge.verdict import Job, Outcome
from apps.optimizer import llm, replies
from apps.optimizer.prompts import fenced

TRIES = 3


def draft(description: str, judge: Judge, device: str) -> str:
    """A reference that the judge accepts. Raises ProviderError, or SourceError with the fault of the last try."""
    context = {"description": description, "last": "", "fault": ""}
    for _ in range(TRIES):
        reply = llm.complete(settings.LLM_MODEL, render_to_string("prompts/draft.md", context)).text
        blocks = replies.blocks(reply)
        source = next((block for block in blocks if "class Model" in block), blocks[0])
        verdict = judge.evaluate(Job(source, device=device))
        if verdict.verdict == Outcome.CORRECT:
            return source
        context |= {"last": fenced(source), "fault": fenced(verdict.reason, "")}
    raise SourceError(f"none of {TRIES} drafts passed. The last: {verdict.reason}")
