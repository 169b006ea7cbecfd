"""`kernelhub manage`: Django's management commands, on the embedded database unless DATABASE_URL names another."""

import os

import typer

from kernelhub import paths

PASS_THROUGH = {"allow_extra_args": True, "ignore_unknown_options": True}


def manage(context: typer.Context) -> None:
    """Run one of Django's commands, such as changepassword."""
    run(["kernelhub manage", *context.args])


def run(arguments: list[str]) -> None:
    from django.core.management import execute_from_command_line

    from kernelhub import postgres

    os.environ.setdefault("DJANGO_SETTINGS_MODULE", "kernelhub.settings")
    with postgres.configured(paths.home()):
        execute_from_command_line(arguments)
