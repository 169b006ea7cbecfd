import os

import pytest

from apps.benchmarks.judge import caches
from apps.benchmarks.judge.client import Judge
from apps.benchmarks.judge.verdict import Job


def test_pruning_keeps_the_latest_caches_and_those_in_use(tmp_path):
    with caches.opened(tmp_path, Job("task", "in use"), "kernel") as busy:
        os.utime(busy.with_suffix(".lock"), (0, 0))
        paths = []
        for age in (1, 2, 3):
            with caches.opened(tmp_path, Job("task", str(age)), "kernel") as path:
                os.utime(path.with_suffix(".lock"), (age, age))
                paths.append(path)
        caches.prune(tmp_path, 1, caches.KEPT_BYTES)
        assert [path.exists() for path in (busy, *paths)] == [True, False, False, True]


def test_the_oldest_caches_go_when_all_are_too_large(tmp_path):
    paths = []
    for age in range(3):
        with caches.opened(tmp_path, Job("task", str(age)), "kernel") as path:
            (path / "kernel.so").write_bytes(os.urandom(1 << 20))
        os.utime(path.with_suffix(".lock"), (age, age))
        paths.append(path)
    caches.prune(tmp_path, caches.KEPT, 5 << 19)
    assert [path.exists() for path in paths] == [False, True, True]


def test_a_killed_builds_lock_is_gone_at_the_next_verdict(tmp_path):
    with caches.opened(tmp_path, Job("task", "kernel"), "kernel") as path:
        (path / "lock").touch()
        (path / "kernel.so").touch()
    with caches.opened(tmp_path, Job("task", "kernel"), "kernel") as path:
        assert os.listdir(path) == ["kernel.so"]


@pytest.mark.parametrize("noted", [b"", bytes(20), b"\xff"])
def test_a_cache_whose_size_was_never_noted_counts_too(tmp_path, noted):
    (tmp_path / "cut.lock").write_bytes(noted)
    (tmp_path / "cut").mkdir()
    (tmp_path / "cut" / "kernel.so").write_bytes(os.urandom(1 << 20))
    caches.prune(tmp_path, caches.KEPT, 1 << 19)
    assert os.listdir(tmp_path) == []


def test_a_judge_prunes_when_it_starts(tmp_path):
    (builds := tmp_path / "judge" / "builds").mkdir(parents=True)
    for number in range(caches.KEPT + 10):
        (builds / f"{number}.lock").write_text("1")
    with Judge(tmp_path, compilers=False) as judge:
        assert (bool(judge.devices), len(os.listdir(builds))) == (True, caches.KEPT)


def test_a_long_log_is_emptied_when_a_judge_starts(tmp_path):
    (log := tmp_path / "judge" / "server.log").parent.mkdir()
    for size, kept in [(100, 100), (2 << 20, 0)]:
        log.write_bytes(b"\1" * size)
        with Judge(tmp_path, compilers=False) as judge:
            assert judge.devices
        assert log.read_bytes().count(1) == kept
