"""Pages about the whole hub: home, workers and standings."""

from collections import Counter
from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import NamedTuple

from django.contrib import messages
from django.db.models import Avg, Count, Exists, F, FloatField, OuterRef, Q, QuerySet, Sum
from django.db.models.functions import Cast, Coalesce, Exp, Now, NullIf
from django.http import Http404, HttpResponse
from django.shortcuts import redirect, render
from django.views.decorators.http import require_POST

from apps.accounts.access import Request, requires
from apps.accounts.models import Role, User
from apps.accounts.paging import page_of
from apps.benchmarks import text
from apps.benchmarks.examples import examples
from apps.benchmarks.filters import BoardFilter, StandingsFilter
from apps.benchmarks.models import Board, Device
from apps.benchmarks.models.boards import BoardQuerySet
from apps.benchmarks.views.boards import visible_board, with_task
from apps.memory.models import Evidence, Strategy, waiting_for
from apps.optimizer.forms import EvidenceFilter
from apps.optimizer.models import Kind, Run, Status, StepStatus, Ticket, Worker, Writer
from apps.optimizer.models.queue import queue_name
from apps.optimizer.views.shared import listed, measure_again, show, unchanged, version

MAX_BOARDS_AT_ONCE = 200
MAX_AWAITED = 200
NEWEST_OUTCOMES = 10_000


class Grouping(NamedTuple):
    name: F | Coalesce
    blank: str  # What the records without a name are called.


GROUPINGS = {
    "suite": Grouping(F("revision__task__suite"), "In no suite"),
    "team": Grouping(F("revision__task__team__name"), "In no team"),
    "person": Grouping(Coalesce("holder__username", "debut__runs__author__username"), "Nobody signed in"),
    "model": Grouping(F("debut__runs__model"), "No LLM"),
}
STANDING_COLUMNS = ["name", "records", "geomean", "geomean_vs_compile", "best"]


def standings_of(boards: BoardQuerySet, by: str) -> QuerySet:
    rows = boards.current().standings(GROUPINGS[by].name)
    if by != "model":
        return rows
    priced = rows.annotate(dollars=Coalesce(Avg(Cast("debut__runs__cost", FloatField())), 0.0))
    return priced.annotate(speedup_per_dollar=F("geomean") / NullIf("dollars", 0.0))


def strategy_standings_of(evidence: QuerySet, user: User) -> list[Mapping[str, object]]:
    """What each promoted strategy gained in the newest of these outcomes."""
    older = evidence.order_by("-id").values_list("pk", flat=True)[NEWEST_OUTCOMES:].first()
    return list(
        evidence.filter(pk__gt=older or 0, strategy__in=Strategy.objects.promoted_for(user))
        .values(slug=F("strategy__slug"), title=F("strategy__current__title"))
        .annotate(tries=Count("*"), wins=Count("pk", filter=Q(gain__gt=0)), total=Sum("gain"), mean=Exp(Avg("gain")))
        .order_by("-total", "slug")
    )


class Attention(NamedTuple):
    no_worker: bool
    awaited: list[int]
    failed: int
    proposals: int
    outdated: int


def attention_of(user: User) -> Attention:
    mine = Run.objects.visible_to(user).filter(author=user)
    awaited = mine.active().filter(steps__writer=Writer.AGENT, steps__status=StepStatus.WRITING)
    return Attention(
        no_worker=not Worker.objects.serving().shared().exclude(device=None).exists(),
        awaited=list(awaited.values_list("pk", flat=True)[:MAX_AWAITED]),
        failed=mine.filter(status=Status.FAILED, kind=Kind.SEARCH, finished_at__gt=Now() - timedelta(7)).count(),
        proposals=waiting_for(user) if user.has_role(Role.REVIEWER) else 0,
        outdated=Board.objects.visible_to(user).held().outdated().count(),
    )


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


class Queue(NamedTuple):
    device: Device | None  # None for an LLM's queue.
    name: str
    slots: int
    waiting: int


def queues() -> list[Queue]:
    waiting = dict(Ticket.objects.waiting().values_list("queue").annotate(size=Count("*")).order_by())
    slots = Counter[str]()
    for worker in Worker.objects.serving().select_related("device"):
        slots[worker.queue] += worker.slots
    models = Worker.objects.exclude(model="").order_by("model").values_list("model", flat=True).distinct()
    named: list[tuple[Device | None, str, str]] = [(item, item.name, queue_name(item)) for item in Device.objects.all()]
    named += [(None, model, queue_name(None, model)) for model in models]
    return [Queue(device, name, slots[queue], waiting.get(queue, 0)) for device, name, queue in named]


def measure_outdated(boards: BoardQuerySet, author: User) -> tuple[list[Run], int]:
    """The runs that were queued, and how many outdated boards are left for another call."""
    pending = Run.objects.active().filter(incumbent=OuterRef("record__kernel"), device=OuterRef("device"))
    outdated = boards.outdated().exclude(Exists(pending))
    return measure_again(outdated.order_by("-set_at")[:MAX_BOARDS_AT_ONCE], author), outdated.count()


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
