"""The command line. Commands import what they need when they run, so that `--help` answers at once."""

import typer

from kernelhub.commands import judge, search, serve

app = typer.Typer(
    help="Turn PyTorch modules into judged, faster kernels.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.callback()(lambda: None)
for command in (serve.up, search.optimize, search.bench, judge.judge, serve.worker):
    app.command()(command)


def main() -> None:
    app()
