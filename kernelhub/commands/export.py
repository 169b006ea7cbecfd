"""`kernelhub export`: a run's best kernel as a wheel."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import msgspec
import typer

from kernelhub.commands import shared

if TYPE_CHECKING:
    from apps.benchmarks.export.wheel import Wheel
    from apps.optimizer.models import Run


def export(
    run: Annotated[int, typer.Argument(min=1, max=2**63 - 1, help="The number of a finished run.")],
    out: Annotated[Path, typer.Option(file_okay=False, help="The folder to write the wheel in.")] = Path(),
    as_json: shared.JsonOption = False,
) -> None:
    """Write a run's best kernel as a wheel that needs no KernelHub."""
    from kernelhub import hub

    with hub.opened():
        from apps.optimizer.models import Run

        if not (found := Run.objects.filter(pk=run).first()):
            shared.fail(f"there is no run {run}.")
        try:
            out.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            shared.fail(f"cannot make the folder {out}: {error.strerror}")
        wheel, content = _packed(found)
    path = out.resolve() / wheel.filename
    try:
        path.write_bytes(content)
    except OSError as error:
        shared.fail(f"cannot write {path}: {error.strerror}", shared.FAILED)
    summary = f"Wrote {path}\nInstall it, test it with `python -m {wheel.module}`, and import its ModelNew."
    typer.echo(msgspec.json.encode({"wheel": str(path), "module": wheel.module}) if as_json else summary)


def _packed(run: "Run") -> tuple["Wheel", bytes]:
    """The package is tried on this host, unless a worker has tried it."""
    from apps.benchmarks.export.wheel import Refused
    from apps.benchmarks.judge.client import JudgeError, UnknownDevice
    from apps.optimizer import exporting, reports, tasks
    from apps.optimizer.models import RunError

    try:
        if (trial := exporting.trial_of(run)) and trial.interface:
            return exporting.packed(run)
        typer.echo(f"Trying the package of {run} on other weights", err=True)
        with tasks.judge() as judge:
            same = (info.id for info in judge.devices if info.name == run.device.name)
            wheel = exporting.wheel_of(exporting.result_of(run), next(same, None) or judge.resolve(run.device.kind))
            return wheel, wheel.pack(wheel.inspect(judge))
    except UnknownDevice as error:
        shared.fail(f"{error} Export on the run's page, which asks a worker of {run.device}.", shared.FAILED)
    except (RunError, Refused, JudgeError) as error:
        shared.fail(reports.printable(str(error)), shared.FAILED)
