from django.http import HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.views.decorators.http import require_POST

from apps.accounts.access import Request, requires, submitted
from apps.accounts.models import Role
from apps.optimizer.forms import DraftForm
from apps.optimizer.models import Draft
from apps.optimizer.views.shared import unchanged, version


@requires(Role.ENGINEER)
def new_draft(request: Request) -> HttpResponse:
    form = DraftForm(submitted(request))
    if form.is_valid():
        return redirect(Draft.objects.start(request.user, **form.cleaned_data))
    context = {"form": form, "drafts": Draft.objects.visible_to(request.user).defer("source")[:8]}
    return render(request, "optimizer/new_draft.html", context)


def draft(request: Request, pk: int) -> HttpResponse:
    draft = get_object_or_404(Draft.objects.visible_to(request.user).select_related("device"), pk=pk)
    seen = version(draft.status, draft.tries)
    template = "optimizer/draft.html" + "#live" * bool(request.htmx)
    return unchanged(request, seen) or render(request, template, {"draft": draft, "seen": seen})


@require_POST
def cancel(request: Request, pk: int) -> HttpResponse:
    get_object_or_404(Draft.objects.visible_to(request.user), pk=pk).cancel()
    return redirect("draft", pk)
