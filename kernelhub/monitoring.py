"""What operators and their tools ask of a hub: its health, its metrics, and why a request failed."""

import errno
import shutil
import sys
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

from django.conf import settings
from django.contrib.auth.decorators import login_not_required
from django.db import InterfaceError, OperationalError, connection
from django.db.models import Count, F, Max, Q, Sum
from django.db.models.functions import Now
from django.http import HttpRequest, HttpResponse, JsonResponse
from django.views.defaults import server_error
from drf_spectacular.utils import extend_schema
from psycopg.errors import DiskFull
from rest_framework.decorators import api_view, renderer_classes
from rest_framework.renderers import JSONRenderer
from rest_framework.request import Request

from apps.accounts.access import require
from apps.accounts.models import Role, User
from apps.optimizer.models import Draft, Phase, Run, Status, Ticket, Worker
from apps.optimizer.overview import queues
from kernelhub import hub, paths

if TYPE_CHECKING:
    from prometheus_client import Metric

NO_DATABASE = "The database does not answer."
NO_SPACE = "The hub's disk is full, so this was not stored. Nothing that was stored before is lost."


@login_not_required
def healthz(request: HttpRequest) -> HttpResponse:
    try:
        with connection.cursor() as cursor:
            cursor.execute("SELECT 1")
    except OperationalError:
        return HttpResponse(NO_DATABASE, content_type="text/plain", status=503)
    return HttpResponse("ok", content_type="text/plain")


def failure(request: HttpRequest) -> HttpResponse:
    """Django calls this while it handles the exception."""
    error = sys.exception()
    is_down = isinstance(error, OperationalError | InterfaceError)
    if _is_for_want_of_space(error) or (is_down and hub.is_embedded() and paths.shortage(settings.HOME)):
        message, status = NO_SPACE, 507
    elif is_down:
        message, status = f"{NO_DATABASE} Try again in a moment.", 503
    else:
        return server_error(request)
    if request.path.startswith(("/api/", "/mcp")):
        return JsonResponse({"detail": message}, status=status)
    return HttpResponse(message, content_type="text/plain", status=status)


def _is_for_want_of_space(error: BaseException | None) -> bool:
    if isinstance(error, OSError):
        return error.errno in (errno.ENOSPC, errno.EDQUOT)
    return error is not None and isinstance(error.__cause__, DiskFull)


class _Text(JSONRenderer):
    """Some scrapers accept nothing else."""

    media_type = "text/plain"


@extend_schema(exclude=True)
@api_view()
@renderer_classes([JSONRenderer, _Text])
def metrics(request: Request) -> HttpResponse:
    """For admins, as the totals count private tasks too. An admin's token of any scope will do, so a scraper needs
    none that can change anything."""
    from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

    require(User.objects.get(pk=request.user.pk), Role.ADMIN)
    return HttpResponse(generate_latest(_Collector()), content_type=CONTENT_TYPE_PLAIN_0_0_4)


class _Collector:
    """All is read from the database, so any web process gives the figures of every host."""

    def collect(self) -> Iterator["Metric"]:
        from prometheus_client.core import CounterMetricFamily

        known = queues()
        yield _gauge("queue_waiting", "Pieces of work that wait.", "queue", {q.name: q.waiting for q in known})
        yield _gauge("queue_slots", "Slots that are in service.", "queue", {q.name: q.slots for q in known})
        age = Ticket.objects.waiting().aggregate(longest=Max(Now() - F("due_at")))["longest"]
        yield _gauge("longest_wait_seconds", "Of the work that waits.", "", {"": age.total_seconds() if age else 0})
        online, serving = Worker.objects.online().count(), Worker.objects.serving().count()
        states = {"serving": serving, "sick": online - serving, "lost": Worker.objects.count() - online}
        yield _gauge("workers", "Workers.", "state", states)
        runs = Counter(dict(Run.objects.order_by().values_list("status").annotate(Count("pk"))))
        yield _gauge("runs", "Runs.", "status", {status: runs[status] for status in Status.values})
        for unit, amount in _spent().items():
            yield CounterMetricFamily(f"kernelhub_llm_{unit}", "What runs and drafts have spent.", amount)
        yield _gauge("home_free_bytes", "On the web server's host.", "", {"": shutil.disk_usage(settings.HOME).free})


def _spent() -> dict[str, float]:
    """A model's run takes over its parts' sums when it stops waiting for them."""
    runs = Run.objects.filter(Q(whole=None) | Q(whole__phase=Phase.REGIONS))
    sums = {"tokens": Sum("tokens", default=0), "dollars": Sum("cost", default=0)}
    by_runs, by_drafts = runs.aggregate(**sums), Draft.objects.aggregate(**sums)
    return {unit: float(by_runs[unit] + by_drafts[unit]) for unit in sums}


def _gauge(name: str, meaning: str, label: str, values: Mapping[str, float]) -> "Metric":
    from prometheus_client.core import GaugeMetricFamily

    family = GaugeMetricFamily(f"kernelhub_{name}", meaning, labels=[label] if label else [])
    for key, value in values.items():
        family.add_metric([key], value)
    return family
