"""Who is at work, and what waits for them. All times are the database's, so hosts need not agree on theirs."""

from datetime import timedelta
from functools import cached_property
from typing import Any, Self

from django.db import connection, models, transaction
from django.db.models.functions import Now

from apps.benchmarks.models import Device

MAX_ATTEMPTS = 5
LEASE = timedelta(seconds=30)
RETRY_DELAY = timedelta(seconds=1)
CHECKUP_DELAY = timedelta(seconds=15)
CHECKUP_LEASE = timedelta(minutes=5)
CHANNEL = "kernelhub_queue"
# Lost work has rank 0. Otherwise it counts an author's tickets, those at work first. The command line is one author.
RANKS = """
    SELECT *, (attempt = 0)::int * row_number() OVER (
        PARTITION BY author_id ORDER BY attempt = 0, run_id NULLS FIRST, id
    ) AS rank
    FROM (
        SELECT *, coalesce(
            (SELECT author_id FROM optimizer_run WHERE id = run_id),
            (SELECT author_id FROM optimizer_draft WHERE id = draft_id)
        ) AS author_id FROM optimizer_ticket WHERE queue = %(queue)s
    ) tickets
"""
# Written out, as every hand-over between a device and an LLM waits for it. `TicketQuerySet.waiting` has the same rule.
WAITS = """(worker_id IS NULL OR worker_id NOT IN (
    SELECT id FROM optimizer_worker WHERE seen_at > statement_timestamp() - %(lease)s))
"""
# A window's rows cannot be locked, so the first few are looked up again. A join of all is quadratic on old statistics.
CLAIM = f"""
    WITH leading_few AS MATERIALIZED (
        SELECT id, author_id, rank, array_position(%(served)s::bigint[], author_id) AS recency FROM ({RANKS}) ranks
        WHERE due_at <= statement_timestamp() AND {WAITS}
            AND (SELECT sickness = '' AND checkup_at IS NULL
                    AND slots > (SELECT count(*) FROM optimizer_ticket WHERE worker_id = worker.id)
                FROM optimizer_worker worker WHERE worker.id = %(worker)s)
        ORDER BY rank, recency NULLS FIRST, id LIMIT 32
    ), next AS MATERIALIZED (
        SELECT id AS chosen, author_id FROM leading_few JOIN optimizer_ticket ticket USING (id) WHERE {WAITS}
        ORDER BY rank, recency NULLS FIRST, id LIMIT 1 FOR UPDATE OF ticket SKIP LOCKED
    )
    UPDATE optimizer_ticket SET worker_id = %(worker)s, attempt = attempt + 1 FROM next WHERE id = chosen
    RETURNING optimizer_ticket.*, author_id
"""
POSITION = f"""
    SELECT position FROM (
        SELECT id, row_number() OVER (ORDER BY rank, id) - 1 AS position FROM ({RANKS}) ranks WHERE {WAITS}
    ) waiting WHERE id = %(ticket)s
"""


def queue_name(device: Device | None, model: str = "", lane: str = "") -> str:
    """A queue for each device model and each LLM. A command that brings its own workers has a lane to itself."""
    name = f"device:{device.pk}" if device else f"llm:{model}"
    return f"{lane}/{name}" if lane else name


class WorkerQuerySet(models.QuerySet["Worker"]):
    def online(self) -> Self:
        return self.filter(seen_at__gt=Now() - LEASE)

    def serving(self) -> Self:
        return self.online().filter(sickness="")

    def shared(self) -> Self:
        """Those that serve any run, and not one command's alone."""
        return self.filter(lane="")

    def retire(self) -> None:
        """For workers that were stopped on purpose: what they held was no failed attempt."""
        with transaction.atomic():
            Ticket.objects.filter(worker__in=self, run__finished_at__isnull=False).delete()
            Ticket.objects.filter(worker__in=self).update(forgiven=models.F("forgiven") + 1)
            self.delete()
            wake_workers()

    def diagnose(self, sickness: str) -> None:
        """Take these out of service until a checkup or, with no sickness, put them back."""
        self.update(sickness=sickness, checkup_at=Now() + CHECKUP_DELAY if sickness else None)
        wake_workers()

    def suspect_neighbours(self) -> None:
        """What ails one device may ail its host, whose other devices would each spend an attempt of the same run.

        They claim nothing until their checkup, but count as serving, so that new runs keep their default device.
        """
        others = Worker.objects.serving().shared().filter(host__in=self.values("host")).exclude(device=None)
        others.update(checkup_at=Now())

    def forget_old(self) -> None:
        self.filter(seen_at__lt=Now() - timedelta(days=1)).delete()

    def model_names(self) -> list[str]:
        return list(self.exclude(model="").order_by("model").values_list("model", flat=True).distinct())


