"""Starts sandboxed processes for an arbiter, and clears them away however the arbiter ends.

A process that has started CUDA or OpenMP cannot fork a working child, and one that has drawn seeds must not. So the
nursery is forked before the arbiter does either.
"""

import contextlib
import os
import shlex
import shutil
import signal
import socket
import tempfile
import time
import traceback
from pathlib import Path
from typing import NoReturn

import msgspec
from msgspec import Struct

from apps.benchmarks.judge import guest, sandbox

ABANDONED_SECONDS = 86400


def clear_abandoned(folder: Path) -> None:
    """A nursery that was killed, as by a power cut, leaves its folder. Other judges' may be in use."""
    for scratch in folder.glob("scratch/*"):
        with contextlib.suppress(FileNotFoundError):
            if time.time() - scratch.stat().st_mtime > ABANDONED_SECONDS:
                shutil.rmtree(scratch, ignore_errors=True)


class Order(Struct):
    scratch: str
    cache: str
    gpu: str  # As CUDA_VISIBLE_DEVICES names it. Empty for the CPU.
    extension: bool
    file_size: int


class Nursery:
    def __init__(self, folder: Path, client: socket.socket) -> None:
        (folder / "scratch").mkdir(exist_ok=True)
        self.scratch = Path(tempfile.mkdtemp(dir=folder / "scratch"))
        sandbox.libc.prctl(sandbox.PR_SET_CHILD_SUBREAPER, 1)
        self._orders, orders = socket.socketpair(type=socket.SOCK_SEQPACKET)
        if os.fork() == 0:
            client.close()
            self._orders.close()
            _serve(orders, self.scratch)
        orders.close()

    def start(self, order: Order) -> tuple[int, socket.socket]:
        """A new guest's process id and channel. It is the caller's child, and leads a process group."""
        ours, theirs = socket.socketpair()
        with theirs:
            socket.send_fds(self._orders, [msgspec.msgpack.encode(order)], [theirs.fileno()])
        return int(self._orders.recv(32)), ours


def _serve(orders: socket.socket, scratch: Path) -> NoReturn:
    groups = []
    try:
        os.setsid()
        while (request := socket.recv_fds(orders, 1 << 16, 1))[0]:
            with socket.socket(fileno=request[1][0]) as channel:
                groups.append(_spawn(msgspec.msgpack.decode(request[0], type=Order), channel, orders))
            orders.send(str(groups[-1]).encode())
    finally:
        for group in groups:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(group, signal.SIGKILL)
        for _ in range(20):  # A dying process may still be writing.
            shutil.rmtree(scratch, ignore_errors=True)
            if not scratch.exists():
                break
            time.sleep(0.1)
        os._exit(0)


def _spawn(order: Order, channel: socket.socket, orders: socket.socket) -> int:
    """Fork twice, so that the guest is orphaned and falls to the arbiter."""
    reader, writer = os.pipe()
    if (parent := os.fork()) == 0:
        try:
            if os.fork() == 0:
                os.setsid()
                os.write(writer, str(os.getpid()).encode())
                os.close(reader)
                os.close(writer)
                orders.close()
                _become_guest(order, channel)
        except Exception:  # noqa: BLE001
            traceback.print_exc()
        finally:
            os._exit(0)
    os.close(writer)
    os.waitpid(parent, 0)
    with open(reader, "rb") as pipe:
        return int(pipe.read())


def _become_guest(order: Order, channel: socket.socket) -> None:
    scratch, cache = Path(order.scratch), Path(order.cache)
    os.chdir(scratch)
    log = os.open(f"{scratch}.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.close(log)
    inductor = str(cache / "inductor")
    if shlex.quote(inductor) != inductor:  # Inductor puts this path into a command unquoted.
        os.makedirs(inductor, exist_ok=True)
        inductor = f"/proc/{os.getpid()}/fd/{os.open(inductor, os.O_PATH)}"
    os.environ.update(
        HOME=str(scratch),
        TMPDIR=str(scratch),
        USER="kernel",
        XDG_CACHE_HOME=str(cache),
        TORCH_EXTENSIONS_DIR=str(cache / "extensions"),
        TORCHINDUCTOR_CACHE_DIR=inductor,
        TRITON_CACHE_DIR=str(cache / "triton"),
        CUDA_VISIBLE_DEVICES=order.gpu,
        KERNELHUB_BUILD="extension" if order.extension else "quick",
    )
    tempfile.tempdir = None
    sandbox.confine([scratch, cache], gpu=bool(order.gpu), file_size=order.file_size)
    guest.serve(channel, "cuda" if order.gpu else "cpu")
