"""Keeps forked processes alive, and leaves none behind however the supervisor itself ends."""

import ctypes
import logging
import multiprocessing
import os
import signal
import time
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.process import BaseProcess
from typing import Self

import psutil
from django.db import connections

log = logging.getLogger(__name__)

PR_SET_PDEATHSIG, PR_SET_NAME = 1, 15
RESTART_SECONDS = 1.0
LIBC = ctypes.CDLL(None)

# Called in the supervisor before each start. What it returns is run in the new process.
Launcher = Callable[[], Callable[[], None]]


@dataclass
class Child:
    name: str
    launcher: Launcher
    process: BaseProcess
    started: float


class Supervisor:
    def __init__(self) -> None:
        self.children: list[Child] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        """Work is stored in transactions and taken up again, so nothing needs a gentler end than SIGKILL."""
        roots = [psutil.Process(child.process.pid) for child in self.children if child.process.is_alive()]
        descendants = [process for root in roots for process in root.children(recursive=True)]
        for child in self.children:
            child.process.kill()
            child.process.join()
        deadline = time.monotonic() + 5
        while any(map(is_alive, descendants)) and time.monotonic() < deadline:
            time.sleep(0.01)

    def add(self, name: str, launcher: Launcher) -> None:
        self.children.append(Child(name, launcher, _fork(name, launcher()), time.monotonic()))

    def remove(self, name: str) -> None:
        child = next(child for child in self.children if child.name == name)
        self.children.remove(child)
        child.process.kill()
        child.process.join()

    def revive(self) -> None:
        for child in self.children:
            if not child.process.is_alive() and time.monotonic() > child.started + RESTART_SECONDS:
                log.warning(
                    "The process for %s ended with status %s. Starting it again.", child.name, child.process.exitcode
                )
                child.process, child.started = _fork(child.name, child.launcher()), time.monotonic()


def is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _fork(name: str, target: Callable[[], None]) -> BaseProcess:
    connections.close_all()
    process = multiprocessing.get_context("fork").Process(target=_enter, args=(name, target, os.getpid()))
    process.start()
    return process


def _enter(name: str, target: Callable[[], None], supervisor: int) -> None:
    """Leave the terminal's signals to the supervisor, and tie every later fork's life to its parent's."""
    os.setsid()
    LIBC.prctl(PR_SET_NAME, f"hub {name}".encode())  # For ps and top.
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
        signal.signal(number, signal.SIG_DFL)
    forker = [supervisor]

    def die_with_parent() -> None:
        LIBC.prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != forker[0]:
            os._exit(1)

    def remember() -> None:
        forker[0] = os.getpid()

    die_with_parent()
    os.register_at_fork(before=remember, after_in_child=die_with_parent)
    target()
