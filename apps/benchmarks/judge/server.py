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

from apps.benchmarks.judge import arbiter, caches, nursery, sandbox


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


if __name__ == "__main__":
    entrance = socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.environ["PATH"] = f"{Path(sys.executable).parent}:{os.environ.get('PATH', os.defpath)}"
    if "--compilers" in sys.argv:
        _import_compilers()
    nursery.clear_abandoned(Path.cwd())
    with contextlib.suppress(OSError):  # A judge that answers once is closed before it can prune.
        caches.prune(Path("builds"), caches.KEPT, caches.KEPT_BYTES)
    serve(entrance)
    os._exit(0)
