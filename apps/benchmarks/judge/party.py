"""The arbiter's hold on its sandboxed processes. A party is stopped except while it owes an answer."""

import contextlib
import os
import select
import signal
import socket
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import msgspec

from apps.benchmarks.judge import sandbox, usage, wire
from apps.benchmarks.judge.faults import Crowded, Fault, Killed, Unavailable
from apps.benchmarks.judge.gate import Gate
from apps.benchmarks.judge.nursery import Nursery, Order
from apps.benchmarks.judge.remote import Remote
from apps.benchmarks.judge.verdict import Limits
from kernelhub.runtime.toolchain import first_errors

PATROL_SECONDS = 0.1
STOP_SECONDS = 5.0
DYING_SECONDS = 2.0
MAX_REASON = 4000


class Host:
    """What the parties to one verdict have in common."""

    def __init__(self, nursery: Nursery, client: socket.socket, gate: Gate, gpu: str, limits: Limits) -> None:
        self.nursery, self.client, self.gate, self.gpu, self.limits = nursery, client, gate, gpu, limits
        self.parties: list[Party] = []
        self.forgives = False  # Whether a killed party means another try, rather than a fault of its code.
        self._patrolled = time.monotonic()

    def patrol(self) -> None:
        """Look for broken limits, and pause while another verdict is timed."""
        if time.monotonic() - self._patrolled < PATROL_SECONDS:
            return
        if select.select([self.client], [], [], 0)[0]:
            raise Unavailable("Nobody is waiting for the verdict.")
        for party in list(self.parties):
            party.inspect()
        if self.gate.clock.is_wanted():
            self.pause(self.gate.give_way)
        self._patrolled = time.monotonic()

    def pause(self, wait: Callable[[], None]) -> None:
        """Stop the parties, and their time limits, while `wait` blocks."""
        busy, start = [party for party in self.parties if party.deadline], time.monotonic()
        for party in busy:
            party.signal(signal.SIGSTOP)
        wait()
        for party in busy:
            party.deadline += time.monotonic() - start
            party.signal(signal.SIGCONT)

    def dismiss(self) -> None:
        for party in list(self.parties):
            party.close()


