"""The door to the judge: a fork server that holds torch, so that the caller never has to."""

import contextlib
import os
import socket
import subprocess
import sys
import threading
from functools import cached_property
from pathlib import Path
from typing import Any, Self, TypeVar

import msgspec

from apps.benchmarks.judge import source, wire
from apps.benchmarks.judge.verdict import DeviceInfo, Job, Outcome, Verdict

T = TypeVar("T")
NICENESS = 12
LOG_BYTES = 1 << 20  # A longer log is emptied when a fork server starts.
TRIES = 3  # Code whose sandbox is killed this many times in a row brings that on itself, as by exhausting the memory.

# The fork server's memory and environment reach every sandbox, so nothing else is handed to it.
INHERITED = (
    *("PATH", "PYTHONPATH", "LD_LIBRARY_PATH", "CC", "CXX", "OMP_NUM_THREADS"),
    *("CUDA_HOME", "CUDA_PATH", "CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"),
)
SETTINGS = {
    # An idle OpenMP thread spins for milliseconds by default, and stalls any thread that wakes on its core. This many
    # spins, about 0.1 ms, still bridge the gap between one eager operator and the next.
    "GOMP_SPINCOUNT": "3000",
    "TORCHINDUCTOR_COMPILE_THREADS": "1",  # Its pool needs /dev/shm, which all of a user's processes share.
    "TORCHINDUCTOR_CPP_CACHE_PRECOMPILE_HEADERS": "0",  # They are kept in one folder for all, outside any cache.
    "TORCHINDUCTOR_VEC_ISA_OK": "1",  # Else each cold cache first compiles a trial for each of the CPU's vector sets.
}


class JudgeError(RuntimeError):
    """The judge could not do its work. This says nothing about the task or the kernel."""


class UnknownDevice(JudgeError):
    pass


class ScriptError(RuntimeError):
    """The function given to `Judge.execute` raised, died or broke a limit."""


class Judge:
    """Safe to share between threads, and with forked children. The fork server starts at first use.

    With `compilers` the server imports torch.export and torch.compile too, which takes seconds once and saves them in
    each sandbox that needs either.
    """

    def __init__(self, home: Path, *, compilers: bool = True) -> None:
        self.folder, self.compilers = home / "judge", compilers
        self._lock = threading.Lock()
        self._server: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def give_way(self) -> None:
        """From now on, verdicts get the cores that other work on this host leaves."""
        if self._server:
            os.setpriority(os.PRIO_PROCESS, self._server.pid, os.getpriority(os.PRIO_PROCESS, 0) + NICENESS)

    def close(self) -> None:
        with self._lock:
            if self._server:
                self._door.close()
                self._server.kill()
                self._server.wait()
                self._server = None

    @cached_property
    def devices(self) -> list[DeviceInfo]:
        """This host's GPUs, then its CPU. Raises JudgeError where no sandbox can be set up."""
        return self._ask(wire.ListDevices(), list[DeviceInfo])

    def resolve(self, name: str | None) -> str:
        """The id of the device that a person calls `name`; by default, of the best one."""
        if name == "cpu":
            return name
        ids = [device.id for device in self.devices]
        wanted = "cuda:0" if name == "cuda" else name or ids[0]
        if wanted not in ids:
            raise UnknownDevice(f"This host has no device {name!r}. It has: {', '.join(ids)}.")
        return wanted

    def lack(self, device: str) -> str:
        """Which compiler this device's verdicts miss, and how to get it. Empty if none."""
        kind = device.partition(":")[0]
        result = self._ask(wire.Execute("apps.benchmarks.judge.tools:lack", kind, "cpu", 120), wire.Executed)
        if result.error:
            raise JudgeError(result.error)
        return str(result.value)

    def evaluate(self, job: Job) -> Verdict:
        try:
            source.check_runnable(job.task)
        except source.SourceError as error:
            return Verdict(Outcome.TASK_ERROR, str(error))
        return self._ask(wire.Evaluate(job), Verdict)

    def execute(self, function: str, argument: Any, answer: type[T], *, device: str, timeout: float = 120.0) -> T:
        """Call `package.module:function` with plain data in a sandbox, and check its result against `answer`."""
        result = self._ask(wire.Execute(function, argument, device, timeout), wire.Executed)
        if result.error:
            raise ScriptError(result.error)
        try:
            return msgspec.convert(result.value, answer)
        except msgspec.ValidationError as error:
            raise ScriptError(f"{function} gave an unusable result: {error}") from error

    def _ask(self, request: wire.Request, answer: type[T]) -> T:
        for number in range(1, TRIES + 1):
            reply = self._exchange(msgspec.structs.replace(request, last_try=number == TRIES))
            if not reply.killed:
                break
        if reply.error:
            raise JudgeError(reply.error)
        return msgspec.msgpack.decode(reply.value, type=answer)

    def _exchange(self, request: wire.Request) -> wire.Reply:
        ours, theirs = socket.socketpair()
        try:
            with ours:
                with theirs, self._lock:
                    self._hand_over(theirs)
                wire.send(ours, request)
                reply: wire.Reply = wire.receive(ours, wire.Reply)
        except (EOFError, OSError) as error:
            log = (self.folder / "server.log").read_text(errors="replace")[-2000:]
            raise JudgeError(f"The judge stopped without an answer ({error}).\n{log}".strip()) from error
        return reply

    def _hand_over(self, connection: socket.socket) -> None:
        if self._server is not None:
            with contextlib.suppress(OSError):
                socket.send_fds(self._door, [b"."], [connection.fileno()])
                return
            self._door.close()
        self._start()
        socket.send_fds(self._door, [b"."], [connection.fileno()])

    def _start(self) -> None:
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._door, door = socket.socketpair()
        options = ["--compilers"] * self.compilers
        with door, open(self.folder / "server.log", "ab") as log:
            if log.tell() > LOG_BYTES:
                log.truncate(0)
            self._server = subprocess.Popen(
                [sys.executable, "-P", "-m", "apps.benchmarks.judge.server", *options],
                cwd=self.folder,
                env=_environment(),
                stdin=door.fileno(),
                stdout=log,
                stderr=log,
                start_new_session=True,
            )


def _environment() -> dict[str, str]:
    """The server works in a private folder, which a relative entry of PYTHONPATH would open to kernels."""
    inherited = {name: os.environ[name] for name in INHERITED if name in os.environ}
    entries = filter(os.path.isabs, inherited.get("PYTHONPATH", "").split(os.pathsep))
    return inherited | SETTINGS | {"PYTHONPATH": os.pathsep.join(entries)}
