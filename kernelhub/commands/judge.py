"""`kernelhub judge`: one verdict, with no database."""

from pathlib import Path
from typing import Annotated, NoReturn

import msgspec
import typer

from apps.benchmarks.judge.source import SourceError, decode
from apps.benchmarks.judge.verdict import Job, Mode, Outcome, Precision, Verdict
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
    as_json: shared.JsonOption = False,
) -> None:
    """Check a kernel against its task and time it."""
    from apps.benchmarks.judge.client import Judge, JudgeError, UnknownDevice

    task_text, kernel_text = _read(task, Outcome.TASK_ERROR, as_json), _read(kernel, Outcome.REJECTED, as_json)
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
            )
            verdict = arbiter.evaluate(job)
    except JudgeError as error:
        shared.fail(str(error), shared.BAD_INPUT if isinstance(error, UnknownDevice) else shared.FAILED)
    _finish(verdict, as_json)


def _read(path: Path, blame: Outcome, as_json: bool) -> str:
    try:
        return decode(shared.read_bytes(path))
    except SourceError as error:
        _finish(Verdict(blame, str(error)), as_json)


def _finish(verdict: Verdict, as_json: bool) -> NoReturn:
    typer.echo(msgspec.json.encode(verdict) if as_json else _summary(verdict))
    raise typer.Exit({Outcome.CORRECT: 0, Outcome.REJECTED: shared.FAILED}.get(verdict.verdict, shared.BAD_INPUT))


def _summary(verdict: Verdict) -> str:
    timing = verdict.timing
    if timing is None:
        return f"{verdict.verdict}: {verdict.reason}"
    lines = [
        f"correct: {verdict.speedup:.2f}× eager (95% interval {timing.low:.2f} to {timing.high:.2f})",
        f"  kernel         {timing.kernel_ms:.4g} ms",
        f"  eager          {timing.eager_ms:.4g} ms",
    ]
    if timing.compile_ms:
        lines.append(f"  torch.compile  {timing.compile_ms:.4g} ms")
    lines += [
        f"  {probe.kind:<7} inputs: error {probe.kernel_error:.1e}, reference {probe.reference_error:.1e}, "
        f"allowed {probe.allowed:.1e}"
        for probe in verdict.probes
    ]
    if profile := verdict.profile:
        lines.append(
            f"  bound by {profile.bottleneck}: {profile.bandwidth_share:.0%} of the bandwidth, "
            f"{profile.compute_share:.0%} of the arithmetic rate; {profile.own_share:.0%} of the time in its own code"
        )
    return "\n".join(lines)
