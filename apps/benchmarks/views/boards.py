from typing import Any

from django.db.models import Prefetch
from django.http import HttpResponse
from django.shortcuts import get_object_or_404, render

from apps.accounts.access import Request
from apps.accounts.models import User
from apps.accounts.paging import page_of
from apps.benchmarks import text
from apps.benchmarks.filters import BoardFilter
from apps.benchmarks.models import Board, Evaluation, TaskRevision
from apps.benchmarks.models.boards import winners

RECORD_COLUMNS = {
    "task": "revision__task__name",
    "revision": "revision__number",
    "suite": "revision__task__suite",
    "precision": "revision__precision",
    "device": "device__name",
    "stack": "stack",
    "speedup": "speedup",
    "speedup_vs_compile": "speedup_vs_compile",
    "author": "holder__username",
    "evaluation": "record",
    "speedup_vs_incumbent": "speedup_vs_incumbent",
    "worst_speedup": "worst_speedup",
    "disturbed": "disturbed",
}
PLACE_COLUMNS = [
    *("rank", "kernel", "author", "language", "ms", "speedup", "low", "high", "speedup_vs_compile"),
    *("speedup_vs_incumbent", "worst_speedup", "worst_workload", "disturbed"),
]


def with_task() -> "Prefetch[Any, Any, Any]":
    """For lists: the revision and its task, fetched for one page of rows alone and without the source."""
    return Prefetch("revision", TaskRevision.objects.select_related("task").defer("source"))


def visible_board(user: User, pk: int) -> Board:
    return get_object_or_404(Board.objects.visible_to(user).select_related("revision__task", "device"), pk=pk)


def boards(request: Request) -> HttpResponse:
    filters = BoardFilter(request.GET, Board.objects.visible_to(request.user).held().order_by("-set_at", "-id"))
    if request.GET.get("format") == "csv":
        return text.csv_file("records", list(RECORD_COLUMNS), filters.qs.values_list(*RECORD_COLUMNS.values()))
    page = page_of(request, filters.qs.prefetch_related(with_task(), "device", "holder"))
    context = {"filters": filters, "page": page, "outdated": filters.qs.outdated().count()}
    return render(request, "benchmarks/boards.html", context)


def _figures(entry: Evaluation) -> tuple[float | str | None, ...]:
    baselines = entry.speedup_vs_compile, entry.speedup_vs_current_incumbent
    worst = entry.worst_speedup, entry.worst_workload
    return entry.kernel_ms, entry.speedup, *entry.interval, *baselines, *worst, entry.disturbed


def board(request: Request, pk: int) -> HttpResponse:
    board = visible_board(request.user, pk)
    ranking = board.ranking()
    if request.GET.get("format") == "csv":
        rows = (
            (rank, kernel.digest, kernel.author and kernel.author.username, kernel.language, *_figures(entry))
            for rank, _, entry in ranking
            if (kernel := entry.kernel)
        )
        return text.csv_file(f"board-{pk}", PLACE_COLUMNS, rows)
    context = {
        "board": board,
        "page": page_of(request, ranking, 50),
        "record": ranking[0].evaluation if ranking else None,
        "winners": winners(ranking),
        "disturbed": board.disturbed or any(place.evaluation.disturbed for place in ranking),
        "history": board.history(),
        "struck": {entry.kernel_id: entry for entry in board.measurements().exclude(disqualified_at=None)}.values(),
        "others": board.revision.boards.exclude(pk=pk).select_related("device"),
    }
    return render(request, "benchmarks/board.html", context)
