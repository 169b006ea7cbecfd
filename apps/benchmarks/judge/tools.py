"""Tries the compilers that a device's verdicts need. It runs in a sandbox, and so finds what a kernel would."""

import os
import shutil
import subprocess
import sysconfig

COMPILER = "Install a C++ compiler with OpenMP, such as Debian's g++, or name one in CXX."
HEADERS = "Install Python's headers, such as Debian's python3-dev: torch.compile and Triton need them."
NVCC = "Install nvcc, of the CUDA version that torch was built for. Put it on PATH, or set CUDA_HOME."


def lack(kind: str, _device: str) -> str:
    """What is missing, and how to get it. Empty if nothing is."""
    compiler = [os.environ.get("CXX", "c++"), "-fsyntax-only", "-fopenmp", "-xc++", "-"]
    trials = [
        (compiler, "#include <omp.h>", COMPILER),
        ([*compiler, f"-I{sysconfig.get_path('include')}"], "#include <patchlevel.h>", HEADERS),
    ]
    if kind == "cuda":
        home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")  # Where torch looks, in its order.
        nvcc = f"{home}/bin/nvcc" if home else shutil.which("nvcc") or "/usr/local/cuda/bin/nvcc"
        trials.append(([nvcc, "--version"], "", NVCC))
    for command, source, remedy in trials:
        try:
            done = subprocess.run(command, input=source, capture_output=True, text=True, errors="replace")
        except OSError as error:
            return f"{command[0]} cannot be run: {error.strerror}. {remedy}"
        if done.returncode:
            cause = done.stderr.strip().partition("\n")[0] or f"status {done.returncode}"
            return f"{command[0]} fails: {cause}. {remedy}"
    return ""
