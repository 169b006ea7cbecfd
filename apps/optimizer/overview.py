"""The state of the hub, as pages, the API and the metrics tell it."""

from collections import Counter
from datetime import timedelta
from typing import NamedTuple

from django.db.models import Count
from django.db.models.functions import Now

from apps.accounts.models import Role, User
from apps.benchmarks.models import Board, Device
from apps.memory.models import waiting_for
from apps.optimizer.models import Kind, Run, Status, StepStatus, Ticket, Worker, Writer
from apps.optimizer.models.queue import queue_name

MAX_AWAITED = 200


class Attention(NamedTuple):
    no_worker: bool
    awaited: list[int]
    failed: int
    proposals: int
    outdated: int


def attention_of(user: User) -> Attention:
    mine = Run.objects.visible_to(user).filter(author=user)
    awaited = mine.active().filter(steps__writer=Writer.AGENT, steps__status=StepStatus.WRITING)
    return Attention(
        no_worker=not Worker.objects.serving().shared().exclude(device=None).exists(),
        awaited=list(awaited.values_list("pk", flat=True)[:MAX_AWAITED]),
        failed=mine.filter(status=Status.FAILED, kind=Kind.SEARCH, finished_at__gt=Now() - timedelta(7)).count(),
        proposals=waiting_for(user) if user.has_role(Role.REVIEWER) else 0,
        outdated=Board.objects.visible_to(user).held().outdated().count(),
    )


class Queue(NamedTuple):
    device: Device | None  # None for an LLM's queue.
    name: str
    slots: int
    waiting: int


def queues() -> list[Queue]:
    waiting = dict(Ticket.objects.waiting().values_list("queue").annotate(size=Count("*")).order_by())
    slots = Counter[str]()
    for worker in Worker.objects.serving().select_related("device"):
        slots[worker.queue] += worker.slots
    prefix = queue_name(None)
    models = {
        *Worker.objects.model_names(),
        *(name.removeprefix(prefix) for name in waiting if name.startswith(prefix)),
    }
    named: list[tuple[Device | None, str, str]] = [(item, item.name, queue_name(item)) for item in Device.objects.all()]
    named += [(None, model, queue_name(None, model)) for model in sorted(models)]
    return [Queue(device, name, slots[queue], waiting.get(queue, 0)) for device, name, queue in named]


def default_device() -> Device | None:
    """One with a worker online if there is any, and a GPU before a CPU."""
    served = Device.objects.filter(pk__in=Worker.objects.serving().shared().values("device"))
    return served.first() or Device.objects.first()
