import psycopg
import pytest
from psycopg import sql

from kernelhub import postgres
from tests.hub.process import run


def content(address):
    with psycopg.connect(address) as database:
        tables = [name for (name,) in database.execute("SELECT tablename FROM pg_tables WHERE schemaname = 'public'")]
        rows = sql.SQL("SELECT t::text FROM {} t ORDER BY 1")
        return {table: database.execute(rows.format(sql.Identifier(table))).fetchall() for table in tables}


def add_task(address, name):
    with psycopg.connect(address) as database:
        columns = "benchmarks_task (name, suite, visibility, created_at)"
        database.execute(f"INSERT INTO {columns} VALUES (%s, '', 'organization', now())", [name])


@pytest.fixture
def homes(tmp_path):
    for name in ("old", "new"):
        (tmp_path / name).mkdir()
    return tmp_path / "old", tmp_path / "new"


def test_a_backup_restores_identically_and_overwrites_nothing_unasked(homes, tmp_path):
    (old, new), file, damaged = homes, tmp_path / "hub backup", tmp_path / "damaged"
    with postgres.running(old) as source, postgres.running(new) as target:
        assert run(old, "backup", file).returncode == 0
        add_task(source, "Größe\t'1'")
        assert run(old, "backup", file).returncode == 0
        assert file.stat().st_mode & 0o077 == 0
        assert run(new, "restore", file).returncode == 0
        assert content(target) == content(source)

        add_task(target, "Newer")
        before = content(target)
        damaged.write_bytes(file.read_bytes()[:-20_000])
        refused = run(new, "restore", file)
        assert (refused.returncode, "--force" in refused.stderr) == (1, True)
        assert run(new, "restore", damaged, "--force").returncode == 2
        assert content(target) == before
        assert run(new, "restore", file, "--force").returncode == 0
        assert content(target) == content(source)
