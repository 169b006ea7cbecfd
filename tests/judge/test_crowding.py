import os
from types import SimpleNamespace

import psutil
import pytest

from apps.benchmarks.judge import crowding


def test_only_other_programs_on_allowed_cores_count(monkeypatch):
    def at(moment, cores, own):
        times = [SimpleNamespace(user=seconds, nice=0, system=0) for seconds in cores]
        monkeypatch.setattr(crowding, "time", SimpleNamespace(monotonic=lambda: moment))
        monkeypatch.setattr(psutil, "cpu_times", lambda percpu: times)
        monkeypatch.setattr(psutil.Process, "cpu_times", lambda process: (own, own, 99, 99))

    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {0, 2})
    at(10, [5, 5, 5], own=1)
    found = crowding.Crowding()
    at(12, [7, 7, 6.5], own=1.5)
    assert found.cores() == pytest.approx((2 + 1.5 - 1) / 2)
