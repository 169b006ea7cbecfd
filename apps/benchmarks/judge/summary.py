"""Draws a verdict's figures from those of its workloads."""

import math
from typing import Any

from msgspec.structs import replace

from apps.benchmarks.judge.checking import Checked
from apps.benchmarks.judge.verdict import ProbeResult, Profile, Timing, Verdict, WorkloadResult

MEAN_FIELDS = ("kernel_ms", "eager_ms", "low", "high", "compile_ms", "incumbent_ms", "tf32_ms")


def result(case: Checked, timing: Timing, profile: Profile) -> WorkloadResult:
    axes, weight, probes = case.workload.axes, case.workload.weight, case.accuracy.results()
    return WorkloadResult(
        axes, weight, facts=case.facts, probes=probes, timing=timing, profile=profile, **_speedups(timing)
    )


def concluded(verdict: Verdict, results: list[WorkloadResult]) -> Verdict:
    heaviest = max(results, key=lambda result: result.weight)
    timing, profile = heaviest.timing, heaviest.profile
    if len(results) > 1:
        weights = [result.weight for result in results]
        timing = _mean_timing([result.timing for result in results], weights, timing)
        profile = replace(profile, limit_ms=_geomean([result.profile.limit_ms for result in results], weights))
    listed = results if heaviest.axes else []
    return replace(verdict, timing=timing, profile=profile, workloads=listed, **_speedups(timing))


def worst_probes(results: list[list[ProbeResult]]) -> list[ProbeResult]:
    """Of each kind, the one that came nearest to its allowance."""
    if len(results) == 1:
        return results[0]
    kinds: dict[str, list[ProbeResult]] = {}
    for probes in results:
        for probe in probes:
            kinds.setdefault(probe.kind, []).append(probe)
    return [max(probes, key=lambda probe: probe.kernel_error / (probe.allowed or 1)) for probes in kinds.values()]


def _speedups(timing: Timing) -> dict[str, Any]:
    times = {"": timing.eager_ms, "_vs_compile": timing.compile_ms, "_vs_incumbent": timing.incumbent_ms}
    times["_vs_tf32"] = timing.tf32_ms
    return {f"speedup{name}": ms and ms / timing.kernel_ms for name, ms in times.items()}


def _mean_timing(timings: list[Timing], weights: list[float], heaviest: Timing) -> Timing:
    """The interval is the mean of the workloads' own, which holds even if their errors all lean one way."""
    columns = {field: [getattr(timing, field) for timing in timings] for field in MEAN_FIELDS}
    return replace(
        heaviest,
        **{field: None if None in values else _geomean(values, weights) for field, values in columns.items()},
        calls=sum(timing.calls for timing in timings),
        peak_bytes=max(timing.peak_bytes for timing in timings),
        eager_peak_bytes=max(timing.eager_peak_bytes for timing in timings),
        clock="fine" if all(timing.clock == "fine" for timing in timings) else "arbiter",
        disturbed=any(timing.disturbed for timing in timings),
        compile_error=timings[-1].compile_error,
    )


def _geomean(values: list[float], weights: list[float]) -> float:
    return math.prod(value**weight for value, weight in zip(values, weights, strict=True))
