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
