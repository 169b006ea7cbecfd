from typing import Any

from django.db import transaction
from django.db.models import QuerySet
from django.http import HttpResponse
from django.shortcuts import get_object_or_404, redirect, render

from apps.accounts.access import Request, require, requires, submitted
from apps.accounts.models import Role, User
from apps.benchmarks.examples import examples
from apps.benchmarks.forms import NewTasksForm
from apps.benchmarks.models import Board, Evaluation, Kernel, TaskRevision
from apps.benchmarks.models.boards import BoardQuerySet
from apps.benchmarks.views.boards import with_task
from apps.benchmarks.views.kernels import visible_kernel
from apps.memory import retrieval
from apps.memory.models import Evidence
from apps.memory.situation import Situation
from apps.optimizer.forms import KernelForm, RunForm
from apps.optimizer.models import Draft, Kind, Run, RunError
from apps.optimizer.views.shared import listed, show, unchanged, version


def visible_revision(user: User, pk: int, number: int | None) -> TaskRevision:
    revisions = TaskRevision.objects.visible_to(user).filter(task=pk).select_related("task__team", "author")
    return get_object_or_404(revisions[:1] if number is None else revisions.filter(number=number))


@requires(Role.ENGINEER)
def new_task(request: Request) -> HttpResponse:
    chosen = request.GET.get("example", "")
    initial = {"source": example.source} if (example := examples().get(chosen)) else {}
    if draft := _chosen(request, "draft", Draft.objects.visible_to(request.user)):
        initial = {"source": draft.source}
    form = NewTasksForm(submitted(request), request.FILES or None, user=request.user, initial=initial)
    run_form, preflight = RunForm(submitted(request)), "preflight" in request.POST
    if form.is_valid() and run_form.is_valid():
        try:
            with transaction.atomic():
                return _show(run_form.start(form.create(), request.user, preflight=preflight))
        except RunError as error:
            run_form.add_error(None, str(error))
    context = {"form": form, "run_form": run_form, "examples": examples(), "chosen": chosen}
    return render(request, "optimizer/new_task.html", context)


def _chosen(request: Request, name: str, rows: QuerySet) -> Any:
    """The row whose key the query string holds under this name, if it holds one."""
    if not (key := request.GET.get(name)):
        return None
    return get_object_or_404(rows, pk=int(key) if key.isdecimal() and len(key) < 20 else 0)


def _show(runs: list[Run]) -> HttpResponse:
    """The result of a preflight is on its task's page, beside the form that starts a run."""
    if runs[0].kind == Kind.PREFLIGHT and runs[0].revision == runs[-1].revision:
        return redirect(runs[0].revision)
    return show(runs)


def task(request: Request, pk: int, number: int | None = None) -> HttpResponse:
    revision = visible_revision(request.user, pk, number)
    runs = list(listed(revision.runs.all())[:10])
    seen = version([(run.pk, run.status, run.phase) for run in runs])
    if response := unchanged(request, seen):
        return response
    run_form, start = RunForm(submitted(request)), _chosen(request, "from", revision.kernels.all())
    if run_form.is_bound:
        require(request.user, Role.ENGINEER)
    if run_form.is_valid():
        try:
            return _show(run_form.start([revision], request.user, preflight="preflight" in request.POST, start=start))
        except RunError as error:
            run_form.add_error(None, str(error))
    vetted = revision.evaluations.filter(kernel=None).select_related("device").order_by("id").last()
    context = {
        "revision": revision,
        "task": revision.task,
        "numbers": list(revision.task.revisions.values_list("number", flat=True)),
        "manages": revision.task.managed_by(request.user),
        "runs": runs,
        "seen": seen,
        "live": any(run.is_active for run in runs),
        "vetted": vetted,
        "similar": _similar(request.user, vetted) if vetted and vetted.speedup else [],
        "boards": revision.boards.held().select_related("device"),
        "run_form": run_form,
        "start": start,
    }
    return render(request, "optimizer/task.html" + "#live" * bool(request.htmx), context)


def _similar(user: User, vetted: Evaluation) -> BoardQuerySet:
    """Records, on the same device, of the tasks that won from the situations nearest to this one."""
    with retrieval.searching():
        nearness = retrieval.nearest_situations(Situation.of(vetted.report), None)
    nearest = sorted(nearness, key=lambda pk: -nearness[pk])[:3]
    wins = Evidence.objects.filter(situation__in=nearest, gain__gt=0).exclude(task=vetted.revision.task_id)
    boards = Board.objects.visible_to(user).held().filter(device=vetted.device)
    solved = boards.filter(revision__task__in=wins.order_by("-id").values("task")[:100])
    return solved.prefetch_related(with_task(), "device").order_by("-speedup")[:5]


@requires(Role.ENGINEER)
def new_kernel(request: Request, pk: int, number: int) -> HttpResponse:
    return _write_kernel(request, visible_revision(request.user, pk, number), None)


@requires(Role.ENGINEER)
def edit_kernel(request: Request, pk: int) -> HttpResponse:
    parent = visible_kernel(request.user, pk)
    return _write_kernel(request, parent.revision, parent)


def _write_kernel(request: Request, revision: TaskRevision, parent: Kernel | None) -> HttpResponse:
    start = parent.source if parent else f"{revision.source.rstrip()}\n\n\nclass ModelNew(Model):\n    pass\n"
    form = KernelForm(submitted(request), initial={"source": start})
    if form.is_valid():
        return show(form.submit(revision, parent, request.user))
    context = {"form": form, "revision": revision, "parent": parent, "manages": revision.task.managed_by(request.user)}
    return render(request, "optimizer/write_kernel.html", context)
