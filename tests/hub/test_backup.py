"""Each file in releases/ is a backup that that release wrote, with rows in every table that it uses. None changes."""

import os
import re
import subprocess
from collections import Counter
from contextlib import suppress
from pathlib import Path
from urllib.parse import urljoin

import httpx2
import psycopg
import pytest
from django.urls import Resolver404, resolve
from psycopg import sql

from kernelhub import postgres
from tests.hub import cast
from tests.hub.process import hub, run, until
from tests.optimizer.llm_server import LlmServer, reply

RELEASES = sorted(Path(__file__).with_name("releases").glob("*.dump"))
PASSWORD, TOKEN = "kept-since-0.1.0", "kh_" + "0" * 64
UNDER_WAY = 6  # The run whose worker waited for the LLM when the backup was taken.
# Restoring frees the queue, and each release brings its own priors for the shipped memory.
RENEWED = {"optimizer_worker", "optimizer_ticket", "memory_direction", "memory_transition", "memory_strategy"}
SCHEMA = (
    "SELECT sequencename, last_value FROM pg_sequences",
    "SELECT indexdef FROM pg_indexes WHERE schemaname = 'public'",
    "SELECT conname, contype FROM pg_constraint WHERE connamespace = 'public'::regnamespace",
)


def rows(address):
    with psycopg.connect(address) as database:
        tables = [name for (name,) in database.execute("SELECT tablename FROM pg_tables WHERE schemaname = 'public'")]
        query = sql.SQL("SELECT to_jsonb(t) FROM {} t ORDER BY 1")
        return {table: [row for (row,) in database.execute(query.format(sql.Identifier(table)))] for table in tables}


def content(address):
    with psycopg.connect(address) as database:
        return rows(address), [sorted(database.execute(query)) for query in SCHEMA]


def execute(address, statement):
    with psycopg.connect(address, autocommit=True) as database:
        database.execute(statement)


def another_database(address, name):
    execute(address, f"CREATE DATABASE {name}")
    return f"{address.rpartition('/')[0]}/{name}"


@pytest.fixture(scope="module", params=RELEASES, ids=lambda path: path.stem)
def upgraded(request, tmp_path_factory):
    """A home into which a release's backup was restored, its database, and the rows as that release left them."""
    home = tmp_path_factory.mktemp("upgraded")
    with postgres.running(home) as address:
        restored = run(home, "restore", request.param)
        assert restored.returncode == 0, restored.stderr
        original = another_database(address, "original")
        subprocess.run([postgres.binaries() / "pg_restore", f"--dbname={original}", request.param], check=True)
        yield home, address, rows(original)


def test_an_upgrade_keeps_every_stored_value(upgraded):
    _, address, before = upgraded
    after = rows(address)
    for table, old in before.items():
        if old and table not in RENEWED:
            kept = [{column: row[column] for column in old[0]} for row in after[table]]
            assert [row for row in old if row not in kept] == [], table
    assert {row["run_id"] for row in after["optimizer_ticket"]} == {row["run_id"] for row in before["optimizer_ticket"]}


@pytest.mark.parametrize("upgraded", RELEASES[-1:], ids=["latest"], indirect=True)
def test_a_backup_restores_identically_and_overwrites_nothing_unasked(upgraded, tmp_path):
    (old, source, _), new, file, damaged = upgraded, tmp_path, tmp_path / "hub backup", tmp_path / "damaged"
    assert run(old, "backup", file).returncode == 0
    assert file.stat().st_mode & 0o077 == 0
    with postgres.running(new) as target:
        whole, refused = file.read_bytes(), run(new, "backup", file)
        assert (refused.returncode, "is no hub" in refused.stderr, file.read_bytes()) == (1, True, whole)
        assert rows(target) == {}
        assert run(new, "memory", "export", tmp_path / "memory").returncode == 0  # Makes the tables.
        assert ("is empty" in run(new, "backup", file).stderr, file.read_bytes()) == (True, whole)
        execute(target, "CREATE TABLE ledger (id int)")
        refused = run(new, "restore", file)
        assert (refused.returncode, "ledger" in refused.stderr) == (1, True)
        with psycopg.connect(target, application_name="kernelhub"):
            assert "Stop them first" in run(new, "restore", file, "--force").stderr
        execute(target, "DROP TABLE ledger")
        assert run(new, "restore", file).returncode == 0
        assert content(target) == content(source)

        execute(target, "UPDATE benchmarks_task SET name = 'Newer'")
        before = content(target)
        damaged.write_bytes(file.read_bytes()[:-20_000])
        refused = run(new, "restore", file)
        assert (refused.returncode, "--force" in refused.stderr) == (1, True)
        assert run(new, "restore", damaged, "--force").returncode == 2
        assert content(target) == before

        execute(target, "INSERT INTO django_migrations (app, name, applied) VALUES ('memory', '9999_later', now())")
        assert run(new, "backup", tmp_path / "later").returncode == 0
        for command in (["worker"], ["restore", tmp_path / "later", "--force"]):
            refused = run(new, *command)
            assert (refused.returncode, "a later release" in refused.stderr) == (1, True)
        assert run(new, "restore", file, "--force").returncode == 0
        assert content(target) == content(source)


