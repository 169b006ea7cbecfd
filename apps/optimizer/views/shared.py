"""Finding, listing and polling runs, for every page that does."""

from hashlib import sha256

from django.db.models import Prefetch, QuerySet
from django.http import HttpResponse, HttpResponseRedirect
from django.shortcuts import get_object_or_404, redirect

from apps.accounts.access import Request
from apps.accounts.models import User
from apps.benchmarks.models import Evaluation
from apps.benchmarks.views.boards import with_task
from apps.optimizer.models import Run


def visible_run(user: User, pk: int) -> Run:
    related = ("revision__task", "device", "author", "baseline", "result__kernel")
    return get_object_or_404(Run.objects.visible_to(user).select_related(*related), pk=pk)


def listed(runs: QuerySet[Run]) -> QuerySet[Run]:
    return runs.defer("interface").prefetch_related(
        with_task(), "device", "author", Prefetch("result", Evaluation.objects.defer("details"))
    )


def show(runs: list[Run]) -> HttpResponseRedirect:
    return redirect("run", runs[0].pk) if len(runs) == 1 else redirect("runs")


def version(*state: object) -> str:
    """Names a state of a live page. The page sends it back when it polls."""
    return sha256(repr(state).encode()).hexdigest()[:16]


def unchanged(request: Request, current: str) -> HttpResponse | None:
    """The answer to a poll from a page that is up to date, which leaves its focus and selection alone."""
    return HttpResponse(status=204) if request.htmx and request.GET.get("seen") == current else None
