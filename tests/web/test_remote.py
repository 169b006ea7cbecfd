import json

import pytest
from typer.testing import CliRunner

from apps.benchmarks.models import Device
from apps.optimizer.models import Run
from kernelhub.commands import remote
from tests.memory.verdicts import CPU, TASK
from tests.web.world import bearer, finished_run


@pytest.fixture
def command(live_server, owner, device):
    environment = {"KERNELHUB_URL": live_server.url, "KERNELHUB_TOKEN": bearer(owner)["Authorization"].split()[1]}
    return lambda *arguments, **changes: CliRunner(env=environment | changes).invoke(remote.app, [*map(str, arguments)])


@pytest.fixture
def task(tmp_path):
    (tmp_path / "norm.py").write_text(TASK)
    return tmp_path / "norm.py"


def test_a_task_is_submitted_followed_and_cancelled(command, task, team):
    cpu = Device.objects.register(CPU)
    started = command("submit", task, "--device", "xeon", "--team", team.name, "--steps", 2, "--no-wait", "--json")
    run = Run.objects.get(pk=json.loads(started.stdout)["id"])
    assert (run.device, run.max_steps, run.revision.task.private) == (cpu, 2, True)
    assert "no worker" in command("status", run.pk).stdout
    assert "cancelled" in command("cancel", run.pk).stdout
    assert command("status", run.pk, "--wait").exit_code == 1
    assert "no confirmed kernel" in command("download", run.pk, "--out", task.with_name("kernel.py")).stderr


def test_waiting_ends_with_the_run_and_the_download_overwrites_nothing(command, revision, owner, task, monkeypatch):
    run = finished_run(revision, owner)
    Run.objects.update(status="running")
    monkeypatch.setattr(remote.time, "sleep", lambda seconds: Run.objects.update(status="finished"))
    assert "finished; 2.00× eager, confirmed" in command("status", run.pk, "--wait").stdout
    command("download", run.pk, "--out", task.with_name("kernel.py"))
    assert task.with_name("kernel.py").read_text() == run.result.kernel.source
    assert (command("download", run.pk, "--out", task).exit_code, task.read_text()) == (2, TASK)


def test_mistakes_are_named(command, task):
    mistakes = {
        "set KERNELHUB_URL": command("status", 1, KERNELHUB_URL=""),
        "set KERNELHUB_TOKEN": command("status", 1, KERNELHUB_TOKEN=""),
        "Invalid token": command("status", 1, KERNELHUB_TOKEN="kh_wrong"),
        "404": command("status", 1),
        "devices: H100": command("submit", task, "--device", "tpu"),
        "Yours: Inference": command("submit", task, "--team", "Vision"),
    }
    for cause, result in mistakes.items():
        assert (result.exit_code, cause in result.stderr) == (2, True), result.stderr
