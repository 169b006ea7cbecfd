"""Holds a sandbox's process group to its limits, which neither Landlock nor seccomp can do."""

import contextlib
import os
import stat
from collections.abc import Iterator
from pathlib import Path

import psutil

from apps.benchmarks.judge.verdict import Limits


def excess(group: int, folders: set[Path], log: Path, limits: Limits) -> str:
    """What the group has used too much of, if anything."""
    members = list(_members(group))
    if len(members) > limits.processes:
        return f"started more than {limits.processes} processes"
    if log.exists() and log.stat().st_size > limits.output:
        return f"printed more than {size(limits.output)}"
    memory = threads = 0
    disk = stored(folders, limits.disk)
    for pid in members:
        with contextlib.suppress(psutil.NoSuchProcess, FileNotFoundError, ProcessLookupError):
            try:
                process = psutil.Process(pid)
                memory += process.memory_info().rss
                threads += process.num_threads()
                disk += _unlinked(pid)
            except (psutil.AccessDenied, PermissionError):
                continue
    if memory > (allowed := limits.memory or psutil.virtual_memory().total // 2):
        return f"used more than {size(allowed)} of host memory"
    if threads > limits.threads:
        return f"started more than {limits.threads} threads"
    return f"wrote more than {size(limits.disk)} to disk" if disk > limits.disk else ""


def size(count: float) -> str:
    return f"{count / 2**30:.4g} GiB" if count >= 2**30 else f"{count / 2**20:.4g} MiB"


def _members(group: int) -> Iterator[int]:
    for pid in psutil.pids():
        with contextlib.suppress(ProcessLookupError):
            if os.getpgid(pid) == group:
                yield pid


def stored(folders: set[Path], enough: int) -> int:
    total = 0
    for folder in folders:
        for parent, children, files in os.walk(folder):
            for name in children + files:
                with contextlib.suppress(OSError):
                    total += max(os.lstat(f"{parent}/{name}").st_blocks * 512, 1 << 16)  # Inodes run out too.
            if total > enough:
                break
    return total


def _unlinked(pid: int) -> int:
    """Bytes in files that are open but have no name."""
    total = 0
    for entry in os.listdir(f"/proc/{pid}/fd"):
        with contextlib.suppress(FileNotFoundError):
            status = os.stat(f"/proc/{pid}/fd/{entry}")
            total += status.st_blocks * 512 if stat.S_ISREG(status.st_mode) and not status.st_nlink else 0
    return total
