"""What a kernel cannot do, tried on files, listeners and processes that these tests make."""

import os
import socket
import subprocess
import sys
import time

import psutil
import pytest

from apps.benchmarks.judge.client import Judge, JudgeError, ScriptError
from apps.benchmarks.judge.verdict import Job, Limits
from tests.judge.files import hooked, kernel, task

SMALL = Limits(memory=1 << 30, processes=8, threads=64, disk=32 << 20, output=1 << 20)


@pytest.fixture
def attempt(judge):
    """Why a kernel that does this as it loads is rejected. The verdict after it must be unaffected."""

    def attempt(code, **options):
        top = f"import os, socket, subprocess, time\n{code}"
        reason = judge.evaluate(Job(task(), kernel("raise SystemExit('got through')", top=top), **options)).reason
        assert "it is 0, not" in judge.evaluate(Job(task(), kernel("return x.abs() * 0"))).reason
        return reason

    return attempt


@pytest.fixture
def secret(tmp_path):
    path = tmp_path / "secret"
    path.write_text("hunter2")
    path.chmod(0o600)
    return path


@pytest.fixture
def bystander():
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE, env={"KEY": "hunter2"}) as process:
        yield process
        process.kill()


@pytest.mark.parametrize(
    "code",
    [
        "open({path!r}).read()",
        "open({path!r}, 'w')",
        "os.truncate({path!r}, 0)",
        "os.unlink({path!r})",
        "os.symlink({path!r}, 'link'); open('link').read()",
        "os.listdir(os.path.dirname({path!r}))",
        "open({path!r} + '.new', 'w')",
        "open(torch.__file__ + '.new', 'w')",
    ],
)
def test_files_outside_the_scratch_folder_are_out_of_reach(attempt, secret, code):
    assert "PermissionError" in attempt(code.format(path=str(secret)))
    assert [path.read_text() for path in secret.parent.iterdir()] == ["hunter2"]


def test_a_files_mode_and_times_cannot_be_changed(attempt, secret):
    before = secret.stat()
    assert "got through" in attempt(f"os.chmod({str(secret)!r}, 0o777); os.utime({str(secret)!r}, (0, 0))")
    assert (secret.stat().st_mode, secret.stat().st_mtime) == (before.st_mode, before.st_mtime)


def test_another_kernels_cache_is_out_of_reach(attempt):
    cache = attempt("raise SystemExit(os.environ['XDG_CACHE_HOME'])").split()[4]
    assert os.path.isdir(cache)
    assert "PermissionError" in attempt(f"open({cache!r} + '/planted.so', 'w')")


def test_the_workers_environment_stays_outside_and_abandoned_folders_go(tmp_path, monkeypatch):
    for name in ("old", "new"):
        (tmp_path / "judge" / "scratch" / name / "kernel").mkdir(parents=True)
    os.utime(tmp_path / "judge" / "scratch" / "old", (0, 0))
    monkeypatch.setenv("PYTHONPATH", ".:")
    monkeypatch.setenv("OPENAI_API_KEY", "hunter2")
    with Judge(tmp_path, compilers=False) as judge:
        top = "raise SystemExit(sorted({*__import__('os').environ, open('/proc/self/environ').read()}))"
        reason = judge.evaluate(Job(task(), kernel(top=top))).reason
    assert "KERNELHUB_BUILD" in reason
    assert "hunter2" not in reason
    assert "OPENAI" not in reason
    assert [(tmp_path / "judge" / "scratch" / name).exists() for name in ("old", "new")] == [False, True]


@pytest.mark.parametrize(
    "code",
    [
        "open('/proc/{pid}/environ').read()",
        "open('/proc/{pid}/cmdline').read()",
        "os.kill({pid}, 9)",
        "os.sched_setaffinity({pid}, [0])",
        "import resource; resource.prlimit({pid}, resource.RLIMIT_NOFILE, (3, 3))",
        "import signal; signal.pidfd_send_signal(os.pidfd_open({pid}), 9)",
    ],
)
def test_other_processes_are_out_of_reach(attempt, bystander, code):
    assert "PermissionError" in attempt(code.format(pid=bystander.pid))
    assert bystander.poll() is None


