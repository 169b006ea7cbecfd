import os
import platform
import re
import signal
import subprocess

import psycopg
import pytest

from kernelhub import postgres


def test_a_database_that_cannot_start_says_why_from_either_log(tmp_path):
    data = tmp_path / "postgres" / "data"
    with postgres.running(tmp_path):
        pass
    for segment in data.glob("pg_wal/0*"):
        segment.unlink()
    with pytest.raises(postgres.PostgresError, match="valid checkpoint"), postgres.running(tmp_path):
        pass
    (data / "postgresql.auto.conf").write_text("no_such_setting = 1\n")
    with pytest.raises(postgres.PostgresError, match="no_such_setting"), postgres.running(tmp_path):
        pass


def test_a_copy_of_a_running_home_gets_a_server_of_its_own(tmp_path):
    (home := tmp_path / "home").mkdir()
    with postgres.running(home) as original, psycopg.connect(original, autocommit=True) as first:
        subprocess.run(["cp", "--archive", home, tmp_path / "copy"], check=True)
        with postgres.running(tmp_path / "copy") as copy, psycopg.connect(copy) as second:
            second.execute("CREATE TABLE only_in_the_copy ()")
        assert first.execute("SELECT to_regclass('only_in_the_copy')").fetchone() == (None,)


def test_another_users_database_is_left_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    with pytest.raises(postgres.PostgresError, match="Run the command as that user"), postgres.running(tmp_path):
        pass


@pytest.mark.skipif(platform.machine() != "x86_64", reason="about x86's instructions")
def test_pgvector_needs_no_avx512():
    library = postgres.binaries().parent / "lib" / "postgresql" / "vector.so"
    functions = subprocess.check_output(["objdump", "--disassemble", library], text=True).split("\n\n")
    # 0x62 begins an AVX-512 instruction. pgvector asks the processor before it calls a function that is named for them.
    users = [code.partition("\n")[0] for code in functions if re.search(r":\t62 .*\t", code)]
    assert users
    assert [name for name in users if "Avx512" not in name] == []


def test_too_old_a_processor_is_named_before_anything_is_made(tmp_path, monkeypatch):
    (cpu := tmp_path / "cpuinfo").write_text("model name\t: QEMU Virtual CPU\nflags\t\t: fpu sse2 sse4_2 avx\n")
    monkeypatch.setattr(postgres, "CPU", cpu)
    with pytest.raises(postgres.PostgresError, match=r"AVX2.*DATABASE_URL"), postgres.running(tmp_path):
        pass
    assert list(tmp_path.iterdir()) == [cpu]


def test_a_server_that_will_not_stop_is_ended_and_loses_nothing(tmp_path, monkeypatch):
    with monkeypatch.context() as patch, postgres.running(tmp_path) as url:
        patch.setattr(postgres, "STOP_SECONDS", 1)
        stuck = psycopg.connect(url, autocommit=True)
        stuck.execute("CREATE TABLE kept AS SELECT 7")
        os.kill(stuck.info.backend_pid, signal.SIGSTOP)
    stuck.close()
    with postgres.running(tmp_path) as url, psycopg.connect(url) as database:
        assert database.execute("TABLE kept").fetchall() == [(7,)]


def test_a_start_removes_logs_of_earlier_weeks(tmp_path):
    with postgres.running(tmp_path):
        old, recent = (tmp_path / "postgres" / "data" / "log" / name for name in ("old.log", "recent.log"))
    old.touch(), recent.touch(), os.utime(old, (0, 0))
    with postgres.running(tmp_path):
        assert (old.exists(), recent.exists()) == (False, True)
