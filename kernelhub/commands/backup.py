"""`kernelhub backup` and `kernelhub restore`. All that the hub stores is in its database."""

import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from kernelhub import paths
from kernelhub.commands import shared

RUNS = "optimizer_run"
BUNDLED_VERSION = 18


def backup(file: Annotated[Path, typer.Argument(dir_okay=False, help="The file to write.")]) -> None:
    """Write everything that is stored to one file. The hub may be running."""
    from kernelhub import hub

    if file.exists() and not file.is_file():
        shared.fail(f"cannot write {file}: it is not a regular file.")
    with hub.opened(prepared=False):  # A backup may be the way back from an upgrade.
        if RUNS not in _tables():
            hub.prepare_database()
        source = f"the hub in {paths.home()}" if hub.is_embedded() else "the hub at DATABASE_URL"
        # As under cron or sudo, where the hub's variables are missing.
        if (is_empty := not _holds_own_data()) and file.exists() and file.stat().st_size:
            remedy = "If you meant another, set KERNELHUB_HOME or DATABASE_URL."
            shared.fail(f"{source} is empty, so {file} was kept. {remedy}", shared.FAILED)
        try:
            with tempfile.TemporaryDirectory(dir=file.resolve().parent) as scratch:
                draft = Path(scratch, "draft")
                draft.touch(mode=0o600)
                _client("pg_dump", "--format=custom", f"--file={draft}")
                draft.replace(file.resolve())
        except OSError as error:
            shared.fail(f"cannot write {file}: {error.strerror}")
    typer.echo(f"Wrote {file} from {source}" + ", which is empty" * is_empty)


def restore(
    file: Annotated[Path, typer.Argument(exists=True, dir_okay=False, help="A file that `backup` wrote.")],
    force: Annotated[bool, typer.Option("--force", help="Replace the data that is there.")] = False,
) -> None:
    """Load a backup. If it fails, nothing has changed."""
    from kernelhub import hub

    with hub.opened(prepared=False), tempfile.TemporaryDirectory(dir=paths.home()) as scratch:
        from django.db import connection

        script = Path(scratch, "restore.sql")
        _check_archive(file)
        _unpack(file, script)
        with hub.exclusively():
            _refuse_to_overwrite(force)
            tables = ", ".join(map(connection.ops.quote_name, _tables()))
            clearing = [f"--command=DROP TABLE {tables} CASCADE"] if tables else []
            at_once = ["--no-psqlrc", "--single-transaction", "--set=ON_ERROR_STOP=1"]
            _client("psql", *at_once, *clearing, f"--file={script}")
        connection.close()
        hub.prepare_database()
        _release_workers()
    typer.echo(f"Restored {file}")


def _tables() -> list[str]:
    from django.db import connection

    return connection.introspection.table_names()


def _check_archive(file: Path) -> None:
    from kernelhub import hub

    if f" {RUNS} " not in _read(file, "--list"):
        shared.fail(f"{file} is not a backup of KernelHub.")
    rows = _read(file, "--data-only", "--table=django_migrations", "--file=-")
    hub.refuse_later_release(re.findall(r"(?m)^\d+\t(\w+)\t(\w+)\t", rows), str(file))


def _unpack(file: Path, script: Path) -> None:
    _read(file, "--no-owner", "--no-privileges", "--no-comments", f"--file={script}")
    with script.open("r+b") as text:  # Servers before PostgreSQL 17 refuse this setting.
        head = text.read(2048).replace(b"\nSET transaction_timeout", b"\n--- transaction_timeout")
        text.seek(0)
        text.write(head)


def _read(file: Path, *options: str) -> str:
    from kernelhub import postgres

    return _run([postgres.binaries() / "pg_restore", *options, file.resolve()], {}, shared.BAD_INPUT)


def _holds_own_data() -> bool:
    from apps.accounts.models import User
    from apps.benchmarks.models import Task
    from apps.memory.models import Annotation, Origin, Revision

    own = (User.objects, Task.objects, Annotation.objects, Revision.objects.exclude(origin=Origin.LIBRARY))
    return any(rows.exists() for rows in own)


def _refuse_to_overwrite(force: bool) -> None:
    from django.db import connection

    from apps.optimizer.models import Worker
    from kernelhub.host import hub_is_running

    tables = _tables()
    if hub_is_running() or (RUNS in tables and Worker.objects.online().exists()):
        shared.fail("workers are running on this database. Stop them first.", shared.FAILED)
    if force:
        return
    if _holds_own_data() if RUNS in tables else tables:
        shared.fail("this hub already holds data. Pass --force to replace it.", shared.FAILED)
    if others := sorted(set(tables) - {*connection.introspection.django_table_names(), "django_migrations"}):
        shared.fail(f"the database has other tables, such as {others[0]}. Pass --force to drop them.", shared.FAILED)


def _release_workers() -> None:
    """Those in the backup belong to the hub that it was taken from."""
    from apps.optimizer.models import Worker

    Worker.objects.retire()


def _client(program: str, *arguments: str) -> None:
    """Run one of PostgreSQL's programs. The password goes by the environment, which other users cannot list."""
    from django.conf import settings
    from django.db import connection
    from psycopg.conninfo import make_conninfo

    from kernelhub import postgres

    database, server = settings.DATABASES["default"], connection.connection
    address = {"dbname": database["NAME"], "user": database["USER"], "host": database["HOST"], "port": database["PORT"]}
    conninfo = make_conninfo(**{key: value for key, value in (address | database["OPTIONS"]).items() if value})
    needs_own = server.pgconn.ssl_in_use or server.info.server_version // 10_000 > BUNDLED_VERSION
    if not (path := shutil.which(program) if needs_own else postgres.binaries() / program):
        shared.fail(f"this server needs PostgreSQL's own {program} on PATH: the bundled one is too old or has no TLS.")
    secret = {"PGPASSWORD": database["PASSWORD"]} if database["PASSWORD"] else {}
    _run([path, f"--dbname={conninfo}", "--no-password", *arguments], secret, shared.FAILED)


def _run(command: list[str | Path], environment: dict[str, str], status: int) -> str:
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, errors="replace")
    if done.returncode:
        shared.fail(done.stderr.strip(), status)
    return done.stdout
