"""The command line. Commands import what they need when they run, so that `--help` answers at once."""

import typer

from kernelhub.commands import judge

app = typer.Typer(
    help="Turn PyTorch modules into judged, faster kernels.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.callback()(lambda: None)
app.command()(judge.judge)


def main() -> None:
    app()
