"""The build used while searching: NVRTC or one call of the C++ compiler, with no torch headers."""

import ctypes
import json
import os
import subprocess
import threading
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch

from . import nvrtc, toolchain
from .nvrtc import checked
from .signature import Signature

Launcher = Callable[..., Any]  # Takes addresses and numbers, and on CUDA then the grid, the block and the shared bytes.
DEFAULT_SHARED_LIMIT = 48 << 10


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


class Context(threading.local):
    """The driver's current context is a thread's own, and autograd's thread may have none yet."""

    device = -1

    def enter(self, device: int) -> None:
        from cuda.bindings import driver

        checked(driver.cuCtxSetCurrent(checked(driver.cuDevicePrimaryCtxRetain(device))))
        self.device = device


CONTEXT = Context()


@cache
def _load(image: bytes, device: int) -> Any:
    from cuda.bindings import driver

    return checked(driver.cuModuleLoadData(image))


class CudaLauncher:
    def __init__(self, image: bytes, symbol: str, signature: Signature) -> None:
        from cuda.bindings import driver

        self.driver, self.image, self.symbol, self.name = driver, image, symbol, signature.name
        self.types = tuple(parameter.ctype for parameter in signature.parameters)
        self.functions: dict[int, Any] = {}

    def function(self, device: int) -> Any:
        if device not in self.functions:
            module = _load(self.image, device)
            self.functions[device] = checked(self.driver.cuModuleGetFunction(module, self.symbol.encode()))
        return self.functions[device]

    def __call__(self, *arguments: Any) -> None:
        *values, launch = arguments
        driver, device = self.driver, torch._C._cuda_getDevice()
        if CONTEXT.device != device:
            CONTEXT.enter(device)
        function, stream = self.function(device), torch._C._cuda_getCurrentRawStream(device)
        if launch[6] > DEFAULT_SHARED_LIMIT:
            limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            driver.cuFuncSetAttribute(function, limit, launch[6])  # Too large a request fails the launch below.
        if status := driver.cuLaunchKernel(function, *launch, stream, (tuple(values), self.types), 0)[0]:
            raise RuntimeError(
                f"{self.name} failed to launch with grid={launch[:3]}, block={launch[3:6]}, shared={launch[6]}: "
                f"{status.name}"
            )
