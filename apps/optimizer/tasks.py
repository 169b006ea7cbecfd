"""The one django-q task. It does a run's next piece of work outside any transaction, and stores it exactly once."""

import logging
import time
from functools import cache, partial

from django.conf import settings
from django.db import InterfaceError, OperationalError, connection
from django.utils import timezone

from apps.benchmarks.judge.client import Judge
from apps.optimizer import planning, work
from apps.optimizer.models import Run, Status, Ticket
from apps.optimizer.models.queue import wake_workers

log = logging.getLogger(__name__)

MAX_ATTEMPTS = 5
OUTAGE_SECONDS = 120


@cache
def judge() -> Judge:
    return Judge(settings.HOME)


def advance(ticket_id: int, attempt: int, device_id: str) -> None:
    ticket = Ticket.objects.filter(pk=ticket_id, attempt=attempt).select_related("run").first()
    if ticket is None:
        return
    run = ticket.run
    save: work.Save
    if not run.is_active:
        save = work.nothing
    elif attempt - ticket.forgiven > MAX_ATTEMPTS:
        cause = ticket.error or "Its worker died each time."
        save = partial(Run.end, status=Status.FAILED, error=f"Gave up after {MAX_ATTEMPTS} attempts. {cause}")
    else:
        started = run.started_at or timezone.now()
        Run.objects.filter(pk=run.pk, status=Status.QUEUED).update(status=Status.RUNNING, started_at=started)
        step = run.open_step
        log.info("%s: %s", run, f"{step.status} {step}" if step else run.get_phase_display().lower())
        save = work.perform(run, judge(), device_id)
    _commit_patiently(ticket, save)


def _commit_patiently(ticket: Ticket, save: work.Save) -> None:
    """A reply that has been paid for is worth waiting out a restart of the database."""
    deadline = time.monotonic() + OUTAGE_SECONDS
    while True:
        try:
            return _commit(ticket, save)
        except (OperationalError, InterfaceError):
            if time.monotonic() > deadline:
                raise
            connection.close()
            time.sleep(1)


def _commit(ticket: Ticket, save: work.Save) -> None:
    run = Run(pk=ticket.run_id)
    with run.locked():
        redeemed, _ = Ticket.objects.filter(pk=ticket.pk, attempt=ticket.attempt).delete()
        if not redeemed:
            return
        save(run)
        if run.status != Status.FAILED:
            planning.plan(run)
        if run.is_active:
            run.enqueue()
        else:
            log.info("%s: %s", run, run.status)
        wake_workers()  # A slot is free.
