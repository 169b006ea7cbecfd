"""The command line. Commands import what they need when they run, so that `--help` answers at once."""

import sys
from typing import Annotated

import typer

from kernelhub.commands import backup, doctor, draft, export, judge, manage, memory, remote, search, serve, trajectories
from kernelhub.paths import HomeError

app = typer.Typer(
    help="Turn PyTorch modules into judged, faster kernels.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        typer.echo(version("kernelhub"))
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the release.")] = False,
) -> None:
    pass


app.command()(serve.up)
app.command()(search.optimize)
app.command()(search.resume)
app.command()(search.bench)
app.command()(judge.judge)
app.command()(export.export)
app.command()(draft.draft)
app.command()(serve.worker)
app.command()(doctor.doctor)
app.command()(backup.backup)
app.command()(backup.restore)
app.command()(trajectories.trajectories)
app.command(context_settings=manage.PASS_THROUGH, add_help_option=False)(manage.manage)
app.add_typer(memory.app, name="memory")
app.add_typer(remote.app, name="remote")


def main() -> None:
    try:
        app()
    except HomeError as error:
        sys.exit(f"Error: {error}")
