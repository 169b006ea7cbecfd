"""The few calls of the CUDA driver that torch does not offer."""

import ctypes
from functools import cache
from typing import Any

import torch

BUFFER_ID, LOCAL_SIZE_BYTES, LAZY_PEER_ACCESS = 7, 3, 1
MEMORY_KILOHERTZ, BUS_BITS = 36, 37
OUT_OF_MEMORY = "out of memory"


class DriverError(RuntimeError):
    pass


class Handle(ctypes.Structure):
    _fields_ = [("content", ctypes.c_ubyte * 64)]


@cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(_library(), name)(*arguments):
        raise DriverError(f"{name} failed: {OUT_OF_MEMORY if status == 2 else f'CUDA error {status}'}")


def _segment(address: int) -> tuple[int, int]:
    base, size = ctypes.c_uint64(), ctypes.c_size_t()
    _call("cuMemGetAddressRange_v2", ctypes.byref(base), ctypes.byref(size), ctypes.c_uint64(address))
    return base.value, size.value


_exported: dict[int, tuple[bytes, int]] = {}


def export(address: int) -> tuple[bytes, int]:
    """A handle to the whole allocation around an address, and the address's offset in it."""
    identity = ctypes.c_uint64()
    _call("cuPointerGetAttribute", ctypes.byref(identity), BUFFER_ID, ctypes.c_uint64(address))
    if identity.value not in _exported:
        handle, base = Handle(), _segment(address)[0]
        _call("cuIpcGetMemHandle", ctypes.byref(handle), ctypes.c_uint64(base))
        _exported[identity.value] = bytes(handle), base
    content, base = _exported[identity.value]
    return content, address - base


def attach(handle: bytes) -> torch.Tensor:
    """Another process's allocation, as bytes."""
    address = ctypes.c_uint64()
    _call("cuIpcOpenMemHandle_v2", ctypes.byref(address), Handle.from_buffer_copy(handle), LAZY_PEER_ACCESS)
    return at(address.value, _segment(address.value)[1])


def detach(attached: torch.Tensor) -> None:
    _call("cuIpcCloseMemHandle", ctypes.c_uint64(attached.data_ptr()))


def at(address: int, size: int) -> torch.Tensor:
    storage = torch._C._construct_storage_from_data_pointer(address, torch.device("cuda:0"), size)
    return torch.empty(0, dtype=torch.uint8, device="cuda:0").set_(storage)


def evict_persisting_lines() -> None:
    _library().cuCtxResetPersistingL2Cache()  # Devices before Ampere have none, and refuse the call.


def local_bytes(function: int) -> int:
    count = ctypes.c_int()
    _call("cuFuncGetAttribute", ctypes.byref(count), LOCAL_SIZE_BYTES, ctypes.c_void_p(function))
    return count.value


def nominal_bandwidth() -> float:
    """Bytes a second, at two transfers a cycle."""
    kilohertz, bits = ctypes.c_int(), ctypes.c_int()
    _call("cuDeviceGetAttribute", ctypes.byref(kilohertz), MEMORY_KILOHERTZ, 0)
    _call("cuDeviceGetAttribute", ctypes.byref(bits), BUS_BITS, 0)
    return 2e3 * kilohertz.value * bits.value / 8


def context() -> int:
    current = ctypes.c_void_p()
    _call("cuCtxGetCurrent", ctypes.byref(current))
    return current.value or 0
