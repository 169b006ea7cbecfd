"""Compiles device code with NVRTC, and makes up for its lack of standard headers so that it agrees with nvcc."""

import re
from typing import Any

from .toolchain import BuildError

PRELUDE = """\
typedef signed char int8_t; typedef short int16_t; typedef int int32_t; typedef long kernelhub_int64;
typedef unsigned char uint8_t; typedef unsigned short uint16_t; typedef unsigned uint32_t;
typedef unsigned long kernelhub_uint64;
#define INFINITY __int_as_float(0x7f800000)
#define NAN __int_as_float(0x7fffffff)
#define FLT_MAX 3.402823466e+38f
#define FLT_MIN 1.175494351e-38f
#define FLT_EPSILON 1.192092896e-07f
#define M_PI 3.14159265358979323846
#define M_SQRT1_2 0.70710678118654752440
"""
# Under NVRTC, CUDA's own headers make these `long long`. With nvcc they are `long`, which changes what overloads match.
WIDE = {"int64_t": "kernelhub_int64", "uint64_t": "kernelhub_uint64", "uintptr_t": "kernelhub_uint64"}
DEFINE = "".join(f"#define {name} {alias}\n" for name, alias in WIDE.items())
UNDEFINE = "".join(f"#undef {name}\n" for name in WIDE)
COVERED = re.compile(r"<(?:c(?:stdint|stddef|math|float)|(?:stdint|stddef|math|float)\.h)>")


def checked(result: tuple[Any, ...]) -> Any:
    """cuda.bindings returns a status and then the values."""
    if result[0]:
        raise RuntimeError(result[0].name)
    return result[-1]


def compile(source: str, flags: list[str], names: list[str]) -> tuple[bytes, dict[str, str]]:
    """The cubin, and the symbol of each named kernel in it."""
    from cuda.bindings import nvrtc
    from cuda.pathfinder import find_nvidia_header_directory

    options = ["--std=c++17", *flags]
    if "include" in source:  # Looking for headers takes longer than compiling a small kernel does.
        options += [f"-I{path}" for name in ("cudart", "cccl", "nvcc") if (path := find_nvidia_header_directory(name))]
    program = checked(nvrtc.nvrtcCreateProgram(_adapted(source).encode(), b"kernel.cu", 0, [], []))
    try:
        for name in names:
            checked(nvrtc.nvrtcAddNameExpression(program, name.encode()))
        if nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])[0]:
            log = bytearray(checked(nvrtc.nvrtcGetProgramLogSize(program)))
            checked(nvrtc.nvrtcGetProgramLog(program, log))
            raise BuildError(log[:-1].decode(errors="replace"))
        image = bytearray(checked(nvrtc.nvrtcGetCUBINSize(program)))
        checked(nvrtc.nvrtcGetCUBIN(program, image))
        return bytes(image), {
            name: checked(nvrtc.nvrtcGetLoweredName(program, name.encode())).decode() for name in names
        }
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _adapted(source: str) -> str:
    lines = [f'{PRELUDE}{DEFINE}#line 1 "kernel.cu"']
    for number, line in enumerate(source.split("\n"), 1):
        if re.match(r"\s*#\s*include\b", line):
            line = "" if COVERED.search(line) else f"{UNDEFINE}{line}\n{DEFINE}#line {number + 1}"
        lines.append(line)
    return "\n".join(lines) + "\n"
