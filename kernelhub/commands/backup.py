"""`kernelhub backup` and `kernelhub restore`. All that the hub stores is in its database."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from kernelhub import paths
from kernelhub.commands import shared


def backup(file: Annotated[Path, typer.Argument(dir_okay=False, help="The file to write.")]) -> None:
    """Write everything that is stored to one file. The hub may be running."""
    from kernelhub import hub

    with hub.opened():
        try:
            with tempfile.TemporaryDirectory(dir=file.parent) as scratch:
                draft = Path(scratch, "draft")
                draft.touch(mode=0o600)
                _client("pg_dump", "--format=custom", f"--file={draft}")
                draft.replace(file)
        except OSError as error:
            shared.fail(f"cannot write {file}: {error.strerror}")
    typer.echo(f"Wrote {file}")


def restore(
    file: Annotated[Path, typer.Argument(exists=True, dir_okay=False, help="A file that `backup` wrote.")],
    force: Annotated[bool, typer.Option("--force", help="Replace the data that is there.")] = False,
) -> None:
    """Load a backup. If it fails, nothing has changed."""
    from kernelhub import hub

    with hub.opened(), tempfile.TemporaryDirectory(dir=paths.home()) as scratch:
        from django.db import connection

        source, script = str(file.resolve()), f"{scratch}/restore.sql"
        if " optimizer_run " not in _client("pg_restore", "--list", source, status=shared.BAD_INPUT):
            shared.fail(f"{file} is not a backup of KernelHub.")
        plain = ["--no-owner", "--no-privileges", "--no-comments", f"--file={script}"]
        _client("pg_restore", *plain, source, status=shared.BAD_INPUT)
        with hub.exclusively():
            _refuse_to_overwrite(force)
            tables = ", ".join(map(connection.ops.quote_name, connection.introspection.table_names()))
            at_once = ["--no-psqlrc", "--single-transaction", "--set=ON_ERROR_STOP=1"]
            _client("psql", *at_once, f"--command=DROP TABLE {tables} CASCADE", f"--file={script}")
        connection.close()
        hub.prepare_database()
        _release_workers()
    typer.echo(f"Restored {file}")


def _refuse_to_overwrite(force: bool) -> None:
    from apps.accounts.models import User
    from apps.benchmarks.models import Task
    from apps.memory.models import Annotation, Origin, Revision
    from apps.optimizer.models import Worker
    from kernelhub.host import hub_is_running

    if hub_is_running() or Worker.objects.online().exists():
        shared.fail("workers are running on this database. Stop them first.", shared.FAILED)
    own = (User.objects, Task.objects, Annotation.objects, Revision.objects.exclude(origin=Origin.LIBRARY))
    if not force and any(rows.exists() for rows in own):
        shared.fail("this hub already holds data. Pass --force to replace it.", shared.FAILED)


def _release_workers() -> None:
    """Those in the backup belong to the hub that it was taken from."""
    from apps.optimizer.models import Worker

    Worker.objects.retire()


def _client(program: str, *arguments: str, status: int = shared.FAILED) -> str:
    """Run one of PostgreSQL's programs. The password goes by the environment, which other users cannot list."""
    from django.conf import settings
    from psycopg.conninfo import make_conninfo

    from kernelhub import hub, postgres

    database = settings.DATABASES["default"]
    address = {"dbname": database["NAME"], "user": database["USER"], "host": database["HOST"], "port": database["PORT"]}
    conninfo = make_conninfo(**{key: value for key, value in (address | database["OPTIONS"]).items() if value})
    # The bundled programs have no TLS, which an outside server may ask for.
    path = (not hub.is_embedded() and shutil.which(program)) or postgres.binaries() / program
    target = [] if program == "pg_restore" else [f"--dbname={conninfo}", "--no-password"]
    secret = {"PGPASSWORD": database["PASSWORD"]} if database["PASSWORD"] else {}
    command = [path, *target, *arguments]
    done = subprocess.run(command, env=os.environ | secret, capture_output=True, text=True, errors="replace")
    if done.returncode:
        shared.fail(done.stderr.strip(), status)
    return done.stdout
