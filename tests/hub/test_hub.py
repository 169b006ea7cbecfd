import json
import os
import re
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, closing
from importlib.metadata import version
from urllib.parse import urlsplit
from urllib.request import urlopen

import psutil
import psycopg
import pytest
import typer
from django.db import connection, connections

from apps.benchmarks.judge.client import NICENESS
from apps.benchmarks.models import Task
from apps.optimizer.models import Run, Status, Worker
from apps.optimizer.models.queue import LEASE
from kernelhub import environment, postgres
from kernelhub import hub as opening
from kernelhub.supervisor import is_alive
from tests.hub import cast
from tests.hub.process import Command, hub, kill, kill_database, processes_of, run, those, until
from tests.optimizer.llm_server import KEY, LlmServer, failure, reply


def query(home, sql):
    with psycopg.connect((home / "postgres" / "url").read_text()) as database:
        return database.execute(sql).fetchall()


def test_a_hub_serves_outlasts_kills_and_stops_without_a_trace(tmp_path):
    home, task = tmp_path / "a home", tmp_path / "task.py"
    task.write_text(cast.TASK)

    def crash_database(prompt):
        kill_database(home)
        return reply(cast.GOOD)

    def kill_everything_but_the_supervisor(prompt):
        forks = running.forks()
        kill(psutil.Process(running.process.pid).children())
        until(lambda: not any(map(is_alive, forks)))
        return "Nobody reads this."

    script = [crash_database, kill_everything_but_the_supervisor, failure(500, "Oops."), reply(cast.SLOW)]
    with (
        LlmServer(*script, lambda prompt: time.sleep(300)) as server,
        hub(home, environment=server.environment) as running,
    ):
        assert b"<form" in urlopen(running.expect(r"http\S+/join/\S+")[0]).read()
        supervisor = psutil.Process(running.process.pid)
        (server_of_verdicts,) = those(supervisor.children(), lambda p: "apps.benchmarks.judge.server" in p.cmdline())
        assert server_of_verdicts.nice() == min(19, supervisor.nice() + NICENESS)
        with Command(home, "optimize", task, "--device", "cpu", "--no-recipes") as command:
            command.expect(r"Step 2 .*×")
            assert not psutil.Process(command.process.pid).children(), "it uses the hub's workers"
            assert urlopen(f"{running.url}/healthz").status == 200
            until(lambda: len(server.requests) == 5)
        assert len(running.forks()) > 6
        assert not those([supervisor, *running.forks()], lambda p: "libtorch" in str(p.memory_maps()))
        assert query(home, "SELECT status, tokens FROM optimizer_run") == [("cancelled", 240)]
        assert query(home, "SELECT status FROM optimizer_step ORDER BY id") == [("judged",), ("judged",), ("writing",)]
        assert query(home, "SELECT count(*) FROM memory_evidence") == [(2,)]
        assert running.interrupt() == 0
        assert KEY not in running.stdout + running.stderr
    until(lambda: not processes_of(home), seconds=60)


@pytest.mark.django_db(transaction=True)
def test_a_worker_needs_only_the_databases_address_and_dies_whole(tmp_path, settings):
    address = urlsplit(os.environ["DATABASE_URL"])
    variables = {"DATABASE_URL": address._replace(path=connection.settings_dict["NAME"]).geturl()}
    with Command(tmp_path, "worker", environment=variables) as command:
        command.expect("The workers are running")
        revision = Task.objects.create(name="Sum").revise(cast.TASK)
        preflight = Run.objects.preflight(revision, Worker.objects.get(local_id="cpu").device)
        until(lambda: not Run.objects.active().exists())
        command.process.kill()
    preflight.refresh_from_db()
    assert (preflight.status, preflight.baseline.verdict) == (Status.FINISHED, "correct")
    assert (tmp_path / "secret-key").read_text() != settings.SECRET_KEY
    assert not (tmp_path / "postgres").exists()
    until(lambda: not processes_of(tmp_path), seconds=60)


