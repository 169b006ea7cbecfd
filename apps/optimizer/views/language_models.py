"""The LLMs on offer, and what teams spend on them."""

from decimal import Decimal
from typing import NamedTuple

from django.contrib import messages
from django.http import HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.views.decorators.http import require_POST

from apps.accounts.access import Request, requires, submitted
from apps.accounts.models import Role, Team, User
from apps.optimizer.forms import LanguageModelForm
from apps.optimizer.models import Charge, LanguageModel
from apps.optimizer.models.providers import offered_models


class Spending(NamedTuple):
    team: Team
    dollars: Decimal


def spending_seen_by(user: User) -> list[Spending]:
    spent = Charge.objects.this_month().by_team()
    teams = Team.objects.all() if user.has_role(Role.ADMIN) else user.teams.all()
    return [Spending(team, spent.get(team.pk, Decimal(0))) for team in teams]


def overview(request: Request) -> HttpResponse:
    configured, offered = list(LanguageModel.objects.all()), offered_models()
    context = {
        "configured": configured,
        "offered": offered,
        "others": [name for name in offered if all(name != model.name for model in configured)],
        "spending": spending_seen_by(request.user),
    }
    return render(request, "optimizer/models.html", context)


@requires(Role.ADMIN)
def edit(request: Request, pk: int | None = None) -> HttpResponse:
    form = LanguageModelForm(
        submitted(request), instance=None if pk is None else get_object_or_404(LanguageModel, pk=pk)
    )
    if form.is_valid():
        messages.success(request, f"Saved {form.save()}. Workers that have its key offer it within seconds.")
        return redirect("models")
    return render(request, "optimizer/model.html", {"form": form})


@requires(Role.ADMIN)
@require_POST
def remove(request: Request, pk: int) -> HttpResponse:
    model = get_object_or_404(LanguageModel, pk=pk)
    model.delete()
    messages.success(request, f"Removed {model}.")
    return redirect("models")
