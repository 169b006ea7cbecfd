"""Fills the templates in templates/prompts/."""

import difflib
import re

from django.template.loader import render_to_string

from apps.benchmarks.judge.verdict import KernelTime
from apps.benchmarks.models import Evaluation
from apps.memory.advice import Advice
from apps.memory.models import Evidence, Revision
from apps.optimizer.models import Run, Step
from apps.optimizer.replies import fenced

REASON_CHARACTERS = 3000
RECENT_STEPS = 24
PROFILED_KERNELS = 8
DIFF_CHARACTERS = 6000
RECIPE_HEADING = re.compile(r"^# .* it is rewritten by: (.*)\.$", re.M)


def for_step(step: Step, advice: Advice | None, *, brief: bool = False, history: list[Step] | None = None) -> str:
    """`brief` leaves out what a model with a small context can best do without."""
    run = step.run
    earlier = [item for item in history or run.history() if item.number < step.number]
    last = step.repairs or (earlier[-1] if earlier else None)
    parent = run.evaluation_of(step.parent)
    judged = (item.evaluation for item in reversed(earlier) if item.speedup and item.evaluation)
    # The parent is shown anyway. Any other last kernel is a rejected or a slower one, and is there to learn from.
    lesson = last.kernel if last and last.kernel != parent.kernel and (step.repairs or not brief) else None
    strategies = advice.strategies if advice else []
    context = {
        "run": run,
        "step": step,
        "brief": brief,
        "device": run.device.info,
        "reference": fenced(run.revision.source),
        "facts": run.evaluation_of(None).report.facts,
        "workloads": run.evaluation_of(None).report.workloads,
        "probes": next((item.report.probes for item in (parent, *judged) if item.report.probes), []),
        "by_recipes": bool(parent.kernel and RECIPE_HEADING.search(parent.kernel.source)),
        "siblings": [] if brief or step.repairs else _siblings(step, earlier, last),
        "last_kernels": _kernels(last.evaluation) if last and last.evaluation and lesson else [],
        "last_plan": last.plans.last() if last and last.is_planned else None,
        "parent": parent,
        "parent_source": fenced(parent.kernel.source) if parent.kernel and not (brief and lesson) else "",
        "profile": parent.report.profile,
        "kernels": _kernels(parent),
        "advice": advice,
        "strategies": [(strategies[0], "")] if brief and strategies else list(map(_with_example, strategies)),
        "others": advice.others if advice and not brief else [],
        "earlier": earlier[-3 if brief else -RECENT_STEPS :],
        "last": last,
        "last_reason": fenced(_shortened(last.reason), "") if last and last.reason else "",
        "last_source": fenced(lesson.source) if lesson else "",
    }
    answers = [plan.answer for plan in step.plans.all()] if step.is_planned else []
    return "\n\n".join([render_to_string("prompts/step.md", context).strip(), *answers])


def for_distilling(run: Run, evidence: Evidence) -> str:
    diff = fenced(_diff(evidence.parent, evidence.child), "diff")
    context = {"run": run, "evidence": evidence, "reference": fenced(run.revision.source), "diff": diff}
    return render_to_string("prompts/distil.md", context).strip()


def _with_example(strategy: Revision) -> tuple[Revision, str]:
    return strategy, fenced(strategy.example, strategy.syntax) if strategy.example else ""


def _kernels(evaluation: Evaluation) -> list[KernelTime]:
    profile = evaluation.report.profile
    return profile.kernels[:PROFILED_KERNELS] if profile else []


def _siblings(step: Step, earlier: list[Step], last: Step | None) -> list[tuple[Step, str]]:
    """The fastest and the slowest of the writer's other tries from this parent, as changes to it."""
    tries = [item for item in earlier if item.parent_id == step.parent_id and item.writer == step.writer]
    timed = sorted(
        (item for item in tries if item.gain and item.speedup and item != last), key=lambda item: item.gain or 0
    )
    parent = step.run.evaluation_of(step.parent)
    diffs = {item: _diff(parent, step.run.evaluation_of(item)) for item in timed[:1] + timed[-1:]}
    return [(item, fenced(diff, "diff")) for item, diff in diffs.items() if len(diff) <= DIFF_CHARACTERS]


def _diff(before: Evaluation, after: Evaluation) -> str:
    old, new = ((item.kernel or item.revision).source.splitlines() for item in (before, after))
    return "\n".join(difflib.unified_diff(old, new, "before", "after", n=8, lineterm=""))


def _shortened(text: str) -> str:
    """A compiler's first error comes first, and a traceback's cause last."""
    half = REASON_CHARACTERS // 2
    return text if len(text) <= REASON_CHARACTERS else f"{text[:half]}\n[…]\n{text[-half:]}"
