"""Stores what a piece of work found, in the run and in memory. The caller has the run locked, and saves it."""

import logging

from django.db.models import Q

from apps.benchmarks.judge.verdict import Outcome, Verdict
from apps.benchmarks.models import Evaluation, Kernel
from apps.memory import scoring
from apps.memory.content import Content
from apps.memory.models import Evidence, Origin, Strategy
from apps.memory.terms import Memory
from apps.optimizer import llm
from apps.optimizer.calls import Call
from apps.optimizer.models import Kind, Phase, Run, Status, Step, StepStatus, Writer

log = logging.getLogger(__name__)


def store_baseline(run: Run, verdict: Verdict) -> None:
    run.baseline = _record(run, None, verdict)
    if verdict.verdict != Outcome.CORRECT:
        run.end(Status.FAILED, verdict.reason)


def store_matches(run: Run, matches: list[int], note: str = "") -> None:
    run.matches = matches
    run.note(note)


def store_call(run: Run, step: Step, call: Call) -> None:
    step.refresh_from_db()  # A transaction that was lost may have left its sums here.
    step.run, step.prompt = run, call.prompt
    call.settle()
    if call.error:
        step.cost += call.completion.cost
        _charge(run, call.completion)
        store_silence(run, step, call.error)
    else:
        store_reply(run, step, call.completion)


def store_reply(run: Run, step: Step, completion: llm.Completion) -> None:
    step.prompt_tokens += completion.prompt_tokens
    step.completion_tokens += completion.completion_tokens
    step.cost += completion.cost
    step.reasoning = f"{step.reasoning}\n\n{completion.reasoning}".strip()
    step.receive(completion.text, truncated=completion.truncated)
    _charge(run, completion)
    if step.status == StepStatus.WRITING and run.spent_budget:
        step.error = f"The budget of {run.spent_budget} was spent on the plan."
        step.finish(StepStatus.FAILED)


def store_silence(run: Run, step: Step, error: llm.ProviderError) -> None:
    log.warning("%s: the LLM gave no reply to step %s: %r", run, step.number, str(error))
    step.error = str(error)
    step.save()
    step.finish(StepStatus.UNANSWERED)
    if isinstance(error, llm.Refused):
        run.note(f"The LLM could not be used. {error}")
        run.phase = Phase.SWEEP


def store_verdict(run: Run, step: Step, verdict: Verdict | None) -> None:
    """There is no verdict on a step without a kernel, or with one that the run has judged before."""
    step.run = run
    if verdict:
        step.evaluation = _record(run, step.kernel, verdict)
        step.gain = scoring.gain(run.evaluation_of(step.parent).report, verdict)
        step.finish(StepStatus.JUDGED)
        if _spans_stacks(run, step):
            run.note("The device's software changed during this run, so the speedups of its steps may not compare.")
    elif twin := step.twin:
        step.evaluation = twin.evaluation
        step.finish(StepStatus.DUPLICATE)
    else:
        step.finish(StepStatus.FAILED)
    if step.writer == Writer.RECIPE and (step.gain or 0) > 0:
        run.matches = None
    if Memory(run.memory_mode).learns:
        remember(run, step)


def store_confirmation(run: Run, step: Step | None, verdict: Verdict) -> None:
    evaluation = _record(run, step.kernel if step else None, verdict, confirmed=True)
    if verdict.timing and verdict.timing.compile_error:
        run.note(f"There is no figure for torch.compile: {verdict.timing.compile_error}")
    if verdict.timing and verdict.timing.incumbent_error:
        run.note(f"There is no figure for the incumbent: {verdict.timing.incumbent_error}")
    if verdict.timing and verdict.timing.disturbed:
        run.note(f"{f'Step {step.number}' if step else 'The reference'} was measured again. {verdict.timing.caution}")
    if step is None:
        run.result = evaluation if evaluation.confirmed else run.baseline
        run.note("No kernel was confirmed faster than the reference. Keep the reference.")
        return
    step.confirmation = evaluation
    step.save()
    if run.accepts(evaluation):
        run.result = evaluation
        is_no_better = evaluation.kernel == evaluation.incumbent or (evaluation.speedup_vs_incumbent or 2) <= 1
        if run.kind == Kind.SEARCH and is_no_better:
            run.note("No kernel was confirmed faster than the incumbent. Keep the incumbent.")
        return
    if verdict.verdict != Outcome.TASK_ERROR and not evaluation.disqualified_at:
        # A win that did not hold is evidence of nothing, and no more is a time that was compared with it.
        Evidence.objects.filter(Q(child=step.evaluation, gain__gt=0) | Q(parent=step.evaluation, failure="")).forget()
    if verdict.verdict == Outcome.CORRECT:
        run.note(f"Step {step.number} was no faster than the reference when it was measured again.")
    else:
        run.note(f"Step {step.number} failed when it was measured again: {verdict.reason}")


def store_proposal(run: Run, evidence: Evidence, call: Call, outcome: Content | Exception) -> None:
    call.settle()
    _charge(run, call.completion)
    run.phase = Phase.DONE
    if isinstance(outcome, Exception):
        run.note(f"No strategy could be drawn from this run's win. {outcome}")
        return
    propose = Strategy.objects.propose
    run.proposal = propose(evidence.direction, outcome, author=run.author, origin=Origin.RUN, evidence=[evidence])
    run.note(f"Proposed for review: {outcome.title}")


def _charge(run: Run, completion: llm.Completion) -> None:
    run.tokens += completion.prompt_tokens + completion.completion_tokens
    run.cost += completion.cost
    if completion.dropped:
        run.note(f"The model's server refused these options, so they were left out: {', '.join(completion.dropped)}.")


def _record(run: Run, kernel: Kernel | None, verdict: Verdict, *, confirmed: bool = False) -> Evaluation:
    return Evaluation.objects.record(run.revision, kernel, run.device, verdict, confirmed=confirmed)


def _spans_stacks(run: Run, step: Step) -> bool:
    """The reference is at 1 on any stack, so only a gain over another step is in doubt."""
    if not (step.parent and step.evaluation and step.speedup):
        return False
    return run.evaluation_of(step.parent).stack != step.evaluation.stack


def remember(run: Run, step: Step) -> None:
    """A writer's idea is blamed for a rejection only once its repair has failed too."""
    outcome = step if step.status == StepStatus.JUDGED else step.repairs
    if not (outcome and outcome.evaluation and step.direction):
        return
    if step.along or step.dropped or _spans_stacks(run, step):  # The gain belongs to no one strategy.
        return
    blameless = step.writer != Writer.RECIPE and not step.repairs
    if outcome.verdict == Outcome.CORRECT or (outcome.verdict == Outcome.REJECTED and not blameless):
        Evidence.objects.record(
            parent=run.evaluation_of(step.parent),
            child=outcome.evaluation,
            direction=step.direction,
            revision=step.strategy,
            previous=step.parent.direction_id if step.parent else None,
        )
