"""Options and errors that several commands have in common."""

from pathlib import Path
from typing import Annotated, NoReturn

import typer

from apps.benchmarks.judge.source import SourceError, decode
from apps.benchmarks.judge.verdict import Mode, Precision

FAILED = 1
BAD_INPUT = 2

DeviceOption = Annotated[
    str | None, typer.Option("--device", help="cpu, cuda or cuda:N. By default the first GPU, or else the CPU.")
]
PrecisionOption = Annotated[Precision, typer.Option("--precision", help="How much error is allowed.")]
ModeOption = Annotated[Mode, typer.Option("--mode", help="The behaviour of layers such as batch norm.")]
GradientsOption = Annotated[bool, typer.Option("--gradients", help="Check and time the backward pass too.")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print one JSON object on stdout.")]


def fail(message: str, status: int = BAD_INPUT) -> NoReturn:
    typer.echo(f"Error: {message}", err=True)
    raise typer.Exit(status)


def bench_name(file: Path) -> str:
    return f"{file.parent.name}.{file.stem}"


def read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        fail(f"cannot read {path}: {error.strerror}")


def read_source(path: Path) -> str:
    try:
        return decode(read_bytes(path))
    except SourceError as error:
        fail(f"{path}: {error}")
