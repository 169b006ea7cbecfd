"""A page's forms post to the page itself, so that a refusal comes back beside what was typed."""

from collections.abc import Callable, Mapping
from typing import Any

from django.core.exceptions import BadRequest
from django.db import models
from django.http import HttpResponse
from django.shortcuts import get_object_or_404, redirect
from django_htmx.http import HttpResponseClientRedirect

from apps.accounts.access import Request, require
from apps.accounts.models import Role
from apps.memory.content import Refused
from apps.memory.forms import AnnotationForm
from apps.memory.models import Annotation
from apps.memory.models.annotations import Subject

# Each verb has the role that it needs, and returns the row whose page comes next, if that is another page.
Verbs = Mapping[str, tuple[Role, Callable[[], Any]]]


class Actions:
    def __init__(self, request: Request, verbs: Verbs | None = None, annotating: Subject | None = None) -> None:
        self.request, self.verbs, self.subject = request, dict(verbs or {}), annotating
        self.verb, self.error = request.POST.get("action", ""), ""
        self.form = AnnotationForm(request.POST if self.verb == "annotate" else None)
        if annotating:
            self.verbs["annotate"] = (Role.ENGINEER, self._annotate)

    def perform(self) -> HttpResponse | None:
        """The redirect after a POST that succeeded. None means that the page should be drawn."""
        if self.request.method != "POST":
            return None
        if self.verb not in self.verbs:
            raise BadRequest("Unknown action.")
        role, act = self.verbs[self.verb]
        require(self.request.user, role)
        try:
            result = act()
        except Refused as error:
            self.error = str(error)
            return None
        if not result:
            return redirect(self.request.path)
        return (HttpResponseClientRedirect if self.request.htmx else redirect)(result.get_absolute_url())

    def _annotate(self) -> None:
        if not (self.subject and self.form.is_valid()):
            raise Refused("The annotation was not saved.")
        Annotation.objects.write(self.subject, self.request.user, **self.form.cleaned_data)


def chosen(rows: models.QuerySet[Any], key: str | None) -> Any:
    """The row whose primary key a request names."""
    return get_object_or_404(rows, pk=int(key) if key and key.isdecimal() and len(key) < 19 else 0)
