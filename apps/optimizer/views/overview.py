"""Pages about the whole hub: home, workers and standings."""

from collections.abc import Mapping, Sequence

from django.contrib import messages
from django.db.models import Count
from django.http import Http404, HttpResponse
from django.shortcuts import redirect, render
from django.views.decorators.http import require_POST

from apps.accounts.access import Request, requires
from apps.accounts.models import Role
from apps.accounts.paging import page_of
from apps.benchmarks import text
from apps.benchmarks.examples import examples
from apps.benchmarks.filters import BoardFilter, StandingsFilter
from apps.benchmarks.models import Board
from apps.benchmarks.views.boards import visible_board, with_task
from apps.memory.models import Evidence
from apps.optimizer.forms import EvidenceFilter
from apps.optimizer.models import Run, Status, Worker
from apps.optimizer.overview import attention_of, queues
from apps.optimizer.remeasuring import MAX_BOARDS_AT_ONCE, measure_again, measure_outdated
from apps.optimizer.standings import GROUPINGS, NEWEST_OUTCOMES, STANDING_COLUMNS, standings_of, strategy_standings_of
from apps.optimizer.views.shared import listed, show, unchanged, version


def home(request: Request) -> HttpResponse:
    runs = list(listed(Run.objects.visible_to(request.user).filter(author=request.user))[:8])
    seen = version([(run.pk, run.status, run.phase) for run in runs])
    if response := unchanged(request, seen):
        return response
    boards = Board.objects.visible_to(request.user).held()
    context = {
        "runs": runs,
        "seen": seen,
        "live": any(run.is_active for run in runs),
        "records": boards.order_by("-set_at").prefetch_related(with_task(), "device")[:8],
        "examples": examples(),
        **attention_of(request.user)._asdict(),
    }
    return render(request, "optimizer/home.html" + "#live" * bool(request.htmx), context)


def workers(request: Request) -> HttpResponse:
    online = set(Worker.objects.online().values_list("pk", flat=True))
    known = Worker.objects.select_related("device").annotate(busy=Count("tickets")).order_by("host", "id")
    context = {
        "queues": queues(),
        "workers": [(worker, worker.pk in online) for worker in known],
        "runs": listed(Run.objects.visible_to(request.user).filter(status=Status.RUNNING))[:20],
    }
    return render(request, "optimizer/workers.html" + "#live" * bool(request.htmx), context)


def standings(request: Request, by: str) -> HttpResponse:
    if by not in GROUPINGS:
        raise Http404
    filters = StandingsFilter(request.GET, Board.objects.visible_to(request.user))
    rows = list(standings_of(filters.qs, by))
    if request.GET.get("format") == "csv":
        columns = STANDING_COLUMNS + ["dollars", "speedup_per_dollar"] * (by == "model")
        return _table(f"by-{by}", columns, rows)
    context = {"filters": filters, "page": page_of(request, rows, 50), "by": by, "blank": GROUPINGS[by].blank}
    return render(request, "optimizer/standings.html", context)


def strategies(request: Request) -> HttpResponse:
    filters = EvidenceFilter(request.GET, Evidence.objects.visible_to(request.user).counted())
    rows = strategy_standings_of(filters.qs, request.user)
    if request.GET.get("format") == "csv":
        return _table("by-strategy", ["slug", "title", "tries", "wins", "mean"], rows)
    context = {"filters": filters, "page": page_of(request, rows, 50), "outcomes": NEWEST_OUTCOMES}
    return render(request, "optimizer/strategies.html", context)


def _table(name: str, columns: list[str], rows: Sequence[Mapping[str, object]]) -> HttpResponse:
    return text.csv_file(name, columns, ([row[column] for column in columns] for row in rows))


@requires(Role.ENGINEER)
@require_POST
def remeasure(request: Request, pk: int) -> HttpResponse:
    runs = measure_again([visible_board(request.user, pk)], request.user)
    messages.success(request, f"Kernels queued: {len(runs)}. Any others were waiting already.")
    return show(runs)


@requires(Role.ENGINEER)
@require_POST
def remeasure_all(request: Request) -> HttpResponse:
    boards = BoardFilter(request.GET, Board.objects.visible_to(request.user)).qs
    runs, left = measure_outdated(boards, request.user)
    messages.success(request, f"Kernels queued: {len(runs)}.")
    if left:
        messages.warning(request, f"One click takes {MAX_BOARDS_AT_ONCE} boards. Click again for the other {left:,}.")
    return redirect("boards")
