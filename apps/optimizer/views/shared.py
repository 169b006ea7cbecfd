"""What the pages and the API of runs have in common."""

from collections.abc import Iterable
from hashlib import sha256

from django.core.exceptions import PermissionDenied
from django.db import transaction
from django.db.models import Prefetch, QuerySet
from django.http import HttpResponse, HttpResponseRedirect
from django.shortcuts import get_object_or_404, redirect

from apps.accounts.access import Request
from apps.accounts.models import Role, User
from apps.benchmarks.models import Board, Device, Evaluation, Kernel
from apps.benchmarks.views.boards import with_task
from apps.optimizer.models import Kind, Run, Worker


def visible_run(user: User, pk: int) -> Run:
    related = ("revision__task", "device", "author", "baseline", "result__kernel")
    return get_object_or_404(Run.objects.visible_to(user).select_related(*related), pk=pk)


def default_device() -> Device | None:
    """One with a worker online if there is any, and a GPU before a CPU."""
    served = Device.objects.filter(pk__in=Worker.objects.serving().shared().values("device"))
    return served.first() or Device.objects.first()


def listed(runs: QuerySet[Run]) -> QuerySet[Run]:
    return runs.defer("interface").prefetch_related(
        with_task(), "device", "author", Prefetch("result", Evaluation.objects.defer("details"))
    )


def controls(user: User, run: Run) -> bool:
    """Whether this person may cancel, resume and steer the run."""
    if not user.has_role(Role.ENGINEER):
        return False
    return run.author_id == user.pk or user.has_role(Role.ADMIN) or run.revision.task.managed_by(user)


def require_control(user: User, run: Run) -> Run:
    if not controls(user, run):
        raise PermissionDenied("Only whoever started a run, the task's engineers and admins may steer it.")
    return run


def put_in_production(user: User, kernel: Kernel) -> None:
    if not kernel.revision.task.managed_by(user):
        raise PermissionDenied("Only the task's engineers may name its incumbent.")
    kernel.revision.set_incumbent(kernel)


def show(runs: list[Run]) -> HttpResponseRedirect:
    return redirect("run", runs[0].pk) if len(runs) == 1 else redirect("runs")


def version(*state: object) -> str:
    """Names a state of a live page. The page sends it back when it polls."""
    return sha256(repr(state).encode()).hexdigest()[:16]


def unchanged(request: Request, current: str) -> HttpResponse | None:
    """The answer to a poll from a page that is up to date, which leaves its focus and selection alone."""
    return HttpResponse(status=204) if request.htmx and request.GET.get("seen") == current else None


@transaction.atomic
def measure_again(boards: Iterable[Board], author: User) -> list[Run]:
    """Queue the ranked kernels of these boards, except those that are already waiting."""
    pending = Run.objects.active().filter(kind=Kind.SUBMISSION)
    queued = set(pending.values_list("incumbent", "device"))
    runs = []
    for board in boards:
        for place in board.ranking():
            if (kernel := place.evaluation.kernel) and (kernel.pk, board.device_id) not in queued:
                queued.add((kernel.pk, board.device_id))
                runs.append(Run.objects.submit(kernel, board.device, author=author))
    return runs
