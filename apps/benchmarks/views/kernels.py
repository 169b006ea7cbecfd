from django import forms
from django.contrib import messages
from django.http import HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.views.decorators.http import require_POST

from apps.accounts.access import Request, require, submitted
from apps.accounts.models import Role, User
from apps.benchmarks import text
from apps.benchmarks.forms import DisqualifyForm
from apps.benchmarks.models import Evaluation, Kernel


def visible_kernel(user: User, pk: int) -> Kernel:
    return get_object_or_404(Kernel.objects.visible_to(user).select_related("revision__task", "author"), pk=pk)


def kernel(request: Request, pk: int) -> HttpResponse:
    kernel = visible_kernel(request.user, pk)
    evaluations = kernel.evaluations.select_related("device").defer("details").order_by("-id")[:50]
    context = {"kernel": kernel, "evaluations": evaluations, "manages": kernel.revision.task.managed_by(request.user)}
    return render(request, "benchmarks/kernel.html", context)


def managed_kernel(user: User, pk: int) -> Kernel:
    kernel = visible_kernel(user, pk)
    kernel.revision.task.require_manager(user)
    return kernel


@require_POST
def incumbent(request: Request, pk: int) -> HttpResponse:
    kernel = managed_kernel(request.user, pk)
    if "retire" in request.POST:
        kernel.leave_production()
    else:
        kernel.revision.set_incumbent(kernel)
        messages.success(request, "New runs start from this kernel, and their winners are timed beside it.")
    return redirect(kernel)


def download(request: Request, pk: int) -> HttpResponse:
    kernel = visible_kernel(request.user, pk)
    return text.source_file(kernel.source, f"{kernel.revision.task.name[:80]} {kernel}")


def compare(request: Request, pk: int) -> HttpResponse:
    """A kernel beside any other, by default its parent. With neither, beside the reference."""
    after = visible_kernel(request.user, pk)
    try:
        other = forms.IntegerField(required=False).clean(request.GET.get("with", after.parent_id))
    except forms.ValidationError:
        other = 0
    before = None if other is None else visible_kernel(request.user, other)
    by_trust = "confirmed", "-disturbed", "id"
    newest = after.evaluations.filter(workload=None).select_related("device").order_by(*by_trust).last()
    rivals = before.evaluations.all() if before else after.revision.evaluations.filter(kernel=None)
    rival = rivals.filter(device=newest.device, workload=None).order_by(*by_trust).last() if newest else None
    choices = after.revision.kernels.exclude(pk=pk).defer("source").select_related("author").order_by("-id")[:200]
    context = {"before": before, "after": after, "choices": list(choices), "evaluations": [rival, newest]}
    return render(request, "benchmarks/compare.html", context)


def evaluation(request: Request, pk: int) -> HttpResponse:
    evaluations = Evaluation.objects.visible_to(request.user).select_related("revision__task", "kernel", "device")
    evaluation = get_object_or_404(evaluations, pk=pk)
    form = DisqualifyForm(submitted(request))
    if form.is_bound:
        require(request.user, Role.REVIEWER)
    if evaluation.kernel and form.is_valid():
        evaluation.disqualify(request.user, form.cleaned_data["reason"])
        return redirect(evaluation)
    workloads = {str(index): result for index, result in enumerate(evaluation.report.workloads)}
    chosen = workloads.get(request.GET.get("workload", ""))
    context = {"evaluation": evaluation, "form": form, "chosen_workload": chosen}
    return render(request, "benchmarks/evaluation.html", context)


@require_POST
def reinstate(request: Request, pk: int) -> HttpResponse:
    evaluation = get_object_or_404(Evaluation.objects.visible_to(request.user), pk=pk)
    require(request.user, Role.REVIEWER)
    evaluation.reinstate()
    messages.success(request, "The kernel competes again.")
    return redirect(evaluation)
