"""One django-q cluster, run in a process that the supervisor forked."""

import gc
import multiprocessing
import os
import uuid
from contextlib import suppress
from typing import Any

from django.db import DatabaseError
from django_q.cluster import Sentinel
from django_q.signals import post_execute, post_spawn

from apps.memory.content import storable
from apps.optimizer import llm
from apps.optimizer.broker import CHECKUP, LeasingBroker
from apps.optimizer.models import LanguageModel, Run, Step, Ticket, Worker
from apps.optimizer.tasks import patiently


class Cluster(Sentinel):
    def reincarnate(self, process: multiprocessing.Process) -> None:
        """A process that dies may take a lock of the cluster's with it, so the whole cluster is started afresh."""
        os._exit(1)


def serve(worker: Worker) -> None:
    if worker.model:
        with suppress(llm.Refused):  # Once, before the slots are forked.
            llm.warm_up(LanguageModel.objects.provider(worker.model))
    gc.freeze()  # A collection would otherwise walk, and so copy, all that a fork inherits.
    post_execute.connect(_retry_failure)
    post_spawn.connect(_warm_slot)
    events = multiprocessing.Event(), multiprocessing.Event()
    cluster = Cluster(*events, uuid.uuid4(), LeasingBroker(worker.queue, worker), start=False)
    cluster.pool_size = worker.slots
    cluster.start()


def _warm_slot(**_: object) -> None:
    """A new process's first queries are slow: it connects, and copies each page of its parent's that it touches."""
    with suppress(DatabaseError):
        for model in (Ticket, Run, Step):
            model.objects.select_related().order_by("pk").first()


def _retry_failure(task: dict[str, Any], **_: object) -> None:
    if task["success"]:
        return
    cause = storable(task["result"].partition(" : Traceback")[0])
    if task["func"] == CHECKUP:
        patiently(task["name"], lambda: Worker.objects.filter(pk=task["args"][0]).diagnose(cause))
    else:
        ticket, attempt, _device = task["args"]
        patiently(task["name"], lambda: Ticket.objects.filter(pk=ticket, attempt=attempt).release(cause))
