"""The slow pieces of a run. Each changes nothing, and returns a function that stores what it found."""

from collections.abc import Callable

from apps.benchmarks.judge.client import Judge, ScriptError
from apps.benchmarks.judge.verdict import Outcome, Verdict
from apps.benchmarks.models import Evaluation, Kernel
from apps.memory import scoring
from apps.memory.content import storable
from apps.memory.models import Evidence
from apps.memory.models.review import curating
from apps.memory.recipes import client as recipes
from apps.memory.terms import Memory
from apps.optimizer import distilling, llm, planning, prompts
from apps.optimizer.models import Kind, Phase, Run, Status, Step, StepStatus, Writer

# Called with the run locked, and again if its transaction is lost.
Save = Callable[[Run], None]

MAX_CONFIRMATIONS = 4


def perform(run: Run, judge: Judge, device: str) -> Save:
    if step := run.open_step:
        if step.status == StepStatus.JUDGING:
            return _judge_step(run, step, judge, device)
        return _apply_recipe(run, step, judge, device) if step.writer == Writer.RECIPE else _ask_llm(run, step)
    if run.phase == Phase.DISTIL:
        return distilling.distil(run)
    pieces = {Phase.PROFILE: _profile, Phase.RECIPES: _match_recipes, Phase.CONFIRM: _confirm}
    return pieces[Phase(run.phase)](run, judge, device)


def nothing(run: Run) -> None:
    pass


def _profile(run: Run, judge: Judge, device: str) -> Save:
    verdict = judge.evaluate(run.revision.job(None, device))

    def save(run: Run) -> None:
        run.baseline = _record(run, None, verdict)
        if verdict.verdict != Outcome.CORRECT:
            run.end(Status.FAILED, verdict.reason)

    return save


def _match_recipes(run: Run, judge: Judge, device: str) -> Save:
    parent = planning.recipe_parent(run)
    strategies = list(planning.open_recipes(run, parent))
    candidates = [recipes.Recipe(item.slug, item.current.recipe) for item in strategies if item.current]
    slugs, note = [], ""
    try:
        if candidates:
            slugs = recipes.matching(judge, run.revision.job(None, device), _applied(parent), candidates)
    except ScriptError as error:
        note = storable(f"Recipes could not be matched: {error}")

    def save(run: Run) -> None:
        run.matches = [strategy.pk for strategy in strategies if strategy.slug in slugs]
        run.note(note)

    return save


def _apply_recipe(run: Run, step: Step, judge: Judge, device: str) -> Save:
    try:
        source = recipes.write(judge, run.revision.job(None, device), _applied(step))
    except ScriptError as error:
        step.error = storable(f"The recipe failed: {error}")
        return lambda run: step.finish(StepStatus.FAILED)
    return lambda run: step.take(storable(source))


def _applied(last: Step | None) -> list[recipes.Recipe]:
    revisions = [step.strategy for step in (last.lineage if last else []) if step.strategy]
    return [recipes.Recipe(revision.strategy.slug, revision.recipe) for revision in revisions]


def _ask_llm(run: Run, step: Step) -> Save:
    try:
        try:
            completion = llm.complete(run.model, step.prompt)
        except llm.ContextFull:
            step.prompt = prompts.for_step(step, planning.advice_for(step), brief=True)
            completion = llm.complete(run.model, step.prompt)
    except llm.ProviderError as error:
        return _unanswered(step, error)

    def save(run: Run) -> None:
        step.prompt_tokens, step.completion_tokens = completion.prompt_tokens, completion.completion_tokens
        step.reasoning = completion.reasoning
        step.receive(completion.text, truncated=completion.truncated)
        run.tokens += step.tokens

    return save


def _unanswered(step: Step, error: llm.ProviderError) -> Save:
    def save(run: Run) -> None:
        step.error = str(error)
        step.finish(StepStatus.UNANSWERED)
        if isinstance(error, llm.Refused):
            run.note(f"The LLM could not be used. {error}")
            run.phase = Phase.CONFIRM

    return save


def _judge_step(run: Run, step: Step, judge: Judge, device: str) -> Save:
    twin = run.steps.filter(kernel=step.kernel, status=StepStatus.JUDGED).first()
    verdict = judge.evaluate(run.revision.job(step.kernel, device)) if step.kernel and not twin else None

    def save(run: Run) -> None:
        if verdict:
            step.evaluation = _record(run, step.kernel, verdict)
            step.gain = scoring.gain(run.evaluation_of(step.parent).report, verdict)
            step.finish(StepStatus.JUDGED)
        else:
            step.evaluation = twin.evaluation if twin else None
            step.finish(StepStatus.DUPLICATE if twin else StepStatus.FAILED)
        if step.writer == Writer.RECIPE and (step.gain or 0) > 0:
            run.matches = None
        _remember(run, step)

    return save


def _remember(run: Run, step: Step) -> None:
    """A writer's idea is blamed for a rejection only once its repair has failed too."""
    outcome = step if step.status == StepStatus.JUDGED else step.repairs
    if not (outcome and outcome.evaluation and step.direction and Memory(run.memory_mode).learns):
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


def _confirm(run: Run, judge: Judge, device: str) -> Save:
    """The best of many noisy timings is biased, so a winner has to win again, as the build that is shipped."""
    step = _next_to_confirm(run)
    if step is None and run.kind == Kind.SUBMISSION:
        submitted = run.steps.get()
        reason = submitted.confirmation.reason if submitted.confirmation else submitted.reason
        return lambda run: run.end(Status.FAILED, reason or "This kernel has been disqualified.")
    verdict = judge.evaluate(run.revision.job(step.kernel if step else None, device, confirm=True))

    def save(run: Run) -> None:
        evaluation = _record(run, step.kernel if step else None, verdict, confirmed=True)
        if step:
            _settle(run, step, evaluation)
        else:
            run.result = evaluation if evaluation.confirmed else run.baseline
            run.note("No kernel was confirmed faster than the reference. Keep the reference.")

    return save


def _next_to_confirm(run: Run) -> Step | None:
    if run.steps.exclude(confirmation=None).count() >= MAX_CONFIRMATIONS:
        return None
    steps = run.steps.correct().filter(confirmation=None)
    return next((step for step in steps if _qualifies(run, run.evaluation_of(step))), None)


def _settle(run: Run, step: Step, confirmation: Evaluation) -> None:
    step.confirmation = confirmation
    step.save()
    if _qualifies(run, confirmation):
        run.result = confirmation
    elif confirmation.verdict == Outcome.CORRECT:
        run.note(f"Step {step.number} was no faster than the reference when it was measured again.")
    else:
        run.note(f"Step {step.number} failed when it was measured again: {confirmation.reason}")
        if confirmation.verdict == Outcome.REJECTED:
            _forget(run.evaluation_of(step))


def _forget(evaluation: Evaluation) -> None:
    """A win that did not hold is evidence of nothing: the fault may lie with the kernel or with the build."""
    with curating():
        for evidence in evaluation.evidence.all():
            evidence.delete()
            evidence.direction.relocate()
            if evidence.strategy:
                evidence.strategy.relocate()


def _qualifies(run: Run, evaluation: Evaluation) -> bool:
    """A person's submission is worth a place on the board at any speed."""
    timing = evaluation.report.timing
    return bool(timing and not evaluation.disqualified_at and (timing.low > 1 or run.kind == Kind.SUBMISSION))


def _record(run: Run, kernel: Kernel | None, verdict: Verdict, *, confirmed: bool = False) -> Evaluation:
    return Evaluation.objects.record(run.revision, kernel, run.device, verdict, confirmed=confirmed)
