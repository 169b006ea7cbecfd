"""The process that answers one request. It holds the seeds, the comparison and the clock, and runs no user code."""

import os
import socket
import traceback
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import torch

from apps.benchmarks.judge import caches, devices, sandbox, wire
from apps.benchmarks.judge.faults import Crowded, Fault, Killed, Unavailable
from apps.benchmarks.judge.gate import Gate
from apps.benchmarks.judge.layout import Layout
from apps.benchmarks.judge.nursery import Nursery
from apps.benchmarks.judge.party import Host, Party
from apps.benchmarks.judge.remote import Unreadable
from apps.benchmarks.judge.trial import Trial
from apps.benchmarks.judge.verdict import DeviceInfo, Limits


def answer(client: socket.socket, folder: Path) -> None:
    nursery = Nursery(folder, client)
    request = wire.receive(client, wire.Request)
    with ExitStack() as cleanup:  # After the reply: freeing a GPU takes a moment that the client need not wait for.
        try:
            sandbox.check(folder)
            reply = wire.reply(Arbiter(nursery, client, folder, cleanup).answer(request))
        except Killed:
            reply = wire.Reply(killed=True)
        except Unavailable as error:
            reply = wire.Reply(error=str(error))
        except Exception:  # noqa: BLE001
            reply = wire.Reply(error=f"The judge failed:\n{traceback.format_exc()}")
        wire.send(client, reply)


class Arbiter:
    def __init__(self, nursery: Nursery, client: socket.socket, folder: Path, cleanup: ExitStack) -> None:
        self.nursery, self.client, self.folder, self.cleanup = nursery, client, folder, cleanup

    def answer(self, request: wire.Request) -> object:
        self.forgives = not request.last_try
        if isinstance(request, wire.Execute):
            return self._execute(request)
        if isinstance(request, wire.ListDevices):
            return self._devices()
        job = request.job
        folders = self.cleanup.enter_context(caches.opened_for(self.folder / "builds", job))
        return Trial(self._host(job.device, job.limits), job, self.folder, folders).run()

    def _devices(self) -> list[DeviceInfo]:
        found = [devices.gpu(index, f"cuda:{index}") for index in range(torch.cuda.device_count())]
        try:
            party = Party(self._host("cpu", Limits()), "first sandbox", Fault)
            block = party.ask("show", Layout, seconds=60).blocks[0]
            party.memory.write(block, party.memory.read(block))
        except Fault as error:
            raise Unavailable(f"No sandbox can be set up: {error}") from error
        except Unreadable as error:
            raise Unavailable(
                f"No sandbox can be set up: it needs process_vm_readv and process_vm_writev ({error}). "
                "Docker before version 23 forbids them, and so does a kernel.yama.ptrace_scope above 1."
            ) from error
        return [*found, devices.cpu()]

    def _execute(self, request: wire.Execute) -> wire.Executed:
        host = self._host(request.device, Limits())

        def attempt() -> wire.Executed:
            arguments = {"function": request.function, "argument": request.argument}
            party = Party(host, "script", Fault)
            return wire.Executed(party.ask("execute", Any, seconds=request.timeout, **arguments))

        try:
            with suppress(Crowded):
                return attempt()
            host.gate.take_memory()
            return attempt()
        except Crowded as crowded:
            return wire.Executed(error=str(crowded.fault))
        except Fault as fault:
            return wire.Executed(error=str(fault))

    def _host(self, device: str, limits: Limits) -> Host:
        gpu = os.environ["CUDA_VISIBLE_DEVICES"] = devices.visible_name(device)
        host = Host(self.nursery, self.client, Gate(self.folder, f"gpu-{gpu}" if gpu else "cpu"), gpu, limits)
        host.forgives = self.forgives
        self.cleanup.callback(host.dismiss)
        return host
