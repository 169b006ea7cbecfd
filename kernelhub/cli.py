"""The command line. Commands import what they need when they run, so that `--help` answers at once."""

import typer

from kernelhub.commands import backup, doctor, draft, export, judge, memory, remote, search, serve, trajectories

app = typer.Typer(
    help="Turn PyTorch modules into judged, faster kernels.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.callback()(lambda: None)
app.command()(serve.up)
app.command()(search.optimize)
app.command()(search.bench)
app.command()(judge.judge)
app.command()(export.export)
app.command()(draft.draft)
app.command()(serve.worker)
app.command()(doctor.doctor)
app.command()(backup.backup)
app.command()(backup.restore)
app.command()(trajectories.trajectories)
app.add_typer(memory.app, name="memory")
app.add_typer(remote.app, name="remote")


def main() -> None:
    app()
