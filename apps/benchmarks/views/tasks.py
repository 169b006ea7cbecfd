from django.contrib import messages
from django.http import HttpResponse
from django.shortcuts import get_object_or_404, redirect, render

from apps.accounts.access import Request, submitted
from apps.accounts.models import User
from apps.accounts.paging import page_of
from apps.benchmarks import text
from apps.benchmarks.filters import TaskFilter
from apps.benchmarks.forms import RevisionForm, TaskForm
from apps.benchmarks.models import Board, Task, TaskRevision


def managed_task(user: User, pk: int) -> Task:
    task = get_object_or_404(Task.objects.visible_to(user), pk=pk)
    task.require_manager(user)
    return task


def tasks(request: Request) -> HttpResponse:
    filters = TaskFilter(request.GET, Task.objects.visible_to(request.user))
    page = page_of(request, filters.qs.prefetch_related("team", "author"))
    boards = Board.objects.held().filter(revision__task__in=list(page)).select_related("revision", "device")
    # The last one stays: the newest revision's, on a GPU if there is one.
    order = ("revision__number", "device__kind", "set_at")
    records = {board.revision.task_id: board for board in boards.defer("revision__source").order_by(*order)}
    rows = [(task, records.get(task.pk)) for task in page]
    return render(request, "benchmarks/tasks.html", {"filters": filters, "page": page, "rows": rows})


def task_settings(request: Request, pk: int) -> HttpResponse:
    task = managed_task(request.user, pk)
    form = TaskForm(submitted(request), user=request.user, task=task)
    if form.is_valid():
        messages.success(request, "Saved.")
        return redirect(form.save(task))
    return render(request, "benchmarks/task_settings.html", {"task": task, "form": form})


def revise(request: Request, pk: int) -> HttpResponse:
    task = managed_task(request.user, pk)
    newest = task.revisions.values(*RevisionForm.base_fields).first()
    form = RevisionForm(submitted(request), initial=newest)
    if form.is_valid():
        return redirect(form.revise(task, request.user))
    return render(request, "benchmarks/revise.html", {"task": task, "form": form})


def download(request: Request, pk: int, number: int) -> HttpResponse:
    revision = get_object_or_404(TaskRevision.objects.visible_to(request.user), task=pk, number=number)
    return text.source_file(revision.source, revision.task.name)
