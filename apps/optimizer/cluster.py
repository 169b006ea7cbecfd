"""One django-q cluster, run in a process that the supervisor forked."""

import importlib
import multiprocessing
import os
import uuid
from typing import Any

from django_q.cluster import Sentinel
from django_q.signals import post_execute

from apps.memory.content import storable
from apps.optimizer.broker import CHECKUP, LeasingBroker
from apps.optimizer.models import Ticket, Worker
from apps.optimizer.tasks import patiently


class Cluster(Sentinel):
    def reincarnate(self, process: multiprocessing.Process) -> None:
        """A process that dies may take a lock of the cluster's with it, so the whole cluster is started afresh."""
        os._exit(1)


def serve(worker: Worker) -> None:
    if worker.model:
        importlib.import_module("openai.resources.chat")  # Once, or the first call of each slot would take a second.
    post_execute.connect(_retry_failure)
    events = multiprocessing.Event(), multiprocessing.Event()
    cluster = Cluster(*events, uuid.uuid4(), LeasingBroker(worker.queue, worker), start=False)
    cluster.pool_size = worker.slots
    cluster.start()


def _retry_failure(task: dict[str, Any], **_: object) -> None:
    if task["success"]:
        return
    cause = storable(task["result"].partition(" : Traceback")[0])
    if task["func"] == CHECKUP:
        patiently(task["name"], lambda: Worker.objects.filter(pk=task["args"][0]).diagnose(cause))
    else:
        ticket, attempt, _device = task["args"]
        patiently(task["name"], lambda: Ticket.objects.filter(pk=ticket, attempt=attempt).release(cause))
