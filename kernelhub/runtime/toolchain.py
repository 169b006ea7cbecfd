"""Compiler settings and the build cache, shared by the quick build and the extension build."""

import hashlib
import os
import re
from pathlib import Path

import torch

CPP_FLAGS = ("-O3", "-march=native", "-fopenmp", "-fno-math-errno", "-fno-trapping-math")
# NVRTC has no standard headers, so these names are declared in the same way for both builds.
CUDA_PRELUDE = """\
typedef signed char int8_t; typedef short int16_t; typedef int int32_t; typedef long int64_t;
typedef unsigned char uint8_t; typedef unsigned short uint16_t; typedef unsigned uint32_t;
typedef unsigned long uint64_t; typedef unsigned long uintptr_t;
#ifdef __CUDACC_RTC__
#define INFINITY __int_as_float(0x7f800000)
#define NAN __int_as_float(0x7fffffff)
#endif
"""
CPP_PRELUDE = "#include <cstddef>\n#include <cstdint>\n"


class BuildError(RuntimeError):
    def __init__(self, log: str) -> None:
        lines = log.strip().splitlines()
        first = next((i for i, line in enumerate(lines) if re.search(r"\berror\b", line)), 0)
        super().__init__("\n".join(["The source does not compile:", *lines[first : first + 24]]))


def with_prelude(language: str, source: str) -> str:
    """Compilers then count lines from the start of the kernel's own source."""
    prelude, name = (CUDA_PRELUDE, "kernel.cu") if language == "cuda" else (CPP_PRELUDE, "kernel.cpp")
    return f'{prelude}#line 1 "{name}"\n{source}\n'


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
