"""Launches a kernel of a cubin. One packed buffer and one call take the host less time than cuda.bindings does."""

import ctypes
import struct
import threading
from functools import cache
from typing import Any

import torch

from .nvrtc import checked
from .signature import Signature

DEFAULT_SHARED_LIMIT = 48 << 10
# A CUlaunchConfig (grid, block, shared bytes, stream, attributes and their count), and the size of the parameters.
HEADER = "@7IPPIN"
SIZE_AT, PARAMETERS_AT, MOST_PARAMETER_BYTES = 56, 64, 1 << 15
END, BUFFER_POINTER, BUFFER_SIZE = 0, 1, 2  # The driver's CU_LAUNCH_PARAM_*.


class Context(threading.local):
    """The driver's current context is a thread's own, and autograd's thread may have none yet."""

    device = -1

    def enter(self, device: int) -> None:
        from cuda.bindings import driver

        checked(driver.cuCtxSetCurrent(checked(driver.cuDevicePrimaryCtxRetain(device))))
        self.launch = ctypes.CDLL("libcuda.so.1").cuLaunchKernelEx
        self.buffer = ctypes.create_string_buffer(PARAMETERS_AT + MOST_PARAMETER_BYTES)
        start = ctypes.addressof(self.buffer)
        self.extra = (ctypes.c_void_p * 5)(BUFFER_POINTER, start + PARAMETERS_AT, BUFFER_SIZE, start + SIZE_AT, END)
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
        packing = struct.Struct(HEADER + "".join(parameter.ctype._type_ for parameter in signature.parameters))
        self.pack, self.size = packing.pack_into, packing.size - PARAMETERS_AT
        self.functions: dict[int, ctypes.c_void_p] = {}

    def _function(self, device: int) -> ctypes.c_void_p:
        found = checked(self.driver.cuModuleGetFunction(_load(self.image, device), self.symbol.encode()))
        return self.functions.setdefault(device, ctypes.c_void_p(int(found)))

    def __call__(self, *arguments: Any) -> None:
        launch, device = arguments[-1], torch._C._cuda_getDevice()
        if CONTEXT.device != device:
            CONTEXT.enter(device)
        function, buffer = self.functions.get(device) or self._function(device), CONTEXT.buffer
        try:
            self.pack(buffer, 0, *launch, torch._C._cuda_getCurrentRawStream(device), 0, 0, self.size, *arguments[:-1])
        except struct.error as error:
            raise self._failure(launch, str(error)) from None
        if launch[6] > DEFAULT_SHARED_LIMIT:
            limit = self.driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            # Too large a request fails the launch below.
            self.driver.cuFuncSetAttribute(self.driver.CUfunction(function.value), limit, launch[6])
        if status := CONTEXT.launch(buffer, function, None, CONTEXT.extra):
            raise self._failure(launch, self.driver.CUresult(status).name)

    def _failure(self, launch: list[int], cause: str) -> RuntimeError:
        return RuntimeError(
            f"{self.name} failed to launch with grid={launch[:3]}, block={launch[3:6]}, shared={launch[6]}: {cause}"
        )
