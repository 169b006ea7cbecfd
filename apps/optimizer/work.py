"""The slow pieces of a run. Each changes nothing, and returns a function that stores what it found."""

import logging
from collections.abc import Callable
from functools import partial

from msgspec.structs import replace

from apps.benchmarks.judge.client import Judge
from apps.benchmarks.judge.source import SourceError
from apps.benchmarks.judge.verdict import Job, Outcome, Verdict
from apps.memory.content import Refused
from apps.optimizer import (
    advising,
    applying,
    calls,
    distilling,
    exporting,
    planning,
    prompts,
    regions,
    results,
)
from apps.optimizer.models import Kind, Phase, Run, Status, Step, StepStatus, Writer

log = logging.getLogger(__name__)

# Called with the run locked, and again if its transaction is lost.
Save = Callable[[Run], None]


def perform(run: Run, judge: Judge, device: str) -> Save:
    step = run.open_step
    log.info("%s: %s", run, f"{step.status} {step}" if step else run.get_phase_display().lower())
    if run.kind == Kind.EXPORT:
        return exporting.perform(run, judge, device)
    if step:
        if step.status == StepStatus.JUDGING:
            return _judge_step(run, step, judge, device)
        return applying.write(run, step, judge, device) if step.writer != Writer.LLM else _ask_llm(run, step)
    if run.phase == Phase.DISTIL:
        return _distil(run)
    pieces = {
        Phase.PROFILE: _profile,
        Phase.REGIONS: regions.perform,
        Phase.RECIPES: applying.match,
        Phase.CONFIRM: _confirm,
    }
    return pieces[Phase(run.phase)](run, judge, device)


def nothing(run: Run) -> None:
    pass


def _profile(run: Run, judge: Judge, device: str) -> Save:
    return partial(results.store_baseline, verdict=judge.evaluate(run.revision.job(None, device)))


def _ask_llm(run: Run, step: Step) -> Save:
    call = _call(run, step.prompt, lambda: prompts.for_step(step, advising.again(step), brief=True))
    return partial(results.store_call, step=step, call=call) if call else nothing


def _call(run: Run, prompt: str, shorter: Callable[[], str] | None = None) -> calls.Call | None:
    budgeted = run.max_cost is not None
    return calls.make(run.model, prompt, payer=run.payer, holder=run, budgeted=budgeted, shorter=shorter)


def _judge_step(run: Run, step: Step, judge: Judge, device: str) -> Save:
    job = replace(run.revision.job(step.kernel, device), counters=run.has_writer)
    verdict = _evaluate(judge, job) if step.kernel and not step.twin else None
    return partial(results.store_verdict, step=step, verdict=verdict)


def _confirm(run: Run, judge: Judge, device: str) -> Save:
    """The best of many noisy timings is biased, so a winner has to win again, as the build that is shipped."""
    step = planning.next_to_confirm(run)
    if step is None and run.kind == Kind.SUBMISSION:
        submitted = run.steps.get()
        reason = submitted.confirmation.reason if submitted.confirmation else submitted.reason
        return partial(Run.end, status=Status.FAILED, error=reason or "This kernel has been disqualified.")
    job = run.revision.job(step.kernel if step else None, device, confirm=True)
    verdict = _evaluate(judge, replace(job, counters=run.has_writer or not run.is_benched))
    return partial(results.store_confirmation, step=step, verdict=verdict)


def _evaluate(judge: Judge, job: Job) -> Verdict:
    """The task has passed before, so a fault in it now is likely the host's, such as a shortage of memory."""
    verdict = judge.evaluate(job)
    return judge.evaluate(job) if verdict.verdict == Outcome.TASK_ERROR else verdict


def _distil(run: Run) -> Save:
    evidence = distilling.candidate(run)
    if not (evidence and (call := _call(run, prompts.for_distilling(run, evidence)))):
        return nothing
    try:
        outcome = call.error or distilling.read(call.completion.text, evidence)
    except (Refused, SourceError) as error:
        return partial(results.store_proposal, evidence=evidence, call=call, outcome=error)
    return partial(results.store_proposal, evidence=evidence, call=call, outcome=outcome)