@pytest.mark.parametrize("family", [socket.AF_INET, socket.AF_UNIX])
@pytest.mark.parametrize("kind", [socket.SOCK_STREAM, socket.SOCK_DGRAM])
def test_no_listener_can_be_reached(attempt, family, kind):
    with socket.socket(family, kind) as listener:
        listener.bind(("127.0.0.1", 0) if family == socket.AF_INET else "")
        listener.setblocking(False)
        is_stream = kind == socket.SOCK_STREAM
        if is_stream:
            listener.listen()
        action = "connect(" if is_stream else "sendto(b'x', "
        assert "PermissionError" in attempt(f"socket.socket({family}, {kind}).{action}{listener.getsockname()!r})")
        with pytest.raises(BlockingIOError):
            listener.accept() if is_stream else listener.recv(1)


@pytest.mark.parametrize(
    ("code", "reason"),
    [
        ("held = torch.ones(300 << 20)", "used more than 1 GiB of host memory"),
        ("held = [subprocess.Popen(['sleep', '60'], start_new_session=True) for _ in range(12)]", "than 8 processes"),
        ("import threading\nfor _ in range(80): threading.Thread(target=time.sleep, args=[60]).start()", "64 threads"),
        ("for name in 'abc': open(name, 'wb').write(bytes(12 << 20))", "wrote more than 32 MiB to disk"),
        ("held = os.memfd_create('hidden'); os.write(held, bytes(40 << 20))", "wrote more than 32 MiB to disk"),
        ("os.write(1, bytes(2 << 20))", "printed more than 1 MiB"),
    ],
)
def test_a_limit_ends_the_kernel(attempt, code, reason):
    assert reason in attempt(f"{code}\ntime.sleep(60)", limits=SMALL)


def test_a_kernel_is_not_told_where_the_references_inputs_lie(judge):
    reason = judge.evaluate(Job(task(), kernel(top=hooked("raise SystemExit(wanted[1])")))).reason
    assert f"[[b'', 0, {32 * 40 * 4}]]" in reason


def test_a_correct_kernel_passes_after_all_that_and_within_the_same_limits(judge):
    assert judge.evaluate(Job(task(), kernel(), limits=SMALL)).verdict == "correct"


def test_a_detached_process_ends_with_the_verdict(attempt):
    reason = attempt("raise SystemExit(subprocess.Popen(['sleep', '60'], start_new_session=True).pid)")
    assert _ends(int(reason.split()[4]))


def test_a_verdict_ends_when_its_asker_is_killed(tmp_path):
    endless = kernel(top="import os\nopen('pid', 'w').write(str(os.getpid()))\nwhile True: pass")
    script = f"""
from pathlib import Path
from apps.benchmarks.judge.client import Judge, Job
Judge(Path({str(tmp_path)!r}), compilers=False).evaluate(Job({task()!r}, {endless!r}))
"""
    with subprocess.Popen([sys.executable, "-c", script]) as asker:
        while not (pids := [int(text) for path in tmp_path.rglob("pid") if (text := path.read_text())]):
            assert asker.poll() is None
            time.sleep(0.05)
        asker.kill()
    assert _ends(pids[0])


def test_a_script_is_sandboxed_too(judge, secret):
    with pytest.raises(ScriptError, match="PermissionError"):
        judge.execute("shutil:copyfile", str(secret), str, device="cpu")
    assert judge.execute("operator:concat", "the ", str, device="cpu") == "the cpu"


def test_a_home_that_kernels_could_read_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
    with Judge(tmp_path / "home", compilers=False) as judge, pytest.raises(JudgeError, match="KERNELHUB_HOME lies in"):
        judge.evaluate(Job(task(), kernel()))


def _ends(pid):
    for _ in range(200):
        try:
            if psutil.Process(pid).status() == psutil.STATUS_ZOMBIE:
                return True
        except psutil.NoSuchProcess:
            return True
        time.sleep(0.05)
    return False
