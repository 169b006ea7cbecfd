"""`kernelhub judge`: one verdict, with no database."""

from pathlib import Path
from typing import Annotated, NoReturn

import msgspec
import typer

from apps.benchmarks.judge.sizes import MAX_WORKLOADS
from apps.benchmarks.judge.source import SourceError, check_task, decode
from apps.benchmarks.judge.verdict import Job, Mode, Outcome, Precision, Timing, Verdict
from kernelhub import paths
from kernelhub.commands import shared


def judge(
    task: Annotated[Path, typer.Argument(help="A file that defines Model and get_inputs.")],
    kernel: Annotated[Path, typer.Argument(help="A file that defines ModelNew.")],
    device: shared.DeviceOption = None,
    precision: shared.PrecisionOption = Precision.STANDARD,
    mode: shared.ModeOption = Mode.EVAL,
    gradients: shared.GradientsOption = False,
    timeout: Annotated[
        float, typer.Option(min=0.1, help="Seconds for each call. Building gets four times that, and at least 120.")
    ] = 60,
    compile_baseline: Annotated[bool, typer.Option("--compile", help="Time torch.compile as well.")] = False,
    extension: Annotated[bool, typer.Option("--extension", help="Build CUDA and C++ as torch extensions.")] = False,
    incumbent: Annotated[
        Path | None, typer.Option(help="The kernel in production: check it and time it as well.")
    ] = None,
    workload: Annotated[
        int | None,
        typer.Option(min=0, max=MAX_WORKLOADS - 1, help="Judge on this entry of WORKLOADS alone, counting from 0."),
    ] = None,
    as_json: shared.JsonOption = False,
) -> None:
    """Check a kernel against its task and time it."""
    from apps.benchmarks.judge.client import Judge, JudgeError, UnknownDevice

    task_text, kernel_text = _read(task, Outcome.TASK_ERROR, as_json), _read(kernel, Outcome.REJECTED, as_json)
    incumbent_text = shared.read_source(incumbent) if incumbent else None
    try:
        with Judge(paths.home(), compilers=False) as arbiter:
            job = Job(
                task_text,
                kernel_text,
                device=arbiter.resolve(device),
                precision=precision,
                mode=mode,
                gradients=gradients,
                timeout=timeout,
                compile_baseline=compile_baseline,
                extension=extension,
                workload=workload,
                incumbent=incumbent_text,
            )
            verdict = arbiter.evaluate(job)
    except JudgeError as error:
        shared.fail(str(error), shared.BAD_INPUT if isinstance(error, UnknownDevice) else shared.FAILED)
    _finish(verdict, as_json)


def _read(path: Path, blame: Outcome, as_json: bool) -> str:
    try:
        text = decode(shared.read_bytes(path))
        if blame == Outcome.TASK_ERROR:
            check_task(text)
    except SourceError as error:
        _finish(Verdict(blame, str(error)), as_json)
    return text


def _finish(verdict: Verdict, as_json: bool) -> NoReturn:
    typer.echo(msgspec.json.encode(verdict) if as_json else summary(verdict))
    raise typer.Exit({Outcome.CORRECT: 0, Outcome.REJECTED: shared.FAILED}.get(verdict.verdict, shared.BAD_INPUT))


def _baselines(timing: Timing) -> dict[str, float | None]:
    eager = {"eager": timing.eager_ms, "eager in TF32": timing.tf32_ms}
    return eager | {"torch.compile": timing.compile_ms, "incumbent": timing.incumbent_ms}


def _times(timing: Timing) -> list[str]:
    lines = [f"  {'kernel':<15}{timing.kernel_ms:.4g} ms"]
    return lines + [f"  {name:<15}{ms:.4g} ms" for name, ms in _baselines(timing).items() if ms]


def _workloads(verdict: Verdict, mean: Timing) -> list[str]:
    rows = [(result.name, f"{result.weight:.0%}", result.timing) for result in verdict.workloads]
    rows += [("geomean", "", mean)] * (len(rows) > 1)
    width = max(len(name) for name, _, _ in rows)
    lines = [
        f"  {name:<{width}} {weight:>4} {timing.kernel_ms:>9.4g} ms  "
        + "  ".join(f"{ms / timing.kernel_ms:6.2f}× {label}" for label, ms in _baselines(timing).items() if ms)
        for name, weight, timing in rows
    ]
    if len(rows) > 1 and (worst := verdict.worst):
        lines.append(f"  worst: {worst.speedup:.2f}× eager at {worst.name}")
    return lines + [f"  also correct at {'; '.join(verdict.unseen_names)}"] * bool(verdict.unseen)


def summary(verdict: Verdict) -> str:
    timing = verdict.timing
    if timing is None:
        return f"{verdict.verdict}: {verdict.reason}"
    lines = [
        f"correct: {verdict.speedup:.2f}× eager (95% interval {timing.low:.2f} to {timing.high:.2f})",
        *(_workloads(verdict, timing) if verdict.workloads else _times(timing)),
    ]
    lines += [f"  {error}" for error in (timing.caution, timing.incumbent_error, timing.compile_error) if error]
    lines += [
        f"  {probe.kind:<7} inputs: error {probe.kernel_error:.1e}, reference {probe.reference_error:.1e}, "
        f"allowed {probe.allowed:.1e}"
        for probe in verdict.probes
    ]
    if profile := verdict.profile:
        place = f"at {verdict.heaviest.name}, " if verdict.heaviest else ""
        lines.append(
            f"  {place}bound by {profile.bottleneck}: {profile.bandwidth_share:.0%} of the bandwidth, "
            f"{profile.compute_share:.0%} of the arithmetic rate; {profile.own_share:.0%} of the time in its own code"
        )
    return "\n".join(lines)
