"""pg_dump's archives of the hub's database: writing, checking and loading one."""

import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from django.conf import settings
from django.db import connection
from psycopg.conninfo import make_conninfo

from kernelhub import hub, paths, postgres
from kernelhub.commands import shared

RUNS = "optimizer_run"
BUNDLED_VERSION = 18
MAGIC = b"PGDMP"
OTHER_HUBS = f"""
    SELECT relnamespace::regnamespace::text FROM pg_class WHERE relname = '{RUNS}' AND oid <> '{RUNS}'::regclass
"""
# Servers before PostgreSQL 17 refuse the first. The second would leave no schema to create tables in.
UNWANTED = (b"SET transaction_timeout", b"SELECT pg_catalog.set_config('search_path'")


def write(file: Path) -> None:
    """The file that was there stays until the new one is whole. Raises OSError."""
    with connection.cursor() as cursor:
        others = [f"--exclude-schema={name}" for (name,) in cursor.execute(OTHER_HUBS)]
    with tempfile.TemporaryDirectory(dir=file.resolve().parent) as scratch:
        draft = Path(scratch, "draft")
        draft.touch(mode=0o600)
        _client("pg_dump", "--format=custom", "--compress=1", *others, f"--file={draft}")
        draft.replace(file.resolve())


def hubs_in(file: Path) -> list[str]:
    """The schemas in which it has a hub's tables."""
    return re.findall(rf"(?m)^\d+; 1259 \d+ TABLE (.+) {RUNS} ", _read(file, "--list"))  # 1259 is pg_class.


def check(file: Path) -> str:
    """The schema to restore."""
    if not (found := hubs_in(file)):
        shared.fail(f"{file} is not a backup of KernelHub.")
    with connection.cursor() as cursor:
        (schema,) = found if len(found) == 1 else cursor.execute("SELECT current_schema()").fetchone()
    if schema not in found:
        shared.fail(f"{file} holds the hubs of the schemas {', '.join(found)}. Restore into a schema of one's name.")
    rows = _read(file, "--data-only", f"--schema={schema}", "--table=django_migrations", "--file=-")
    hub.refuse_later_release(re.findall(r"(?m)^\d+\t(\w+)\t(\w+)\t", rows), str(file))
    return str(schema)


def load(file: Path, schema: str) -> None:
    """All or nothing, in place of this database's tables. The archive's other schemas and extensions are left out."""
    with tempfile.TemporaryDirectory(dir=paths.home()) as scratch:
        original, script = Path(scratch, "original.sql"), Path(scratch, "restore.sql")
        _read(file, "--no-owner", "--no-privileges", "--no-comments", f"--schema={schema}", f"--file={original}")
        with original.open("rb") as lines, script.open("wb") as text:
            text.writelines(_portable(lines, schema))
        original.unlink()
        tables = ", ".join(map(connection.ops.quote_name, connection.introspection.table_names()))
        clearing = [f"--command=DROP TABLE {tables} CASCADE"] if tables else []
        at_once = ["--no-psqlrc", "--single-transaction", "--set=ON_ERROR_STOP=1"]
        _client("psql", *at_once, *clearing, "--command=CREATE EXTENSION IF NOT EXISTS vector", f"--file={script}")


def _portable(lines: Iterable[bytes], schema: str) -> Iterator[bytes]:
    """Names lose their schemas, since this database may keep the tables and pgvector in others."""
    qualifier = re.compile(rb'(?<![\w"])"?%b"?\.|(?:\w+|"[^"]+")\.(?=vector)' % re.escape(schema.encode()))
    is_data = False
    for line in lines:
        if is_data:
            is_data = line != b"\\.\n"
            yield line
        elif not line.startswith(UNWANTED):
            is_data = line.startswith(b"COPY ")
            yield qualifier.sub(b"", line)


def _read(file: Path, *options: str) -> str:
    return _run([postgres.binaries() / "pg_restore", *options, file.resolve()], {}, shared.BAD_INPUT)


def _client(program: str, *arguments: str) -> None:
    """Run one of PostgreSQL's programs. The password goes by the environment, which other users cannot list."""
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
