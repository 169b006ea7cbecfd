import time
from typing import Any

from django.contrib import messages
from django.db.models import QuerySet
from django.http import Http404, HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.views.decorators.http import require_POST

from apps.accounts.access import Request, submitted
from apps.accounts.paging import page_of
from apps.benchmarks import text
from apps.benchmarks.models import Board
from apps.optimizer.access import controls, require_control
from apps.optimizer.forms import AnswerForm, HintForm, RunFilter
from apps.optimizer.models import Phase, Run, RunError, Status, Ticket
from apps.optimizer.models.runs import ACTIVE, is_served
from apps.optimizer.views import charts
from apps.optimizer.views.shared import listed, unchanged, version, visible_run

WORKER_SECONDS = 5
LIVE_STATE = ("status", "phase", "tokens", "notes", "hint", "baseline", "steps__status", "steps__confirmation")


def runs(request: Request) -> HttpResponse:
    filters = RunFilter(request.GET, Run.objects.visible_to(request.user))
    page = page_of(request, filters.qs.values("pk"))  # Skipping to a late page is cheap only over narrow rows.
    page.object_list = listed(Run.objects.filter(pk__in=page.object_list))
    seen = version([(run.pk, run.status, run.phase) for run in page])
    context = {"filters": filters, "page": page, "seen": seen, "live": any(run.is_active for run in page)}
    return unchanged(request, seen) or render(request, "optimizer/runs.html" + "#live" * bool(request.htmx), context)


def run(request: Request, pk: int) -> HttpResponse:
    """Most requests are polls that find no change, so the state is read from narrow rows first."""
    rows = Run.objects.visible_to(request.user).filter(pk=pk)
    if not (state := list(rows.values_list(*LIVE_STATE).order_by("steps__number"))):
        raise Http404
    status, phase, *_ = state[0]
    progress = version(state, phase == Phase.REGIONS and list(_parts(request, pk).values_list("status")))
    # Whether a run under way has lost its worker costs as much again to find out, so only some polls ask.
    is_brief = request.htmx and status == Status.RUNNING and (int(time.time()) + request.user.pk) % WORKER_SECONDS
    if is_brief and request.GET.get("seen", "").startswith(progress):
        return HttpResponse(status=204)
    ticket = Ticket.objects.waiting().filter(run=pk).first() if status in ACTIVE else None
    # Runs under way change places at every turn, which would have each of their pages drawn anew for nothing.
    position = ticket.position if ticket and status == Status.QUEUED else 0
    waiting = {"position": position, "no_worker": bool(ticket and not is_served(ticket))}
    seen = progress + version(waiting)
    if response := unchanged(request, seen):
        return response
    run = visible_run(request.user, pk)
    context = {**waiting, **_results(run), "seen": seen, "controls": controls(request.user, run), "hint": HintForm()}
    context["parts"] = listed(_parts(request, pk)) if run.regions else []
    return render(request, "optimizer/run.html" + "#live" * bool(request.htmx), context)


def _parts(request: Request, pk: int) -> QuerySet[Run]:
    return Run.objects.visible_to(request.user).filter(whole=pk)


def _results(run: Run) -> dict[str, Any]:
    related = run.steps.select_related("direction", "strategy", "evaluation")
    unread = ("prompt", "reply", "reasoning", "terms", "evaluation__details", "strategy__recipe", "strategy__meaning")
    steps = list(related.defer(*unread))
    best = run.best if run.baseline and run.baseline.speedup else None
    return {
        "run": run,
        "best": best,
        "kernel": best.kernel if best else None,
        "board": Board.objects.filter(revision=run.revision, device=run.device, stack=best and best.stack).first(),
        "tree": charts.tree(steps),
        "curve": charts.curve(steps, best) if any(step.finished_at for step in steps) else None,
        "awaited": run.awaited_step,
        "resumable": run.status in (Status.CANCELLED, Status.FAILED),
    }


def step(request: Request, pk: int, number: int) -> HttpResponse:
    run = visible_run(request.user, pk)
    related = ("direction", "strategy__strategy", "kernel", "evaluation__device", "parent__kernel", "repairs")
    step = get_object_or_404(run.steps.select_related(*related), number=number)
    form = AnswerForm(submitted(request))
    if form.is_bound:
        require_control(request.user, run)
    if form.is_valid():
        try:
            run.answer(number, text.pasted(form.cleaned_data["reply"]))
            return redirect("run", pk)
        except RunError as error:
            form.add_error(None, str(error))
    context = {
        "run": run,
        "step": step,
        "before": step.parent.kernel.source if step.parent and step.parent.kernel else run.revision.source,
        "has_next": run.steps.filter(number=number + 1).exists(),
        "form": form if form.is_bound or (run.awaited_step == step and controls(request.user, run)) else None,
    }
    return render(request, "optimizer/step.html", context)


@require_POST
def cancel(request: Request, pk: int) -> HttpResponse:
    require_control(request.user, visible_run(request.user, pk)).cancel()
    return redirect("run", pk)


@require_POST
def resume(request: Request, pk: int) -> HttpResponse:
    try:
        require_control(request.user, visible_run(request.user, pk)).resume()
    except RunError as error:
        messages.error(request, str(error))
    return redirect("run", pk)


@require_POST
def hint(request: Request, pk: int) -> HttpResponse:
    run, form = require_control(request.user, visible_run(request.user, pk)), HintForm(request.POST)
    if form.is_valid():
        run.add_hint(text.pasted(form.cleaned_data["hint"]))
    else:
        messages.error(request, f"The hint was not added. {form.errors['hint'][0]}")
    return redirect("run", pk)