class Party:
    def __init__(
        self, host: Host, name: str, fault: type[Fault], cache: Path | None = None, *, extension: bool = False
    ) -> None:
        self.host, self.name, self.fault = host, name, fault
        scratch = Path(tempfile.mkdtemp(dir=host.nursery.scratch))
        self.folders, self.log = {scratch, cache or scratch}, Path(f"{scratch}.log")
        order = Order(str(scratch), str(cache or scratch), host.gpu, extension, 2 * host.limits.disk)
        self.pid, self.channel = host.nursery.start(order)
        self.channel.settimeout(STOP_SECONDS)
        self.memory = Remote(self.pid)
        self.deadline = 0.0  # Zero while no answer is owed.
        self._seconds = 0.0
        self._excess = ""
        self._has_run = False
        host.parties.append(self)

    def ask(self, request: str, answer: Any = None, *, seconds: float, **arguments: Any) -> Any:
        self.host.patrol()
        self.send(request, seconds=seconds, **arguments)
        return self.receive(answer)

    def send(self, request: str, *, seconds: float, **arguments: Any) -> None:
        if self._has_run and self._changed(os.WSTOPPED | os.WCONTINUED):
            self.fail("ran while it was meant to be stopped")
        self.deadline, self._seconds, self._has_run = time.monotonic() + seconds, seconds, True
        self.signal(signal.SIGCONT)
        try:
            wire.send(self.channel, (request, arguments))
        except OSError:
            self._died()

    def receive(self, answer: Any = None) -> Any:
        value = self.listen(answer)
        self.stop()
        return value

    def listen(self, answer: Any) -> Any:
        """The answer, with the party still running."""
        try:
            reply = msgspec.msgpack.decode(self._read(), type=wire.Reply)
            if not reply.error:
                return msgspec.msgpack.decode(reply.value, type=answer)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            self.fail(f"interfered with the judge's channel ({error})")
        if "Error building extension" in reply.error:  # With verbose=True, torch prints the errors instead.
            output = reply.error + "\n" + self.log.read_text(errors="replace")
            self.fail(f"does not compile:\n{first_errors(output)}")
        self.fail(reply.error, crowded=bool(self.host.gpu) and reply.out_of_memory)

    def inspect(self) -> None:
        """The fault is raised when this party is next waited for, and so is never taken for another's."""
        if excess := usage.excess(self.pid, self.folders, self.log, self.host.limits):
            self._excess = self._excess or excess
            self.signal(signal.SIGKILL)

    def check_limits(self) -> None:
        self.inspect()
        if self._excess:
            self._died()

    def check_alive(self) -> None:
        """A process that is being killed loses its memory a moment before it is seen to have ended."""
        if self._end(DYING_SECONDS):
            self._died()

    @property
    def is_open(self) -> bool:
        return self in self.host.parties

    def fail(self, what: str, *, crowded: bool = False) -> NoReturn:
        self.close()
        fault = self.fault(
            f"The {self.name} {what}"[:MAX_REASON].replace("\0", "").rstrip(".") + "." * ("\n" not in what)
        )
        raise Crowded(fault) if crowded else fault

    def signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, number)

    def close(self) -> None:
        """The process stays a zombie, so that its id cannot pass to a stranger while the nursery may signal it."""
        if self.is_open:
            self.host.parties.remove(self)
            self.memory.release()
            self.signal(signal.SIGKILL)
            self.channel.close()
            os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOWAIT)

    def _changed(self, events: int) -> "os.waitid_result | None":
        with contextlib.suppress(ChildProcessError):
            return os.waitid(os.P_PID, self.pid, events | os.WNOHANG)
        return None

    def _read(self) -> bytes:
        received = bytearray()
        while (body := wire.unframe(received)) is None:
            if received:
                self._supervise()
            while not select.select([self.channel], [], [], PATROL_SECONDS)[0]:
                self._supervise()
            try:
                piece = self.channel.recv(1 << 16)
            except ConnectionResetError:
                piece = b""
            received += piece or self._died()
        return body

    def _supervise(self) -> None:
        if self._changed(os.WEXITED | os.WNOWAIT):
            self._died()
        if time.monotonic() > self.deadline:
            self.fail(f"did not finish within {self._seconds:g} s")
        self.host.patrol()

    def stop(self) -> None:
        if not self.deadline:
            return
        self.signal(signal.SIGSTOP)
        self.deadline, patience = 0.0, time.monotonic() + STOP_SECONDS
        while not self._changed(os.WSTOPPED):
            if self._changed(os.WEXITED | os.WNOWAIT):
                self._died()
            if time.monotonic() > patience:
                self.fail("could not be stopped after it had answered")
            os.sched_yield()

    def _end(self, seconds: float) -> "os.waitid_result | None":
        patience = time.monotonic() + seconds
        while not (end := self._changed(os.WEXITED | os.WNOWAIT)) and time.monotonic() < patience:
            time.sleep(0.005)
        return end

    def _died(self) -> NoReturn:
        end = self._end(STOP_SECONDS)
        if self._excess:
            self.fail(f"{self._excess}, which is the limit")
        if end is None:
            self.fail("closed the judge's channel")
        how = f"exited with status {end.si_status}"
        if end.si_code != os.CLD_EXITED:
            if end.si_status in sandbox.OUTSIDE_SIGNALS and self.is_open and self.host.forgives:
                raise Killed
            how = f"was ended by signal {end.si_status} ({signal.strsignal(end.si_status)})"
            how = "tried to kill itself" if end.si_status == signal.SIGSYS else how
        output = self.log.read_bytes()[-600:].decode(errors="replace").strip() if self.log.exists() else ""
        self.fail(f"{how} before it answered" + (f". Its last output:\n{output}" if output else ""))
