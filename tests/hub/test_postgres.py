import os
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
