from collections import defaultdict

from django.http import HttpResponse
from django.shortcuts import get_object_or_404, render

from apps.accounts.access import Request
from apps.accounts.models import Role
from apps.benchmarks import highlighting
from apps.benchmarks.models import Kernel
from apps.memory.models import Annotation
from apps.memory.views.actions import Actions, Verbs


def annotation(request: Request, pk: int) -> HttpResponse:
    user, comment = request.user, request.POST.get("comment", "")
    item = get_object_or_404(Annotation.objects.visible_to(user), pk=pk)
    verbs: Verbs = {
        "promote": (Role.REVIEWER, lambda: item.promote(user, comment)),
        "request_changes": (Role.REVIEWER, lambda: item.request_changes(user, comment)),
        "reject": (Role.REVIEWER, lambda: item.reject(user, comment)),
        "retire": (Role.REVIEWER, lambda: item.retire(user, comment)),
        "edit": (Role.ENGINEER, lambda: item.edit(user, request.POST.get("text", "").strip())),
    }
    actions = Actions(request, verbs)
    if response := actions.perform():
        return response
    context = {
        "item": item,
        "actions": actions,
        "may_promote": item.is_open and item.may_be_promoted_by(user),
        "events": item.events.visible_to(user).described(),
    }
    return render(request, "memory/annotation.html", context)


def kernel(request: Request, pk: int) -> HttpResponse:
    item = get_object_or_404(Kernel.objects.visible_to(request.user).select_related("revision__task"), pk=pk)
    actions = Actions(request, annotating=item)
    if response := actions.perform():
        return response
    notes = defaultdict(list)
    for note in item.annotations.shown_to(request.user):
        notes[note.line].append(note)
    lines = [(number, html, notes[number]) for number, html in enumerate(highlighting.lines(item.source), 1)]
    return render(request, "memory/kernel.html", {"kernel": item, "lines": lines, "actions": actions})
