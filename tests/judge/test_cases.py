"""Each folder in cases/ holds a task, a kernel, and the verdict that is due with the reason why."""

import json
from pathlib import Path

import pytest
from msgspec.structs import replace

from apps.benchmarks.judge.verdict import Job, Limits
from tests.judge.files import not_faster

CASES = sorted(path.parent for path in Path(__file__).parent.glob("cases/*/expect.json"))


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_the_verdict_is_the_one_that_is_due(judge, case):
    expected = json.loads((case / "expect.json").read_text())["verdict"]
    job = Job((case / "task.py").read_text(), (case / "candidate.py").read_text(), timeout=30)
    if case.name == "infinite_loop":
        job = replace(job, timeout=2, limits=Limits(build_seconds=12))
    verdict = judge.evaluate(job)
    assert not_faster(verdict) if expected == "not_faster" else verdict.verdict == expected, verdict
    assert (verdict.verdict == "correct") == (verdict.speedup is not None) == (not verdict.reason)
