"""The processes of one host: a django-q cluster for each device, one for calls to the LLM, and the web server."""

import fcntl
import logging
import os
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from django.conf import settings
from django.contrib.sessions.backends.db import SessionStore
from django.db import InterfaceError, OperationalError, connection

from apps.benchmarks.judge.client import JudgeError
from apps.benchmarks.judge.verdict import DeviceInfo
from apps.benchmarks.models import Device
from apps.optimizer import cluster, llm
from apps.optimizer.models import LanguageModel, Run, Ticket, Worker
from apps.optimizer.tasks import judge
from kernelhub import hub, postgres
from kernelhub.supervisor import Supervisor

log = logging.getLogger(__name__)

LLM_SLOTS = 8
CLUSTER_CONNECTIONS = 2  # Beside one for each slot.
KEPT_CONNECTIONS = 20
SWEEP_SECONDS = 5.0
HUB_LOCK = "hub.lock"


class Host:
    def __init__(self, supervisor: Supervisor, lane: str) -> None:
        self.supervisor, self.lane = supervisor, lane
        self.workers: dict[str, Worker] = {}
        self.next_sweep = 0.0
        self.spare_at_start = hub.spare_connections()
        self.unserved: set[str] = set()

    def shortfall(self, clusters: list[int]) -> str:
        """Empty if clusters with these slots leave connections for pages and backups. Ours may not have theirs yet."""
        promised = sum(worker.slots + CLUSTER_CONNECTIONS for worker in self.workers.values())
        spare = max(min(self.spare_at_start - promised, hub.spare_connections()) - KEPT_CONNECTIONS, 0)
        if (needed := sum(slots + CLUSTER_CONNECTIONS for slots in clusters)) <= spare:
            return ""
        return f"need {needed} connections, and the database can spare {spare}. Use one with a higher max_connections"

    def serve_device(self, info: DeviceInfo, slots: int | None = None) -> Device:
        device = Device.objects.register(info)
        self._serve(info.id, device=device, local_id=info.id, slots=slots or default_slots(info))
        return device

    def serve_llm(self, slots: int = LLM_SLOTS, model: str = "") -> None:
        """The model that an admin gave this name; by default the environment's, if there is one."""
        if model and model != settings.LLM_MODEL:
            self._serve(f"llm {model}", model=model, slots=slots)
        elif settings.LLM_MODEL:
            self._serve("llm", model=settings.LLM_MODEL, endpoint=llm.endpoint(), slots=slots)

    def tend(self) -> None:
        """Start again whatever has died, the embedded database included. To be called several times a second."""
        with outlasting_the_database():
            self.supervisor.revive()
            if time.monotonic() > self.next_sweep:
                self.next_sweep = time.monotonic() + SWEEP_SECONDS
                Run.objects.cancel_abandoned()
                Worker.objects.forget_old()
                if not self.lane:
                    SessionStore.clear_expired()
                    self._follow_models()

    def _follow_models(self) -> None:
        """Serve those that admins have added. The runs of one that was removed are served until each has been told."""
        wanted = set(LanguageModel.objects.served_here())
        for name, worker in list(self.workers.items()):
            if worker.device or worker.endpoint or worker.model in wanted:
                wanted.discard(worker.model)
                continue
            is_elsewhere = LanguageModel.objects.filter(name=worker.model).exists()
            if not (worker.tickets if is_elsewhere else Ticket.objects.needing(worker.model)).exists():
                self.supervisor.remove(name)
                Worker.objects.filter(pk=self.workers.pop(name).pk).retire()
        for model in sorted(wanted):
            if not (shortfall := self.shortfall([LLM_SLOTS])):
                self.serve_llm(model=model)
            elif model not in self.unserved:
                self.unserved.add(model)
                log.error("The workers of %r %s, or remove a model.", model, shortfall)

    def _serve(self, name: str, **fields: Any) -> None:
        self.supervisor.add(name, partial(self._register, name, fields))

    def _register(self, name: str, fields: dict[str, Any]) -> Callable[[], None]:
        """Each life of a cluster has a row of its own. Deleting the last one frees its tickets at once."""
        earlier = self.workers.get(name)
        self.workers[name] = worker = Worker.objects.create(host=socket.gethostname(), lane=self.lane, **fields)
        if earlier:
            earlier.delete()
        return partial(cluster.serve, worker)


@contextmanager
def running(lane: str = "") -> Iterator[Host]:
    """With no lane, this is a hub: its workers take anyone's runs."""
    host = Host(Supervisor(), lane)
    with open(settings.HOME / HUB_LOCK, "w") as lock:
        if not lane:
            fcntl.flock(lock, fcntl.LOCK_SH)
        try:
            with judge(), host.supervisor:
                yield host
        finally:
            connection.close()  # An interrupt may have cut a query short.
            with suppress(OperationalError):
                Worker.objects.filter(pk__in=[worker.pk for worker in host.workers.values()]).retire()


def hub_is_running() -> bool:
    """On this home. Its workers' rows cannot tell, as they outlast a hub that was killed."""
    with open(settings.HOME / HUB_LOCK, "w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def hub_workers() -> list[Worker]:
    """GPUs first."""
    here = Worker.objects.serving().shared().filter(host=socket.gethostname()).select_related("device")
    return list(here.order_by("-device__kind", "local_id")) if hub_is_running() else []


def require_compilers(info: DeviceInfo) -> None:
    """Without them every kernel would be blamed, and memory would learn from that."""
    if lack := judge().lack(info.id):
        raise JudgeError(f"{info.id} cannot be served. {lack}")


def default_slots(info: DeviceInfo) -> int:
    """Compiling takes a core or more and timing takes turns, so several runs share a device where cores allow."""
    cores = len(os.sched_getaffinity(0))
    gpus = sum(device.kind == "cuda" for device in judge().devices)
    return max(1, min(4, cores // (2 * gpus) if info.kind == "cuda" else cores // 8))


@contextmanager
def outlasting_the_database() -> Iterator[None]:
    try:
        yield
    except (OperationalError, InterfaceError) as error:
        log.warning("Waiting for the database: %s", str(error).partition("\n")[0])
        connection.close()
        time.sleep(1)
        if hub.is_embedded():
            try:
                with postgres.running(settings.HOME):
                    pass
            except (OSError, postgres.PostgresError) as failure:
                log.warning("%s", failure)
