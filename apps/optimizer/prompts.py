"""Fills the templates in templates/prompts/."""

import difflib
import re

from django.template.loader import render_to_string

from apps.memory.advice import Advice
from apps.memory.models import Evidence
from apps.optimizer.models import Run, Step

REASON_CHARACTERS = 3000
EXAMPLES = 2
RECENT_STEPS = 24
PROFILED_KERNELS = 8


def for_step(step: Step, advice: Advice | None, *, brief: bool = False) -> str:
    """`brief` leaves out what a model with a small context can best do without."""
    run = step.run
    earlier = list(run.steps.filter(number__lt=step.number))
    last = step.repairs or (earlier[-1] if earlier else None)
    parent = run.evaluation_of(step.parent)
    profile = parent.report.profile
    # The parent is shown anyway. Any other last kernel is a rejected or a slower one, and is there to learn from.
    lesson = last.kernel if last and last.kernel != parent.kernel and (step.repairs or not brief) else None
    context = {
        "run": run,
        "step": step,
        "brief": brief,
        "device": run.device.info,
        "reference": fenced(run.revision.source),
        "facts": run.evaluation_of(None).report.facts,
        "parent": parent,
        "parent_source": fenced(parent.kernel.source) if parent.kernel and not (brief and lesson) else "",
        "profile": profile,
        "kernels": profile.kernels[:PROFILED_KERNELS] if profile else [],
        "advice": advice,
        "strategies": [
            (item, fenced(item.example, item.syntax) if item.example and rank < EXAMPLES and not brief else "")
            for rank, item in enumerate(advice.strategies[: 1 if brief else None] if advice else [])
        ],
        "earlier": earlier[-3 if brief else -RECENT_STEPS :],
        "last": last,
        "last_reason": fenced(_shortened(last.reason), "") if last and last.reason else "",
        "last_source": fenced(lesson.source) if lesson else "",
    }
    return render_to_string("prompts/step.md", context).strip()


def for_distilling(run: Run, evidence: Evidence) -> str:
    before, after = (
        (evaluation.kernel.source if evaluation.kernel else run.revision.source).splitlines()
        for evaluation in (evidence.parent, evidence.child)
    )
    diff = "\n".join(difflib.unified_diff(before, after, "before", "after", n=8, lineterm=""))
    context = {"run": run, "evidence": evidence, "reference": fenced(run.revision.source), "diff": fenced(diff, "diff")}
    return render_to_string("prompts/distil.md", context).strip()


def fenced(text: str, syntax: str = "python") -> str:
    """A fence that nothing in the text can close."""
    fence = "`" * max([3, *(len(ticks) + 1 for ticks in re.findall("`+", text))])
    return f"{fence}{syntax}\n{text.rstrip()}\n{fence}"


def _shortened(text: str) -> str:
    """A compiler's first error comes first, and a traceback's cause last."""
    half = REASON_CHARACTERS // 2
    return text if len(text) <= REASON_CHARACTERS else f"{text[:half]}\n[…]\n{text[-half:]}"
