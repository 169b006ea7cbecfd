"""On a file system of its own that really is full. Mounting one needs root."""

import secrets
import shutil
import subprocess
from contextlib import suppress

import httpx2
import psycopg
import pytest

from tests.hub import cast
from tests.hub.process import hub, run, until
from tests.hub.test_backup import RELEASES, TOKEN, UNDER_WAY, execute
from tests.optimizer.llm_server import LlmServer, reply

NEEDS_ROOM = cast.kernel(
    6, prelude="import tempfile\nwith tempfile.TemporaryFile() as build:\n    build.write(bytes(100 << 20))\n"
)


@pytest.fixture
def disk(tmp_path):
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=400m", "tmpfs", tmp_path], capture_output=True).returncode:
        pytest.skip("cannot mount a file system")
    yield tmp_path
    subprocess.run(["umount", "--lazy", tmp_path], check=True)


def fill(disk, leaving):
    with (disk / "filler").open("ab", buffering=0) as filler, suppress(OSError):
        while shutil.disk_usage(disk).free >= leaving:
            filler.write(bytes(1 << 20))


def test_a_full_disk_is_named_blames_no_kernel_and_loses_nothing(disk):
    home, backup = disk / "home", disk / "hub.dump"
    assert run(home, "restore", RELEASES[0]).returncode == 0
    shutil.copy(RELEASES[0], backup)
    fill(disk, leaving=64 << 20)
    with (
        LlmServer(reply(NEEDS_ROOM)) as server,
        hub(home, environment=server.environment) as running,
        httpx2.Client(base_url=f"{running.url}/api/v1", timeout=60, trust_env=False) as api,
    ):
        api.headers["Authorization"] = f"Bearer {TOKEN}"
        running.expect(f"run {UNDER_WAY}: cpu is out of service. The disk of KERNELHUB_HOME is full")

        fill(disk, leaving=0)
        stored = []
        while len(stored) < 50:
            source = f"{cast.TASK}# {secrets.token_hex(100_000)}\n"
            if not (answer := api.post("/tasks/", json={"name": "Large", "source": source})).is_success:
                break
            stored.append(source)
        assert (answer.status_code, "disk is full" in answer.json()["detail"]) == (507, True)
        failed = run(home, "backup", backup)
        assert (failed.returncode, "No space left" in failed.stderr or "is full" in failed.stderr) == (1, True)
        assert backup.read_bytes() == RELEASES[0].read_bytes()

        (disk / "filler").unlink()
        until(lambda: api.get("/me/").is_success)
        address = (home / "postgres" / "url").read_text()
        execute(address, "UPDATE optimizer_worker SET checkup_at = now() WHERE checkup_at IS NOT NULL")
        assert until(lambda: api.get(f"/runs/{UNDER_WAY}/steps/1/").json()["verdict"]) == "correct"
        assert len(server.requests) == 1
        with psycopg.connect(address) as database:
            kept = database.execute("SELECT source FROM benchmarks_taskrevision ORDER BY id").fetchall()
            tasks = database.execute("SELECT count(*) FROM benchmarks_task WHERE name = 'Large'").fetchone()
        assert ([source for (source,) in kept[4:]], tasks) == (stored, (len(stored),))