def test_a_backup_takes_the_place_of_nothing_but_a_backup(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    (notes := tmp_path / "notes").write_text("Precious")
    with postgres.running(tmp_path) as address:
        payroll = subprocess.check_output([postgres.binaries() / "pg_dump", "--format=custom", address])
    (foreign := tmp_path / "payroll.dump").write_bytes(payroll)
    assert [run(tmp_path, "backup", file).returncode for file in (pipe, notes, foreign)] == [2, 2, 2]
    assert (pipe.is_fifo(), notes.read_text(), foreign.read_bytes()) == (True, "Precious", payroll)


@pytest.mark.parametrize("command", [["backup", "new.dump"], ["worker"]])
def test_a_command_that_has_lost_the_hubs_variables_makes_no_new_hub(tmp_path, command):
    done = run(tmp_path, *command)
    assert (done.returncode, "there is no hub" in done.stderr, list(tmp_path.iterdir())) == (1, True, [])
    with postgres.running(tmp_path) as address:
        assert ("there is no hub" in run(tmp_path, *command).stderr, rows(address)) == (True, {})


def test_a_backup_moves_between_schemas_and_takes_no_other_hub_along(tmp_path):
    with postgres.running(tmp_path) as plain:
        own, file, whole = another_database(plain, "own"), tmp_path / "own.dump", tmp_path / "whole.dump"
        execute(own, 'CREATE SCHEMA "our hub"; CREATE SCHEMA extras; CREATE EXTENSION vector SCHEMA extras')
        execute(own, "CREATE SCHEMA another; CREATE TABLE another.optimizer_run ()")
        execute(own, 'ALTER DATABASE own SET search_path = "our hub", extras')
        assert run(tmp_path, "restore", RELEASES[-1], environment={"DATABASE_URL": own}).returncode == 0
        execute(own, "UPDATE benchmarks_task SET name = 'our hub.public.vector'")
        assert run(tmp_path, "backup", file, environment={"DATABASE_URL": own}).returncode == 0
        subprocess.run([postgres.binaries() / "pg_dump", "--format=custom", f"--file={whole}", own], check=True)
        assert "the schemas another, our hub" in run(tmp_path, "restore", whole).stderr
        assert run(tmp_path, "restore", file).returncode == 0
        assert {row["name"] for row in rows(plain)["benchmarks_task"]} == {"our hub.public.vector"}


def links(client, start):
    """Follow every link, but to only so many of the shipped memory's pages of each kind."""
    waiting, seen, kinds = [start], {start}, Counter()
    while waiting:
        yield (url := waiting.pop()), (page := client.get(url))
        for link in re.findall(r'href="([^"#?]+)', page.text) if "html" in page.headers["Content-Type"] else []:
            with suppress(Resolver404):
                kind = resolve(link := urljoin(url, link)).view_name
                if link not in seen and kinds[kind] < (5 if kind.startswith("memory:") else 20):
                    kinds[kind] += 1
                    seen.add(link)
                    waiting.append(link)


def test_an_upgraded_hub_opens_whole_and_goes_on_with_its_runs(upgraded):
    home, _, before = upgraded
    with (
        LlmServer(reply(cast.WRONG)) as server,
        hub(home, environment=server.environment) as running,
        httpx2.Client(base_url=running.url, timeout=60, trust_env=False) as client,
    ):
        client.get("/login/")
        form = {"login": "owner", "password": PASSWORD, "csrfmiddlewaretoken": client.cookies["kernelhub_csrf"]}
        assert client.post("/login/", data=form).headers["Location"] == "/"
        statuses = {url: page.status_code for url, page in links(client, "/")}
        stored = {
            "/api/v1/evaluations/{id}/": before["benchmarks_evaluation"],
            "/evaluations/{id}/": before["benchmarks_evaluation"],
            "/api/v1/runs/{run_id}/steps/{number}/": before["optimizer_step"],
            "/api/v1/runs/{id}/": before["optimizer_run"],
            "/memory/annotations/{id}/": before["memory_annotation"],
            "/memory/revisions/{id}/": [row for row in before["memory_revision"] if row["origin"] != "library"],
        }
        for url in (pattern.format(**row) for pattern, found in stored.items() for row in found):
            statuses[url] = client.get(url, headers={"Authorization": f"Bearer {TOKEN}"}).status_code
        assert {url: status for url, status in statuses.items() if status >= 400} == {}
        assert {"/runs/1/steps/1/", "/runs/2/steps/4/", "/kernels/1/", "/leaderboards/1/"} <= set(statuses)
        until(lambda: client.get(f"/api/v1/runs/{UNDER_WAY}/steps/1/").json()["verdict"] == "rejected")
        assert f"run {UNDER_WAY}: judging step 1" in running.stderr
