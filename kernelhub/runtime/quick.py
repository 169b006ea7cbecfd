"""The build used while searching: NVRTC or one call of the C++ compiler, with no torch headers."""

import ctypes
import json
import os
import subprocess
from collections.abc import Callable, Sequence
from typing import Any

from . import nvrtc, toolchain
from .launching import CudaLauncher
from .signature import Signature

Launcher = Callable[..., Any]  # Takes addresses and numbers, and on CUDA then the grid, the block and the shared bytes.


def build_cpp(source: str, flags: Sequence[str], signatures: list[Signature]) -> dict[str, Launcher]:
    table = "".join(f'extern "C" {{ void* kernelhub_{s.name} = (void*)&{s.name}; }}\n' for s in signatures)
    command = [os.environ.get("CXX", "c++"), "-std=c++17", "-shared", "-fPIC", *toolchain.CPP_FLAGS, *flags]
    folder = toolchain.build_folder(source, command)
    if not (folder / "kernel.so").exists():
        draft = folder / f"{os.getpid()}.so"
        command += ["-fmax-errors=3", "-x", "c++", "-", "-o", str(draft), "-lm"]
        (folder / "kernel.cpp").write_text(source)  # The compiler quotes the lines in its errors from here.
        text = toolchain.with_prelude("cpp", source) + table
        done = subprocess.run(command, input=text, cwd=folder, capture_output=True, text=True)
        if done.returncode:
            raise toolchain.BuildError(done.stderr)
        draft.replace(folder / "kernel.so")
    library = ctypes.CDLL(str(folder / "kernel.so"))

    def bind(signature: Signature) -> Launcher:
        address = ctypes.c_void_p.in_dll(library, f"kernelhub_{signature.name}").value or 0
        return ctypes.CFUNCTYPE(None, *(parameter.ctype for parameter in signature.parameters))(address)

    return {signature.name: bind(signature) for signature in signatures}


def build_cuda(source: str, flags: Sequence[str], signatures: list[Signature]) -> dict[str, Launcher]:
    architecture = toolchain.cuda_architecture()
    folder = toolchain.build_folder(source, tuple(flags), architecture)
    if not (folder / "names.json").exists():
        options = [f"--gpu-architecture=sm_{architecture}", *flags]
        image, names = nvrtc.compile(source, options, [signature.name for signature in signatures])
        for name, content in (("kernel.cubin", image), ("names.json", json.dumps(names).encode())):
            draft = folder / f"{os.getpid()}.draft"
            draft.write_bytes(content)
            draft.replace(folder / name)
    image, names = (folder / "kernel.cubin").read_bytes(), json.loads((folder / "names.json").read_text())
    return {signature.name: CudaLauncher(image, names[signature.name], signature) for signature in signatures}
