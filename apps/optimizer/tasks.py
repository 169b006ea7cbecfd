"""django-q's tasks. `advance` does a run's next piece of work outside any transaction, and stores it exactly once."""

import logging
import time
from collections.abc import Callable
from functools import cache, partial

from django.conf import settings
from django.db import InterfaceError, OperationalError, connection, transaction
from django.utils import timezone
from psycopg.errors import DiskFull

from apps.memory.content import storable
from apps.optimizer import drafting, planning, work
from apps.optimizer.health import Sick, WatchfulJudge
from apps.optimizer.models import Draft, DraftStatus, Run, Status, Ticket, Worker
from kernelhub import paths

log = logging.getLogger(__name__)

OUTAGE_SECONDS = 120


@cache
def judge() -> WatchfulJudge:
    return WatchfulJudge(settings.HOME)


def advance(ticket_id: int, attempt: int, device_id: str) -> None:
    ticket = Ticket.objects.filter(pk=ticket_id, attempt=attempt).select_related("run__revision__task").first()
    if ticket is None:
        return
    try:
        if ticket.draft:
            _advance_draft(ticket, ticket.draft, device_id)
        elif ticket.run:
            _advance_run(ticket, ticket.run, device_id)
    except Sick as sickness:
        # The attempt counts, or a kernel that does break cards would go through them all. A command's own worker has
        # no other to leave its runs to: they use up their attempts, and fail with this cause.
        log.error("%s: %s is out of service. %s", ticket, device_id, sickness)
        sick = Worker.objects.shared().filter(pk=ticket.worker_id or 0)
        sick.diagnose(storable(str(sickness)))
        sick.suspect_neighbours()
        raise


def check_up(worker_id: int, device_id: str) -> None:
    if not (worker := Worker.objects.filter(pk=worker_id).exclude(checkup_at=None).first()):
        return  # One that waited beside it has passed.
    if not (sickness := judge().sickness(device_id)) and worker.sickness:
        log.warning("%s is back in service.", device_id)
    Worker.objects.filter(pk=worker_id).diagnose(storable(sickness))


def _advance_draft(ticket: Ticket, draft: Draft, device_id: str) -> None:
    @transaction.atomic
    def commit() -> None:
        draft.refresh_from_db(from_queryset=Draft.objects.select_for_update())
        if ticket.redeem():
            is_cancelled = not draft.is_active
            save(draft)
            if is_cancelled:
                draft.status = DraftStatus.CANCELLED
            draft.save()
            if draft.is_active:
                draft.enqueue()

    log.info("%s: %s", draft, draft.status)
    if not draft.is_active:
        ticket.redeem()
        return
    error = ticket.last_words
    save = partial(drafting.fail, error=error) if error else drafting.perform(draft, judge(), device_id)
    patiently(str(draft), commit)


def _advance_run(ticket: Ticket, run: Run, device_id: str) -> None:
    save: work.Save
    if not run.is_active:
        save = work.nothing
    elif ticket.last_words:
        save = partial(Run.end, status=Status.FAILED, error=ticket.last_words)
    else:
        if run.status == Status.QUEUED:
            started = run.started_at or timezone.now()
            Run.objects.filter(pk=run.pk, status=Status.QUEUED).update(status=Status.RUNNING, started_at=started)
        save = work.perform(run, judge(), device_id)
    patiently(str(run), partial(_commit, ticket, save))


def patiently(subject: str, store: Callable[[], None]) -> None:
    """A reply that has been paid for is worth waiting out a restart of the database, and a full disk however long."""
    deadline, said = time.monotonic() + OUTAGE_SECONDS, ""
    while True:
        try:
            return store()
        except (OperationalError, InterfaceError) as error:
            if isinstance(error.__cause__, DiskFull) or paths.shortage(settings.HOME):
                deadline = time.monotonic() + OUTAGE_SECONDS
            if time.monotonic() > deadline:
                raise
            if said != (said := str(error).partition("\n")[0]):
                log.warning("%s waits for the database: %s", subject, said)
            connection.close()
            time.sleep(1)


def _commit(ticket: Ticket, save: work.Save) -> None:
    run = Run(pk=ticket.run_id)
    with run.locked():
        if not ticket.redeem():
            return
        save(run)
        if run.status != Status.FAILED:
            planning.plan(run)
        if run.is_active:
            run.enqueue()
        else:
            log.info("%s: %s", run, run.status)
