"""What a device is, what it can reach, and how to leave its caches cold."""

import os
import platform
import re
import subprocess
import time
from collections.abc import Callable
from importlib.metadata import distributions
from pathlib import Path

import msgspec
import psutil
import torch
from msgspec import Struct

from apps.benchmarks.judge import driver
from apps.benchmarks.judge.verdict import Bottleneck, DeviceInfo, Facts, Job, KernelTime, Precision, Profile
from kernelhub.paths import write_private
from kernelhub.runtime.toolchain import digest

GPU_TIMING = 2  # Raised when a GPU's calls are timed in a new way, so that no board ranks two ways together.
LARGEST_FLUSH = 256 << 20
SATURATED = 0.6
LEAST_OF_NOMINAL = 0.8
MEASUREMENTS = {"cuda": 2, "cpu": 6}


class Ceilings(Struct):
    bytes_per_second: float
    flops_per_second: dict[str, float]  # By dtype.


def visible_name(device: str) -> str:
    """The value of CUDA_VISIBLE_DEVICES that leaves only this device."""
    if device == "cpu":
        return ""
    index, visible = int(device.partition(":")[2]), os.environ.get("CUDA_VISIBLE_DEVICES")
    return visible.split(",")[index] if visible else str(index)


def gpu(index: int, device: str) -> DeviceInfo:
    card = torch.cuda.get_device_properties(index)
    version = re.search(r"\d+\.\d+[.\d]*", Path("/proc/driver/nvidia/version").read_text())
    triton = "".join(f", triton {package.version}" for package in distributions(name="triton"))
    return DeviceInfo(
        id=device,
        kind="cuda",
        name=card.name,
        stack=f"torch {torch.__version__}{triton}, driver {version[0] if version else 'unknown'}, timing {GPU_TIMING}",
        memory=card.total_memory,
        processors=card.multi_processor_count,
        cache=card.L2_cache_size,
        architecture=f"sm_{card.major}{card.minor}",
        shared_memory=card.shared_memory_per_block_optin,  # type: ignore[attr-defined]
    )


def cpu() -> DeviceInfo:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    sizes = Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
    threads = torch.get_num_threads()
    compiler = subprocess.getoutput('"${CXX:-c++}" -dumpversion 2>/dev/null') or "missing"
    return DeviceInfo(
        id="cpu",
        kind="cpu",
        name=f"{model[1] if model else platform.machine()} ({threads} threads)",
        stack=f"torch {torch.__version__}, c++ {compiler}",
        memory=psutil.virtual_memory().total,
        processors=threads,
        cache=max((int(size.read_text().strip().rstrip("K")) << 10 for size in sizes), default=32 << 20),
        architecture=torch.backends.cpu.get_cpu_capability(),
    )


def synchronize(kind: str) -> None:
    if kind == "cuda":
        torch.cuda.synchronize()


class Flusher:
    def __init__(self, info: DeviceInfo) -> None:
        self.kind = info.kind
        self.buffer = torch.zeros(min(2 * info.cache, LARGEST_FLUSH) // 4, device=info.kind)

    def flush(self) -> None:
        """Reading leaves clean lines. Written ones would make the next call pay for their eviction."""
        if self.kind == "cuda":
            driver.evict_persisting_lines()
        self.buffer.sum()
        synchronize(self.kind)

    def absorb(self, data: torch.Tensor) -> None:
        """Copy as many of these bytes as fit."""
        room = self.buffer.view(torch.uint8)
        room[: len(data)].copy_(data[: len(room)])

    def delay(self) -> float:
        """Seconds until a trivial operation is done. It takes a whole time slice if another process has the GPU."""
        return _seconds(lambda: self.buffer[:1].zero_(), self.kind)


def ceilings(info: DeviceInfo, folder: Path) -> Ceilings:
    """The best of the first few measurements, since a host may be busy. The caller has the device to itself."""
    path = folder / f"{digest(info.name, info.stack)}.ceilings"
    known = msgspec.json.decode(path.read_text(), type=list[Ceilings]) if path.exists() else []
    if len(known) < MEASUREMENTS[info.kind]:
        known.append(_measure(info))
        write_private(path, msgspec.json.encode(known).decode())
    rates = {dtype: max(item.flops_per_second[dtype] for item in known) for dtype in known[0].flops_per_second}
    return Ceilings(max(item.bytes_per_second for item in known), rates)


def profile(kernels: list[KernelTime], ms: float, facts: Facts, job: Job, limits: Ceilings) -> Profile:
    rates = limits.flops_per_second
    rate = rates.get(facts.dtype, rates["float32"])
    if facts.dtype == "float32" and "bfloat16" in rates:
        # Where TF32 sets the tolerance one 16-bit product meets it. True float32 takes three over split operands.
        is_coarse = job.precision == Precision.RELAXED or any("convolution" in name for name in facts.operators)
        rate = max(rate, rates["bfloat16"] / (1 if is_coarse else 3))
    moving_ms, computing_ms = 1e3 * facts.compulsory_bytes / limits.bytes_per_second, 1e3 * facts.flops / rate
    busy_ms, launches = sum(item.ms for item in kernels), sum(item.launches for item in kernels)
    bottleneck = Bottleneck.BANDWIDTH if moving_ms >= computing_ms else Bottleneck.COMPUTE
    if max(moving_ms, computing_ms) < SATURATED * ms:
        if kernels and (busy_ms < SATURATED * ms or (launches >= 10 and busy_ms <= 0.01 * launches)):
            bottleneck = Bottleneck.LAUNCH
        elif max(moving_ms, computing_ms) < 0.05 * ms:
            bottleneck = Bottleneck.LATENCY
    return Profile(
        kernels=kernels[:20],
        launches=launches,
        own_share=sum(item.ms for item in kernels if item.own) / busy_ms if busy_ms else 0.0,
        bytes_per_second=1e3 * facts.compulsory_bytes / ms,
        flops_per_second=1e3 * facts.flops / ms,
        bandwidth_share=moving_ms / ms,
        compute_share=computing_ms / ms,
        limit_ms=max(moving_ms, computing_ms),
        bottleneck=bottleneck,
    )


def _seconds(work: Callable[[], object], kind: str) -> float:
    start = time.perf_counter()
    work()
    synchronize(kind)
    return time.perf_counter() - start


def _measure(info: DeviceInfo) -> Ceilings:
    on_gpu, threads = info.kind == "cuda", torch.get_num_threads()
    torch.set_num_threads(threads if on_gpu else info.processors)

    def best(work: Callable[[], object]) -> float:
        return min(_seconds(work, info.kind) for _ in range(5))

    def rate(dtype: str, side: int) -> float:
        matrix = torch.randn(side, side, dtype=getattr(torch, dtype), device=info.kind)
        return 2 * side**3 / best(lambda: matrix @ matrix)

    first, second = torch.rand(2, 1 << (27 if on_gpu else 24), device=info.kind)
    sides = {"float32": 4096, "float64": 2048, "bfloat16": 8192, "float16": 8192} if on_gpu else {"float32": 1024}
    rates = {dtype: rate(dtype, side) for dtype, side in sides.items()}
    bandwidth = 2 * first.nbytes / best(lambda: torch.neg(first, out=second))
    if on_gpu:  # Just after a verdict on very large tensors, a copy has been seen to run at a tenth of its speed.
        bandwidth = max(bandwidth, LEAST_OF_NOMINAL * driver.nominal_bandwidth())
    measured = Ceilings(bandwidth, rates)
    torch.set_num_threads(threads)
    return measured
