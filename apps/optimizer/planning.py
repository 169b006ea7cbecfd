"""What a run does next. Planning is quick, and shares a transaction with the result that it follows."""

from typing import Any

from django.utils import timezone

from apps.benchmarks.judge.verdict import Outcome
from apps.optimizer import advising, applying, combining, distilling, policies, prompts, regions, replies, tuning
from apps.optimizer.models import Kind, Phase, Run, Status, Step, StepStatus, Writer
from apps.optimizer.policies import Node, Policy

MAX_RECIPE_STEPS = 16
MAX_SWEEP_STEPS = 12
MAX_CONFIRMATIONS = 4
UNANSWERED_IN_A_ROW = 3


def plan(run: Run) -> None:
    """Move on through the phases until one has work to do."""
    phases = {
        Phase.PROFILE: _plan_profile,
        Phase.REGIONS: regions.is_wanted,
        Phase.RECIPES: _plan_recipe,
        Phase.WRITE: _plan_writing,
        Phase.SWEEP: _plan_sweep,
        Phase.COMBINE: combining.plan,
        Phase.CONFIRM: lambda run: run.result is None and run.kind != Kind.PREFLIGHT,
        Phase.DISTIL: lambda run: distilling.candidate(run) is not None,
    }
    while run.phase != Phase.DONE:
        if run.steps.filter(finished_at=None).exists() or phases[Phase(run.phase)](run):
            return
        run.phase = Phase.values[Phase.values.index(run.phase) + 1]
    run.end(Status.FINISHED)


def next_to_confirm(run: Run) -> Step | None:
    if run.steps.exclude(confirmation=None).count() >= MAX_CONFIRMATIONS:
        return None
    steps = run.steps.correct().filter(confirmation=None)
    return next((step for step in steps if run.accepts(run.evaluation_of(step))), None)


def _plan_profile(run: Run) -> bool:
    if run.baseline and run.incumbent and not run.steps.exists():
        _add_step(run, Writer.PERSON, None, kernel=run.incumbent, status=StepStatus.JUDGING)
        return True
    return run.baseline is None


def _plan_recipe(run: Run) -> bool:
    parent = applying.parent_of(run)
    if part := regions.next_to_put_back(run):
        _add_step(run, Writer.RECIPE, parent, part=part, setting=f"The winner of {part}")
        return True
    done = [step for step in run.history() if step.writer == Writer.RECIPE]
    if not run.recipes or len(done) >= MAX_RECIPE_STEPS or _out_of_time(run):
        return False
    if applying.is_at_the_limit(run, parent):
        run.note(_limit_reached(run, parent))
        return False
    if run.matches is None:
        return True
    if move := applying.next_move(run, parent, done):
        _add_step(run, Writer.RECIPE, parent, **move)
    return bool(move)


def _plan_writing(run: Run) -> bool:
    if not run.has_writer:
        if run.recipes:
            run.note("No LLM is configured for this run, so it used recipes alone.")
        return False
    history = run.history()
    asked = [step for step in history if step.writer == run.writer and not step.variant_of_id]
    last = asked[-1] if asked else None
    if last and _plan_variant(run, last):
        return True
    if [step.status for step in asked[-UNANSWERED_IN_A_ROW:]] == [StepStatus.UNANSWERED] * UNANSWERED_IN_A_ROW:
        run.note(f"The LLM failed {UNANSWERED_IN_A_ROW} times in a row. {asked[-1].error}")
        return False
    if len(asked) >= run.max_steps or _out_of_time(run):
        return False
    if reason := _reason_to_stop(run, history):
        run.note(reason)
        return False
    if last and _needs_repair(last):
        step = _add_step(run, run.writer, last.parent, repairs=last, **_advised_like(last))
        advice = advising.again(step)
    else:
        parent = _choose_parent(run, history)
        siblings = [step for step in asked if step.parent == parent and step.kernel_id]
        tried = [
            *(step for step in history if step.writer == Writer.RECIPE),
            *siblings,
            *(parent.lineage if parent else []),
        ]
        advice = advising.for_writer(run, parent, advising.strategies(tried))
        step = _add_step(run, run.writer, parent, **advising.step_fields(advice))
    step.prompt = prompts.for_step(step, advice, history=history)
    step.save(update_fields=["prompt"])
    return True


def _plan_variant(run: Run, asked: Step) -> bool:
    """Each further kernel of a reply is judged in a step of its own, which costs nothing."""
    if run.candidates == 1 or not asked.kernel_id or asked.repairs_id:
        return False
    for source in replies.kernels(asked.reply)[1 + asked.variants.count() : run.candidates]:
        _add_step(run, run.writer, asked.parent, variant_of=asked, **_advised_like(asked)).take(source)
        return True
    return False


def _needs_repair(step: Step) -> bool:
    rejected = step.verdict == Outcome.REJECTED and all(item.verdict == step.verdict for item in step.variants.all())
    return rejected and step.status == StepStatus.JUDGED and not step.repairs_id


def _advised_like(step: Step) -> dict[str, Any]:
    return {name: getattr(step, name) for name in ("direction", "strategy", "offered", "terms")}


def _choose_parent(run: Run, steps: list[Step]) -> Step | None:
    """A kernel that a person asked to continue from stands in for the reference, however slow it is."""
    standing = set(run.steps.correct().values_list("pk", flat=True))
    numbers = {step.pk: step.number for step in steps}
    nodes = [Node(0, 0, run.evaluation_of(None).report, written=False)]
    for step in steps:
        verdict = run.evaluation_of(step).report if step.pk in standing else None
        parent = numbers.get(step.parent_id or 0, 0)
        nodes.append(Node(step.number, parent, verdict, step.gain or 0.0, step.writer == run.writer))
    number = policies.choose(Policy(run.policy), nodes)
    given = (step for step in steps if step.pk in standing and step.writer == Writer.PERSON)
    return steps[number - 1] if number else next(given, None)


def _plan_sweep(run: Run) -> bool:
    """Vary one declared parameter of the best kernel at a time, and go on from any value that wins."""
    swept = list(run.steps.filter(writer=Writer.SWEEP))
    best = run.steps.correct().exclude(writer=Writer.SWEEP, gain__lte=0).first()
    if run.kind != Kind.SEARCH or not (best and best.kernel) or len(swept) >= MAX_SWEEP_STEPS or _out_of_time(run):
        return False
    tried = {step.setting for step in swept}
    tried.update(*(tuning.settings(step.parent.kernel.source) for step in swept if step.parent and step.parent.kernel))
    for setting, source in tuning.variants(best.kernel.source):
        if setting not in tried:
            _add_step(run, Writer.SWEEP, best, setting=setting).take(source)
            return True
    return False


def _reason_to_stop(run: Run, history: list[Step]) -> str:
    if run.spent_budget:
        return f"The budget of {run.spent_budget} is spent."
    best = run.steps.winning().values_list("number", flat=True).first()
    return _limit_reached(run, history[best - 1] if best else None)


def _limit_reached(run: Run, step: Step | None) -> str:
    if share := advising.share_at_the_limit(run, step):
        return f"Stopped early: the inputs, weights and outputs alone take {share:.0%} of the device's bandwidth."
    return ""


def _out_of_time(run: Run) -> bool:
    if run.max_seconds is None or run.seconds_until(timezone.now()) < run.max_seconds:
        return False
    run.note(f"The budget of {run.max_seconds:,} seconds is spent.")
    return True


def _add_step(run: Run, writer: str, parent: Step | None, **fields: object) -> Step:
    return run.steps.create(number=run.steps.count() + 1, writer=writer, parent=parent, **fields)
