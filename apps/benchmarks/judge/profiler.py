"""Where a call's time and memory go, as seen from inside its own process. This informs a writer; it decides nothing."""

import contextlib
import gc
import itertools
import json
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from msgspec.structs import replace
from torch.autograd.profiler import profile, record_function

from apps.benchmarks.judge import counters, driver, source
from apps.benchmarks.judge.verdict import KernelTime, Language
from kernelhub.runtime import launching, library

Run = Callable[[], object]
VENDORS = re.compile(r"\bat::|\bcub::|cutlass|cudnn|cublas")


def peak_bytes(run: Run, device: str) -> int:
    """The most that one call allocates through torch, its output included."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        run()
        return torch.cuda.max_memory_allocated() - before
    with profile(profile_memory=True, use_kineto=True) as recording:
        run()
    changes = [event for event in _events(recording) if event["name"] == "[memory]"]
    return max(itertools.accumulate((event["args"]["Bytes"] for event in changes), initial=0))


def kernels(run: Run, device: str, text: str, *, count: bool) -> list[KernelTime]:
    merged: dict[str, KernelTime] = {}
    for item in _on_gpu(run, text, count) if device == "cuda" else _on_cpu(run, text):
        known = merged.get(item.name)
        merged[item.name] = replace(known, ms=known.ms + item.ms, launches=known.launches + 1) if known else item
    return sorted(merged.values(), key=lambda item: -item.ms)


def function_name(signature: str) -> str:
    """A GPU kernel's qualified name, without its return type, template arguments and parameters."""
    return re.split(r"[<(]", signature.replace("(anonymous namespace)::", ""))[0].removeprefix("void ").strip()


def _events(recording: profile) -> list[dict[str, Any]]:
    recording.export_chrome_trace("trace.json")
    events = json.loads(Path("trace.json").read_text(), strict=False)["traceEvents"]
    return sorted((event for event in events if "ts" in event), key=lambda event: event["ts"])


def _on_gpu(run: Run, text: str, count: bool) -> list[KernelTime]:
    with profile(use_device="cuda", use_cpu=False, use_kineto=True) as recording:
        run()
    found: list[KernelTime] = []
    spills, launched = _spills(), []
    for event in _events(recording):
        if event.get("cat") in ("kernel", "gpu_memcpy", "gpu_memset"):
            launched += [len(found)] * (event["cat"] == "kernel")
            details, name = event["args"], function_name(event["name"])
            declared = re.search(rf"\b{re.escape(name.rpartition('::')[2])}\s*\(", text)
            x, y, z = details.get("block", (0, 0, 0))
            found.append(
                KernelTime(
                    name=event["name"][:160],
                    ms=event["dur"] / 1e3,
                    launches=1,
                    own=bool(declared) and not VENDORS.search(name),
                    registers=details.get("registers per thread", 0),
                    spill_bytes=spills.get(name, 0),
                    shared_bytes=details.get("shared memory", 0),
                    block_threads=x * y * z,
                    occupancy=details.get("est. achieved occupancy %", 0) / 100,
                )
            )
    # Counters take a second, which is spent only where there is code that a writer could change.
    if count and any(item.own for item in found) and len(launched) <= counters.MOST_LAUNCHES and counters.permitted():
        with contextlib.suppress(RuntimeError, ValueError):
            for index, counted in list(zip(launched, counters.read(run), strict=True)):
                found[index] = replace(found[index], counters=counted)
    return found


def _spills() -> dict[str, int]:
    """Bytes of local memory for each thread, by kernel name."""
    found = {}
    for item in gc.get_objects():
        if type(item) is launching.CudaLauncher and item.functions:
            found[item.name] = driver.local_bytes(item.functions[0].value or 0)
        elif type(item).__name__ == "CompiledKernel" and hasattr(item, "n_spills"):
            found[item.name] = 4 * item.n_spills
    return found


def _is_operator(event: dict[str, Any]) -> bool:
    """Autograd's own frames would hide the operators inside them."""
    name = event["name"]
    is_frame = "autograd::" in name or ("::" not in name and "Sequence number" in event.get("args", {}))
    return event.get("cat") in ("cpu_op", "user_annotation") and not is_frame


def _recorded(function: library.Function) -> contextlib.AbstractContextManager[object]:
    """torch.compile would notice a patch of the call itself, and compile again."""
    return patch.object(function, "launcher", record_function(f"own::{function.signature.name}")(function.launcher))


def _on_cpu(run: Run, text: str) -> list[KernelTime]:
    with contextlib.ExitStack() as patches, profile(use_kineto=True) as recording:
        for _, functions in library.BUILT.values():
            for function in functions.values():
                patches.enter_context(_recorded(function))
        start = time.perf_counter()
        run()
        total_ms = (time.perf_counter() - start) * 1e3
    found, end = [], 0.0
    for event in _events(recording):
        if _is_operator(event) and event["ts"] >= end:  # Outermost ones only.
            end, (space, _, name) = event["ts"] + event["dur"], event["name"].rpartition("::")
            found.append(KernelTime(name[:160], event["dur"] / 1e3, 1, own=space not in ("aten", "mkldnn", "")))
    if source.language(text) == Language.EXTENSION and not any(item.own for item in found):
        found.append(KernelTime("outside operators", max(total_ms - sum(item.ms for item in found), 0), 1, own=True))
    return found
