"""What memory says about a winning kernel that is proposed as a recipe."""

from msgspec import structs

from apps.benchmarks.models import Evaluation, Kernel
from apps.memory.content import Content, Refused, storable
from apps.memory.recipes import client
from apps.memory.situation import Situation, predicates


def win_of(kernel: Kernel) -> Evaluation:
    """Its best confirmed measurement. Raises Refused if it cannot become a recipe."""
    if kernel.revision.gradients:
        raise Refused("A kernel of a task with gradients cannot become a recipe.")
    standing = kernel.evaluations.filter(confirmed=True, disqualified_at=None).order_by("disturbed", "-speedup")
    if not (win := next((each for each in standing if each.interval[0] > 1), None)):
        raise Refused("Only a kernel that was confirmed faster than its reference can become a recipe.")
    return win


def title_of(kernel: Kernel) -> str:
    return f"Call the winning kernel of {kernel.revision.task}"[:200]


def content_of(kernel: Kernel, title: str = "") -> Content:
    win = win_of(kernel)
    situation, sizes = Situation.of(win.report), "; ".join(each.name for each in win.report.workloads)
    shapes = f"at {sizes}, or between them" if sizes else "at the same shapes"
    return Content(
        title=title or title_of(kernel),
        when=storable(f"A task contains the graph of “{kernel.revision.task}”, {shapes}")[:3999] + ".",
        steps=["Replace that part of the graph with a call to the kernel, on the task's own weights."],
        pitfalls=["The operators on either side of the call can no longer be fused with those inside it."],
        metric=f"That part alone ran {win} as fast as eager, on {win.device}.",
        applies=structs.replace(predicates(situation), min_architecture=situation.architecture or None),
        recipe=client.graft(kernel.revision.job(kernel, win.device.kind)),
    )
