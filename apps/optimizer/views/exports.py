from django.contrib import messages
from django.http import HttpResponse
from django.shortcuts import redirect, render
from django.utils.http import content_disposition_header

from apps.accounts.access import Request, require
from apps.accounts.models import Role
from apps.optimizer import exporting
from apps.optimizer.models import Run, RunError
from apps.optimizer.views.shared import unchanged, version, visible_run


def export(request: Request, pk: int) -> HttpResponse:
    run = visible_run(request.user, pk)
    if request.method == "POST":
        require(request.user, Role.ENGINEER)
    try:
        if request.method == "POST":
            exporting.request(run, request.user)
            return redirect("export_run", pk)
        trial, wheel = exporting.trial_of(run), exporting.wheel_of(exporting.result_of(run))
    except RunError as error:
        messages.error(request, str(error))
        return redirect("run", pk)
    no_worker = bool(trial and trial.is_active and trial.lacks_worker)
    seen = version(trial and (trial.pk, trial.status), no_worker)
    context = {"run": run, "trial": trial, "wheel": wheel, "no_worker": no_worker, "seen": seen}
    context["may_export"] = request.user.has_role(Role.ENGINEER)
    return unchanged(request, seen) or render(request, "optimizer/export.html" + "#live" * bool(request.htmx), context)


def download(request: Request, pk: int) -> HttpResponse:
    try:
        return attachment(visible_run(request.user, pk))
    except RunError:
        return redirect("export_run", pk)


def attachment(run: Run) -> HttpResponse:
    wheel, content = exporting.packed(run)
    headers = {"Content-Disposition": content_disposition_header(True, wheel.filename)}
    return HttpResponse(content, content_type="application/zip", headers=headers)
