"""django-q's broker, over tickets.

The stock ORM broker starts a task's retry clock when it prefetches the task, and lets one host hoard work while
another idles. This one claims a ticket only for a free slot, and holds it for as long as its worker's heart beats.
A ticket is plain columns, signed only on its way to this host's own processes: hosts share no key, and nothing that
is read from the database is unpickled.
"""

import logging
import time
import uuid

from django.db import InterfaceError, OperationalError, connection
from django.utils import timezone
from django_q.brokers import Broker
from django_q.signing import SignedPackage

from apps.optimizer.models import Ticket, Worker
from apps.optimizer.models.queue import CHANNEL
from apps.optimizer.models.runs import TASK

log = logging.getLogger(__name__)

BEAT_SECONDS = 3.0
CHECKUP = "apps.optimizer.tasks.check_up"
POLL_SECONDS = 1.0  # New tickets wake a worker at once. Polling finds lapsed leases and delayed retries.


class LeasingBroker(Broker):
    def __init__(self, list_key: str | None = None, worker: Worker | None = None) -> None:
        super().__init__(list_key)
        self.worker = worker
        self.next_beat = 0.0
        self.delivered: set[tuple[int, int]] = set()

    def ping(self) -> bool:
        return True

    def enqueue(self, task: str) -> int:
        (run_id,) = SignedPackage.loads(task)["args"]
        return Ticket.objects.issue(self.list_key, run_id=run_id).pk

    def dequeue(self) -> list[tuple[int, str]]:
        assert self.worker, "Clusters are started by `kernelhub worker`."
        try:
            return self._claim_or_wait(self.worker)
        except (OperationalError, InterfaceError) as error:
            log.warning("%s waits for the database: %s", self.worker, str(error).partition("\n")[0])
            connection.close()
            time.sleep(POLL_SECONDS)
            return []

    def _claim_or_wait(self, worker: Worker) -> list[tuple[int, str]]:
        if connection.connection is None:
            with connection.cursor() as cursor:
                cursor.execute(f"LISTEN {CHANNEL}")
        if time.monotonic() >= self.next_beat:
            if not worker.beat():
                raise SystemExit(f"{worker} is no longer registered.")
            self.next_beat = time.monotonic() + BEAT_SECONDS
            if worker.claim_checkup():
                return [_package(f"checkup of {worker}", CHECKUP, worker.pk, worker.local_id)]
            if missed := self._missed(worker):
                return [self._deliver(ticket, worker) for ticket in missed]
        if ticket := worker.claim():
            return [self._deliver(ticket, worker)]
        self._wait(worker.queue)
        return []

    def _deliver(self, ticket: Ticket, worker: Worker) -> tuple[int, str]:
        self.delivered.add((ticket.pk, ticket.attempt))
        return _package(str(ticket), TASK, ticket.pk, ticket.attempt, worker.local_id)

    def _missed(self, worker: Worker) -> list[Ticket]:
        """Those whose claim was committed as the connection broke. The heartbeat would hold them for ever."""
        held = {(ticket.pk, ticket.attempt): ticket for ticket in worker.tickets.all()}
        self.delivered &= held.keys()
        return [ticket for key, ticket in held.items() if key not in self.delivered]

    def _wait(self, queue: str) -> None:
        """Another queue's news is no reason to look."""
        deadline = time.monotonic() + POLL_SECONDS
        while (left := deadline - time.monotonic()) > 0:
            with connection.wrap_database_errors:
                news = list(connection.connection.notifies(timeout=left, stop_after=1))
            if any(item.payload in ("", queue) for item in news):
                return


def _package(name: str, function: str, *arguments: int | str) -> tuple[int, str]:
    """With no receipt, since a task redeems its own ticket."""
    task = {"name": name, "func": function, "args": arguments, "kwargs": {}}
    return 0, str(SignedPackage.dumps(task | {"id": uuid.uuid4().hex, "started": timezone.now()}))
