"""Workloads and the incumbent, on boards, pages and the API."""

import csv
import io

import pytest
from msgspec.structs import replace

from apps.benchmarks.judge.verdict import WorkloadResult
from apps.benchmarks.models import Board, Device, Evaluation, Task
from tests.memory.verdicts import GPU, TASK, passed
from tests.web.world import MARKUP, kernel_of


def measure(kernel, short, long, *, incumbent=None, workload=None, disturbed=False):
    """The incumbent takes half of eager's time."""
    results = []
    for tokens, speedup in ((1, short), (8192, long)):
        one, over = passed(speedup), speedup / 2 if incumbent else None
        axes = {"tokens": tokens, "variant": MARKUP}
        results.append(WorkloadResult(axes, 0.5, speedup, None, over, one.facts, [], one.timing, one.profile))
    verdict = replace(passed((short * long) ** 0.5), workloads=results, unseen=[{"tokens": 77}], workload=workload)
    verdict = replace(verdict, timing=replace(verdict.timing, disturbed=disturbed))
    if incumbent:
        timing = replace(verdict.timing, incumbent_ms=0.5)
        verdict = replace(verdict, timing=timing, incumbent=incumbent.digest, speedup_vs_incumbent=verdict.speedup / 2)
    return Evaluation.objects.record(kernel.revision, kernel, Device.objects.register(GPU), verdict, confirmed=True)


@pytest.fixture
def visitor(client, owner):
    client.force_login(owner)
    return client


def test_the_worst_workload_shows_wherever_the_speedup_does(visitor, revision):
    entry = measure(kernel_of(revision), 8, 0.5)
    board = Board.objects.get()
    for url in (entry.get_absolute_url(), entry.kernel.get_absolute_url(), board.get_absolute_url(), "/leaderboards/"):
        text = visitor.get(url).text
        assert ('<span class="bad">0.50×</span>' in text, MARKUP in text) == (True, False), url
    (listed,) = visitor.get("/api/v1/evaluations/").json()["results"]
    assert (listed["worst_speedup"], listed["worst_workload"][:11]) == (0.5, "tokens=8192")
    (row,) = csv.DictReader(io.StringIO(visitor.get(board.get_absolute_url(), {"format": "csv"}).text))
    assert (row["worst_speedup"], row["worst_workload"][:11]) == ("0.5", "tokens=8192")


def test_an_evaluation_shows_the_profile_of_any_workload(visitor, revision):
    url = measure(kernel_of(revision), 8, 0.5).get_absolute_url()
    assert "Also correct between them, at tokens=77." in visitor.get(url).text
    for asked, shown in {"1": "tokens=8192", "0": "tokens=1,", "nonsense": "tokens=1,"}.items():
        assert f"Profile at {shown}" in visitor.get(url, {"workload": asked}).text


def test_each_workload_has_its_own_winner_and_noise_decides_none(visitor, revision):
    allround, prefill, _ = (measure(kernel_of(revision), *pair) for pair in ((4, 2), (1, 3), (4.05, 1)))
    measure(kernel_of(revision), 9, 9, disturbed=True)
    url = f"/api/v1/boards/{Board.objects.get().pk}/"
    found = [(item["axes"]["tokens"], item["kernel"], item["speedup"]) for item in visitor.get(url).json()["winners"]]
    assert found == [(1, allround.kernel_id, 4), (8192, prefill.kernel_id, 3)]
    assert "The winner of each workload" in visitor.get(Board.objects.get().get_absolute_url()).text


def test_a_verdict_on_one_workload_alone_reaches_no_board(visitor, revision):
    entry = measure(kernel_of(revision), 9, 9, workload=0)
    assert (entry.confirmed, Board.objects.exists()) == (False, False)
    assert "one workload" in visitor.get(entry.kernel.get_absolute_url()).text


def test_only_the_confirming_job_times_the_incumbent(visitor, revision):
    old, new = kernel_of(revision), kernel_of(revision)
    visitor.post(f"/kernels/{old.pk}/incumbent/")
    visitor.post(f"/kernels/{new.pk}/incumbent/", {"retire": ""})
    revision.refresh_from_db()
    assert [revision.job(new, "cpu", confirm=confirm).incumbent for confirm in (True, False)] == [old.source, None]
    visitor.post(f"/kernels/{old.pk}/incumbent/", {"retire": ""})
    revision.refresh_from_db()
    assert revision.job(new, "cpu", confirm=True).incumbent is None


def test_a_board_shows_no_speedup_over_a_former_incumbent(visitor, revision):
    old = kernel_of(revision)
    revision.set_incumbent(old)
    entry = measure(kernel_of(revision), 3, 3, incumbent=old)
    assert (entry.incumbent, Board.objects.get().speedup_vs_incumbent) == (old, 1.5)
    assert "1.50×" in visitor.get(entry.get_absolute_url()).text
    assert "1.50× the incumbent" in visitor.get("/leaderboards/").text
    revision.set_incumbent(kernel_of(revision))
    assert Board.objects.get().speedup_vs_incumbent is None
    assert "not been timed beside the present" in visitor.get(Board.objects.get().get_absolute_url()).text


def test_another_tasks_kernel_cannot_be_the_incumbent(revision):
    with pytest.raises(ValueError, match="another task"):
        revision.set_incumbent(kernel_of(Task.objects.create(name="Other").revise(TASK)))
