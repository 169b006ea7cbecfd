"""The fork server. It imports torch once and never computes, since children of a process that has would hang."""

import contextlib
import gc
import importlib
import os
import signal
import socket
import sys
import traceback
from pathlib import Path
from unittest.mock import patch

import psutil
import torch

from apps.benchmarks.judge import arbiter, sandbox

INDUCTOR = ("compile_fx", "scheduler", "select_algorithm", "codegen.triton", "runtime.triton_heuristics")


def serve(door: socket.socket) -> None:
    """Fork an arbiter for each connection that arrives through the door, until the door closes."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    gc.freeze()
    with contextlib.suppress(ConnectionResetError):
        while descriptors := socket.recv_fds(door, 1, 1)[1]:
            with socket.socket(fileno=descriptors[0]) as client:
                if os.fork() == 0:
                    door.close()
                    _arbitrate(client)


def _arbitrate(client: socket.socket) -> None:
    try:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        sandbox.libc.prctl(sandbox.PR_SET_PDEATHSIG, signal.SIGKILL)
        arbiter.answer(client, Path.cwd())
    except Exception:  # noqa: BLE001
        traceback.print_exc()
    finally:
        os._exit(0)


def _import_compilers() -> None:
    with patch.dict(os.environ, PYTORCH_NVML_BASED_CUDA_CHECK="1"):  # Asking CUDA itself would start it.
        for name in ("torch._dynamo", "torch.export._trace"):
            importlib.import_module(name)


def _import_inductor() -> bool:
    """Spares each cold torch.compile these imports and the hashing of torch and Triton. False if it spoils forking."""
    process = psutil.Process()
    threads = process.num_threads()
    with patch.dict(os.environ, PYTORCH_NVML_BASED_CUDA_CHECK="1"):
        try:
            for name in INDUCTOR:
                importlib.import_module(f"torch._inductor.{name}")
            importlib.import_module("torch._inductor.codecache").torch_key()
            importlib.import_module("torch._inductor.runtime.triton_compat").triton_key()
        except (ImportError, AttributeError, RuntimeError):
            traceback.print_exc()
            return False
    has_driver = any("nvidia-uvm" in os.path.realpath(path) for path in Path("/proc/self/fd").iterdir())
    return not (has_driver or torch.cuda.is_initialized() or process.num_threads() > threads)


if __name__ == "__main__":
    os.environ["PATH"] = f"{Path(sys.executable).parent}:{os.environ.get('PATH', os.defpath)}"
    if "--compilers" in sys.argv:
        _import_compilers()
    if "--inductor" in sys.argv and not _import_inductor():
        print("Inductor cannot be imported ahead of a fork here. Starting again without it.", flush=True)
        os.execv(sys.executable, [word for word in sys.orig_argv if word != "--inductor"])
    entrance = socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    serve(entrance)
    os._exit(0)