def test_a_port_in_use_is_named_before_anything_starts(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = run(tmp_path, "up", "--port", taken.getsockname()[1])
    assert (done.returncode, "already in use" in done.stderr, list(tmp_path.iterdir())) == (1, True, [])


def test_a_database_that_is_down_is_reported_without_its_password(tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"postgresql://hub:hunter2hunter2@127.0.0.1:{closed.getsockname()[1]}/hub"
        done = run(tmp_path, "worker", environment={"DATABASE_URL": address})
    assert done.returncode == 1
    assert done.stderr.startswith("Error: the database failed")
    assert "hunter2" not in done.stderr


def test_a_host_that_would_take_the_last_connections_is_refused(tmp_path):
    with postgres.running(tmp_path) as address, ExitStack() as stack:
        for _ in range(150):
            stack.enter_context(psycopg.connect(address))
        done = run(tmp_path, "worker", "--only", "cpu", "--slots", 32, environment={"DATABASE_URL": address})
    assert done.returncode == 1
    assert re.search("need 34 connections.* can spare 26.*max_connections", done.stderr)


def test_a_roles_own_limit_on_connections_counts(tmp_path):
    with postgres.running(tmp_path) as address, psycopg.connect(address, autocommit=True) as database:
        database.execute("ALTER ROLE kernelhub CONNECTION LIMIT 24")
        done = run(tmp_path, "worker", "--only", "cpu", "--slots", 1, environment={"DATABASE_URL": address})
    assert "need 3 connections, and the database can spare 2." in done.stderr


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("DATABASE_URL", f"postgresql://hub:hunter{sign}2@localhost/hub") for sign in "/?"),
        ("DATABASE_URL", "postgresql://hub:hunter@localhost"),
        ("KERNELHUB_URL", "https://[x"),
        ("KERNELHUB_PROXIES", "yes"),
        ("KERNELHUB_HOME", "/dev/null"),
    ],
)
def test_a_bad_setting_is_named_and_not_quoted(tmp_path, name, value):
    done = run(tmp_path, "worker", environment={"DATABASE_URL": os.environ["DATABASE_URL"], name: value})
    assert re.fullmatch(f"Error: .*{name}.*\n", done.stderr)
    assert "hunter" not in done.stderr


@pytest.mark.parametrize(
    ("url", "key", "value"),
    [
        ("postgresql://hub:p#x@localhost/hub", "PASSWORD", "p#x"),
        ("postgresql:///?service=hub", "OPTIONS", {"service": "hub"}),
        ("postgresql://hub@%2Frun%2Fpostgresql/hub", "NAME", "hub"),
    ],
)
def test_an_unusual_database_address_is_read(url, key, value):
    assert environment.database(url)[key] == value


def test_a_secret_may_begin_with_a_dollar(monkeypatch):
    monkeypatch.setenv("SECRET", "$HOME")
    assert environment.text("SECRET") == "$HOME"


def test_a_wrong_host_is_logged_with_the_setting_that_mends_it(client, caplog):
    assert client.get("/login/", headers={"Host": "other.example.org"}).status_code == 400
    assert ("KERNELHUB_URL" in caplog.text, "ALLOWED_HOSTS" in caplog.text) == (True, False)


def test_under_nohup_a_hang_up_stops_nothing():
    script = "from kernelhub import hub; import os\nwith hub.opened(prepared=False): os.kill(os.getpid(), 1)"
    assert subprocess.run(["nohup", sys.executable, "-c", script], capture_output=True).returncode == 0


def test_both_ends_of_a_connection_give_up_on_a_silent_peer_within_a_lease(db):
    opening.set_up_django()
    with closing(connections.create_connection("default")) as fresh, fresh.cursor() as cursor:
        (server,) = cursor.execute("SELECT current_setting('tcp_user_timeout')::int").fetchone()
        with socket.socket(fileno=os.dup(fresh.connection.fileno())) as ours:
            client = ours.getsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT)
    assert 0 < server == client < LEASE.total_seconds() * 1000


def test_too_old_a_pgvector_is_named(db, monkeypatch, capsys):
    opening.require_pgvector()
    monkeypatch.setattr(opening, "OLDEST_PGVECTOR", [0, 100])
    with pytest.raises(typer.Exit):
        opening.require_pgvector()
    assert "needs pgvector 0.100, and has 0." in capsys.readouterr().err


def test_the_version_is_that_of_the_installed_package(tmp_path):
    assert run(tmp_path, "--version").stdout == f"{version('kernelhub')}\n"


def test_help_imports_nothing_heavy():
    probe = "import json, sys, kernelhub.cli; print(json.dumps(list(sys.modules)))"
    modules = json.loads(subprocess.check_output([sys.executable, "-c", probe]))
    assert not {"django", "gunicorn", "numpy", "openai", "psycopg", "torch"} & set(modules)
