"""Build caches. The task runs in the kernel's process, so a cache belongs to the two together, on one toolchain."""

import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import torch
from msgspec.structs import replace

from apps.benchmarks.judge import usage
from apps.benchmarks.judge.verdict import Job
from kernelhub.runtime.toolchain import digest

KEPT, KEPT_BYTES = 500, 10 << 30


@contextmanager
def opened_for(root: Path, job: Job) -> Iterator[dict[str, Path]]:
    """A job's caches by role. Every verdict locks them in the same order, so no two can wait for each other."""
    texts = {"kernel": job.kernel} | ({} if job.incumbent is None else {"incumbent": job.incumbent})
    with ExitStack() as stack:
        paths = {
            text: stack.enter_context(opened(root, replace(job, kernel=text), "kernel"))
            for text in sorted(set(texts.values()), key=repr)
        }
        found = {role: paths[text] for role, text in texts.items()}
        if job.compile_baseline:
            found["compiled"] = stack.enter_context(opened(root, job, "compiled"))
        yield found


@contextmanager
def opened(root: Path, job: Job, role: str) -> Iterator[Path]:
    """The cache, for one verdict at a time."""
    text = job.kernel if role == "kernel" else None
    path = root / digest(role, job.task, text, torch.__version__, job.device == "cpu")
    root.mkdir(exist_ok=True)
    with path.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        path.mkdir(exist_ok=True)
        for parent, _, files in os.walk(path):
            if "lock" in files:  # torch would wait for ever for a build that was killed.
                os.unlink(f"{parent}/lock")
        yield path
        with suppress(OSError):  # A full disk is the time to prune, not to fail.
            os.pwrite(lock.fileno(), b"%-20d" % usage.stored({path}, KEPT_BYTES), 0)
    prune(root, KEPT, KEPT_BYTES)


def prune(root: Path, kept: int, room: int) -> None:
    """Remove all but the most recently used. A cache's lock file holds its size, and so dates its last use.

    It holds none while the cache is in use, after a power cut, and if the judge was closed as soon as it had answered.
    """
    with suppress(FileNotFoundError):  # Another arbiter is pruning too.
        for number, path in enumerate(sorted(root.glob("*.lock"), key=lambda path: -path.stat().st_mtime)):
            with path.open("rb") as lock, suppress(BlockingIOError):
                size = lock.read().strip()
                room -= int(size) if size.isdigit() else usage.stored({path.with_suffix("")}, KEPT_BYTES)
                if number >= kept or room < 0:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    shutil.rmtree(path.with_suffix(""), ignore_errors=True)
                    path.unlink()
