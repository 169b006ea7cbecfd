"""Nsight Compute's hardware counters, read through CUPTI. The `ncu` program needs sockets, which a sandbox lacks."""

import ctypes
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from apps.benchmarks.judge import driver

METRICS = {
    "dram_percent": "dram__throughput.avg.pct_of_peak_sustained_elapsed",
    "sm_percent": "sm__throughput.avg.pct_of_peak_sustained_elapsed",
    "tensor_percent": "sm__pipe_tensor_cycles_active.avg.pct_of_peak_sustained_elapsed",
    "occupancy_percent": "sm__warps_active.avg.pct_of_peak_sustained_active",
    "l2_hit_percent": "lts__t_sector_hit_rate.pct",
    "memory_stall_percent": "smsp__warp_issue_stalled_long_scoreboard_per_warp_active.pct",
    "barrier_stall_percent": "smsp__warp_issue_stalled_barrier_per_warp_active.pct",
    "bank_conflicts": "l1tex__data_bank_conflicts_pipe_lsu_mem_shared.sum",
    "dram_bytes": "dram__bytes.sum",
}
MOST_LAUNCHES, MOST_PASSES = 32, 32
AUTO_RANGE, USER_REPLAY = 1, 3  # Calling again for each pass spares CUPTI a copy of all memory.


class CountersError(RuntimeError):
    pass


def permitted() -> bool:
    """By default the driver keeps counters for administrators, which no sandbox is."""
    return "RmProfilingAdminOnly: 0" in Path("/proc/driver/nvidia/params").read_text()


def read(run: Callable[[], object]) -> list[dict[str, float]]:
    """The counters of each kernel that `run` launches, in order."""
    from cuda.pathfinder import load_nvidia_dynamic_lib

    cupti = ctypes.CDLL(load_nvidia_dynamic_lib("cupti").abs_path)

    def call(name: str, *fields: Any, size: int = 0) -> list[int]:
        """Each CUPTI function takes one struct of 8-byte fields, led by its size. Returns the fields afterwards."""
        words = [field if isinstance(field, int) else ctypes.addressof(field) for field in fields]
        struct = (ctypes.c_uint64 * (len(words) + 2))(size or 8 * (len(words) + 2), 0, *words)
        if status := getattr(cupti, f"cupti{name}")(struct):
            raise CountersError(f"cupti{name} failed with error {status}")
        return list(struct)[2:]

    names, count = (ctypes.c_char_p * len(METRICS))(*(name.encode() for name in METRICS.values())), len(METRICS)
    call("ProfilerInitialize")
    host = call("ProfilerHostInitialize", 0, call("DeviceGetChipName", 0, 0)[1], 0, 0)[3]
    call("ProfilerHostConfigAddMetrics", host, names, count)
    config = ctypes.create_string_buffer(call("ProfilerHostGetConfigImageSize", host, 0)[1])
    call("ProfilerHostGetConfigImage", host, len(config), config)
    session = call("RangeProfilerEnable", driver.context(), 0)[1]
    try:
        size = call("RangeProfilerGetCounterDataSize", session, names, count, MOST_LAUNCHES, MOST_LAUNCHES, 0)[5]
        data = ctypes.create_string_buffer(size)
        call("RangeProfilerCounterDataImageInitialize", session, size, data)
        mode, levels = AUTO_RANGE | USER_REPLAY << 32, 1 | 1 << 16
        settings = (len(config), config, size, data, mode, MOST_LAUNCHES, levels, 0, 1)
        call("RangeProfilerSetConfig", session, *settings, size=90)
        for _ in range(MOST_PASSES):
            call("RangeProfilerStart", session)
            run()
            torch.cuda.synchronize()
            if call("RangeProfilerStop", session, 0, 0, 0, size=41)[3]:
                break
        call("RangeProfilerDecodeData", session, 0)
    finally:
        call("RangeProfilerDisable", session)
    found, values = [], (ctypes.c_double * count)()
    for index in range(call("RangeProfilerGetCounterDataInfo", data, size, 0)[2]):
        call("ProfilerHostEvaluateToGpuValues", host, data, size, index, names, count, values)
        found.append(dict(zip(METRICS, values, strict=True)))
    return found
