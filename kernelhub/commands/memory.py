"""`kernelhub memory export` and `import`."""

from pathlib import Path
from typing import Annotated

import msgspec
import typer

from kernelhub.commands.shared import JsonOption, fail

MAX_BYTES = 100 << 20

app = typer.Typer(help="Move memory between hubs.", no_args_is_help=True, rich_markup_mode=None)


@app.command()
def export(file: Annotated[Path, typer.Argument(help="The JSON file to write.")], as_json: JsonOption = False) -> None:
    """Write the directions, transitions, strategies and guidance that are promoted for everyone."""
    from kernelhub import hub

    with hub.opened():
        from apps.memory import exchange

        document = exchange.export()
    try:
        file.write_bytes(msgspec.json.format(msgspec.json.encode(document)) + b"\n")
    except OSError as error:
        fail(f"cannot write {file}: {error.strerror}")
    counts = {name: len(getattr(document, name)) for name in ("directions", "strategies", "transitions")}
    listed = ", ".join(f"{count} {name}" for name, count in counts.items())
    typer.echo(msgspec.json.encode(counts) if as_json else f"Wrote {listed} to {file}.")


@app.command("import")
def import_(file: Annotated[Path, typer.Argument(help="An exported file.")], as_json: JsonOption = False) -> None:
    """Propose what this hub lacks. Nothing reaches a run until a reviewer promotes it."""
    from apps.memory.content import Refused
    from kernelhub import hub

    try:
        with file.open("rb") as stream:
            data = stream.read(MAX_BYTES + 1)
    except OSError as error:
        fail(f"cannot read {file}: {error.strerror}")
    if len(data) > MAX_BYTES:
        fail(f"{file} is larger than the limit of {MAX_BYTES >> 20} MiB.")
    with hub.opened():
        from apps.memory import exchange

        try:
            result = exchange.propose(exchange.read(data))
        except Refused as error:
            fail(f"{file}: {error}")
    text = f"Proposed for review: {result.proposed}. Known already: {result.known}."
    typer.echo(msgspec.json.encode(result) if as_json else text)
