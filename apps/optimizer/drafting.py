"""A task from a description. Only a person can tell whether a draft means what they meant, so it starts no run."""

import re
from collections.abc import Callable
from functools import partial

from django.template.loader import render_to_string

from apps.benchmarks.judge.client import Judge
from apps.benchmarks.judge.source import SourceError
from apps.benchmarks.judge.verdict import Job, Outcome
from apps.memory.content import storable
from apps.optimizer import calls, llm, replies
from apps.optimizer.models import Draft, DraftStatus
from apps.optimizer.models.charges import payer

TRIES = 3

Save = Callable[[Draft], None]


def draft(description: str, provider: llm.Provider, judge: Judge, device: str) -> str:
    """A reference that the judge accepts. Raises ProviderError, or SourceError with the fault of the last try."""
    draft = Draft(description=description)
    while draft.is_active:
        prompt = _prompt(draft)
        _store_reply(draft, calls.Call(prompt, llm.complete(provider, prompt)))
        if draft.is_active:
            perform(draft, judge, device)(draft)
    if draft.status == DraftStatus.FAILED:
        raise SourceError(draft.error)
    return draft.source


def perform(draft: Draft, judge: Judge, device: str) -> Save:
    """A draft's next slow piece. It changes nothing, and returns a function that stores what it found."""
    if draft.status == DraftStatus.CHECKING:
        verdict = judge.evaluate(Job(draft.source, device=device))
        return partial(_store_verdict, fault=None if verdict.verdict == Outcome.CORRECT else verdict.reason)
    call = calls.make(draft.model, _prompt(draft), payer=payer(draft.author), holder=draft)
    return partial(_store_reply, call=call) if call else lambda draft: None


def fail(draft: Draft, error: str) -> None:
    draft.status, draft.error = DraftStatus.FAILED, storable(error)


def _prompt(draft: Draft) -> str:
    last = {"last": replies.fenced(draft.source), "fault": replies.fenced(draft.error, "")} if draft.tries else {}
    return render_to_string("prompts/draft.md", {"description": draft.description, **last})


def _store_reply(draft: Draft, call: calls.Call) -> None:
    call.settle()
    draft.tries += 1
    draft.tokens += call.completion.prompt_tokens + call.completion.completion_tokens
    draft.cost += call.completion.cost
    try:
        blocks = replies.blocks(call.completion.text)
    except SourceError as error:
        return fail(draft, str(error))
    if call.error:
        return fail(draft, str(call.error))
    draft.source = next((block for block in blocks if re.search(r"class Model\b", block)), blocks[0])
    draft.status = DraftStatus.CHECKING


def _store_verdict(draft: Draft, fault: str | None) -> None:
    if fault is None:
        draft.status, draft.error = DraftStatus.READY, ""
    elif draft.tries < TRIES:
        draft.status, draft.error = DraftStatus.WRITING, storable(fault)
    else:
        fail(draft, f"None of {TRIES} drafts passed. The last: {fault}")
