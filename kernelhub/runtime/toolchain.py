"""Compiler settings and the build cache, shared by the quick build and the extension build."""

import fcntl
import hashlib
import os
import re
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

CPP_FLAGS = ("-O3", "-march=native", "-fopenmp", "-fno-math-errno", "-fno-trapping-math")


class BuildError(RuntimeError):
    def __init__(self, log: str) -> None:
        super().__init__(f"The source does not compile:\n{first_errors(log)}")


def first_errors(log: str) -> str:
    lines = log.strip().splitlines()
    first = next((i for i, line in enumerate(lines) if re.search(r"\berror\b[^:]{0,12}:", line)), 0)
    return "\n".join(line[-300:] for line in lines[first : first + 24])


def with_prelude(language: str, source: str) -> str:
    """For nvcc and the C++ compiler, which then count lines from the start of the kernel's own source."""
    name = "kernel.cu" if language == "cuda" else "kernel.cpp"
    return f'#include <cstddef>\n#include <cstdint>\n#line 1 "{name}"\n{source}\n'


def cuda_architecture() -> str:
    """Such as "90a". A host with no GPU can still compile, for Hopper."""
    major, minor = torch.cuda.get_device_capability() if torch.cuda.is_available() else (9, 0)
    return f"{major}{minor}{'a' if major >= 9 else ''}"


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:24]


def build_folder(*content: object) -> Path:
    root = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
    folder = root / "kernelhub" / digest(torch.__version__, torch.backends.cpu.get_cpu_capability(), *content)
    folder.mkdir(parents=True, exist_ok=True)
    return folder


@contextmanager
def building(folder: Path) -> Iterator[Path]:
    """For one process at a time, and with the ninja that pip installed, whose environment may not be activated."""
    path = os.environ.get("PATH", os.defpath)
    with (folder / "building").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        (folder / "lock").unlink(missing_ok=True)  # torch would wait for ever for a build that was killed.
        os.environ["PATH"] = f"{path}{os.pathsep}{sysconfig.get_path('scripts')}"
        try:
            yield folder
        finally:
            os.environ["PATH"] = path