class Worker(models.Model):
    """One django-q cluster: it serves one device of a host, or makes that host's calls to an LLM."""

    host = models.CharField(max_length=255)
    device = models.ForeignKey(Device, models.CASCADE, null=True, blank=True, related_name="workers")
    local_id = models.CharField(max_length=16, blank=True, help_text="The device's name on its host, such as cuda:0.")
    model = models.CharField(max_length=200, blank=True)
    endpoint = models.CharField(max_length=64, blank=True, help_text="A digest of the LLM server's address.")
    lane = models.CharField(max_length=32, blank=True)
    slots = models.PositiveSmallIntegerField(default=1)
    started_at = models.DateTimeField(db_default=Now())
    seen_at = models.DateTimeField(db_default=Now())
    sickness = models.TextField(blank=True, help_text="Why it is out of service. Empty if it is not.")
    checkup_at = models.DateTimeField(null=True, blank=True, help_text="When a sick worker is next tried.")

    objects = WorkerQuerySet.as_manager()

    class Meta:
        ordering = ["host", "-local_id", "id"]

    def __str__(self) -> str:
        return f"{self.host} {self.local_id or self.model}"

    @property
    def queue(self) -> str:
        return queue_name(self.device, self.model, self.lane)

    def beat(self) -> bool:
        """Renew the lease on every ticket that this worker holds. False if the worker has been struck off."""
        return bool(Worker.objects.filter(pk=self.pk).update(seen_at=Now()))

    @cached_property
    def _served(self) -> list[int | None]:
        """Authors, with the one whose ticket this process took last at the end."""
        return []

    def claim(self) -> "Ticket | None":
        """Take the next ticket, but only with a slot free to start on it at once. Authors of one rank take turns."""
        values = {"worker": self.pk, "queue": self.queue, "lease": LEASE, "served": self._served}
        for ticket in Ticket.objects.raw(CLAIM, values):
            author = vars(ticket)["author_id"]
            self._served[:] = [*(other for other in self._served if other != author), author]
            return ticket
        return None

    def claim_checkup(self) -> bool:
        """It is put off and not struck out, in case the answer is lost."""
        return bool(Worker.objects.filter(pk=self.pk, checkup_at__lte=Now()).update(checkup_at=Now() + CHECKUP_LEASE))


class TicketQuerySet(models.QuerySet["Ticket"]):
    def waiting(self) -> Self:
        return self.filter(models.Q(worker=None) | ~models.Q(worker__in=Worker.objects.online()))

    def needing(self, model: str) -> Self:
        """Those of the runs and drafts that may yet ask this model of a hub's workers, whatever they do now."""
        return self.filter(models.Q(run__model=model, run__lane="") | models.Q(draft__model=model))

    def issue(self, queue: str, *, run_id: int | None = None, draft_id: int | None = None) -> "Ticket":
        ticket = self.create(queue=queue, run_id=run_id, draft_id=draft_id)
        wake_workers(queue)
        return ticket

    def release(self, error: str) -> None:
        """Give up after a failure, for any worker to try again."""
        self.update(worker=None, error=error, due_at=Now() + RETRY_DELAY)


class Ticket(models.Model):
    """The next piece of work of a run or a draft. Only the holder of its latest attempt may store a result."""

    run = models.OneToOneField("Run", models.CASCADE, null=True, blank=True, related_name="ticket")
    draft = models.OneToOneField("Draft", models.CASCADE, null=True, blank=True, related_name="ticket")
    queue = models.CharField(max_length=255)
    worker = models.ForeignKey(Worker, models.SET_NULL, null=True, blank=True, related_name="tickets")
    attempt = models.PositiveSmallIntegerField(default=0)
    forgiven = models.PositiveSmallIntegerField(default=0, help_text="Attempts that a shutdown cut short.")
    due_at = models.DateTimeField(db_default=Now())
    error = models.TextField(blank=True, help_text="Why the last attempt failed.")

    objects = TicketQuerySet.as_manager()

    class Meta:
        ordering = ["id"]
        indexes = [models.Index(name="ticket_queue", fields=["queue"])]

    def __str__(self) -> str:
        return f"run {self.run_id}" if self.run_id else f"draft {self.draft_id}"

    @property
    def last_words(self) -> str:
        """Empty while it has attempts left."""
        cause = self.error or "Its worker died each time."
        return f"Gave up after {MAX_ATTEMPTS} attempts. {cause}" if self.attempt - self.forgiven > MAX_ATTEMPTS else ""

    def redeem(self) -> bool:
        """False if another attempt has overtaken this one."""
        redeemed, _ = Ticket.objects.filter(pk=self.pk, attempt=self.attempt).delete()
        wake_workers(self.queue)  # A slot is free.
        return bool(redeemed)

    @property
    def position(self) -> int:
        """About how many others go first. Those of one rank are counted by age, but take turns by author."""
        values: dict[str, Any] = {"ticket": self.pk, "queue": self.queue, "lease": LEASE}
        with connection.cursor() as cursor:
            row = cursor.execute(POSITION, values).fetchone()
        return int(row[0]) if row else 0


def wake_workers(queue: str = "") -> None:
    """Those of one queue, or all. Delivered when the transaction commits."""
    with connection.cursor() as cursor:
        cursor.execute("SELECT pg_notify(%s, %s)", [CHANNEL, queue])
