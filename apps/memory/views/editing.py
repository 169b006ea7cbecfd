from typing import Any

import msgspec
from django.http import HttpResponse
from django.shortcuts import get_object_or_404, redirect, render

from apps.accounts.access import Request, requires, submitted
from apps.accounts.models import Role
from apps.benchmarks.models import Evaluation, Kernel
from apps.memory import winners
from apps.memory.content import PRIOR, Conflict, Refused
from apps.memory.forms import EditForm, ProposalForm, WinnerForm
from apps.memory.models import Revision, Strategy, audience
from apps.memory.models.strategies import WINNERS
from apps.memory.situation import Situation, predicates
from apps.memory.views.actions import chosen


@requires(Role.ENGINEER)
def propose(request: Request) -> HttpResponse:
    user, source = request.user, None
    if "evaluation" in request.GET:
        source = chosen(Evaluation.objects.visible_to(user).exclude(kernel=None), request.GET["evaluation"])
    initial = {"prior": PRIOR, "direction": request.GET.get("direction"), **(_drawn_from(source) if source else {})}
    form = ProposalForm(user, submitted(request), initial=initial)
    form.fields["team"].disabled = bool(initial.get("team"))
    if form.is_valid():
        drawn: dict[str, Any] = {"kernel": source.kernel, "evidence": source.evidence.all()} if source else {}
        direction, team = form.cleaned_data["direction"], form.cleaned_data["team"]
        try:
            return redirect(Strategy.objects.propose(direction, form.content, author=user, team=team, **drawn))
        except Refused as error:
            form.add_error(None, str(error))
    return render(request, "memory/edit.html", {"form": form, "kernel": source and source.kernel})


@requires(Role.ENGINEER)
def winner(request: Request, pk: int) -> HttpResponse:
    kernel = get_object_or_404(Kernel.objects.visible_to(request.user), pk=pk)
    form = WinnerForm(submitted(request), initial={"title": winners.title_of(kernel), "direction": WINNERS})
    try:
        winners.win_of(kernel)
        if form.is_valid():
            return redirect(Strategy.objects.propose_winner(kernel, request.user, **form.cleaned_data))
    except Refused as error:
        return render(request, "memory/winner.html", {"kernel": kernel, "refusal": error})
    return render(request, "memory/winner.html", {"kernel": kernel, "form": form})


def _drawn_from(evaluation: Evaluation) -> dict[str, Any]:
    initial: dict[str, Any] = {"team": audience(evaluation.revision.task)}
    if evidence := evaluation.evidence.first():
        initial["direction"], evaluation = evidence.direction_id, evidence.parent
    return initial | (msgspec.to_builtins(predicates(Situation.at(evaluation))) if evaluation.report.profile else {})


@requires(Role.ENGINEER)
def edit(request: Request, pk: int) -> HttpResponse:
    user, clash = request.user, None
    revision = get_object_or_404(Revision.objects.visible_to(user), pk=pk)
    form = EditForm(user, revision, submitted(request), initial=EditForm.values(revision.content))
    if form.is_valid():
        try:
            return redirect(revision.edit(user, form.content, settled=form.cleaned_data["settled"]))
        except Conflict as conflict:
            clash = conflict
            form = EditForm(user, revision, initial={**EditForm.values(conflict.mine), "settled": conflict.revision})
        except Refused as error:
            form.add_error(None, str(error))
    return render(request, "memory/edit.html", {"form": form, "revision": revision, "clash": clash})
