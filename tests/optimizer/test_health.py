"""A GPU that this host does not have stands for one that has failed."""

import pytest
from django.db.models.functions import Now

from apps.benchmarks.judge.verdict import Job
from apps.benchmarks.models import Task
from apps.optimizer import tasks
from apps.optimizer.health import TRUSTED_TASK, Sick, WatchfulJudge
from apps.optimizer.models import Run, Status, Ticket, Worker

GONE = "cuda:99"
CRASHING = "import ctypes, torch\nclass ModelNew(torch.nn.Module):\n    def forward(self, x): ctypes.string_at(0)\n"


@pytest.fixture(scope="module")
def watchful(tmp_path_factory):
    with WatchfulJudge(tmp_path_factory.mktemp("home"), compilers=False) as judge:
        yield judge


@pytest.fixture
def preflight(watchful, monkeypatch, device, owner):
    monkeypatch.setattr(tasks, "judge", lambda: watchful)
    return lambda **options: Run.objects.preflight(
        Task.objects.create(name="Twice", author=owner).revise(TRUSTED_TASK), device, **options
    )


def work_on(worker, device_id):
    Ticket.objects.update(due_at=Now())
    ticket = worker.claim()
    try:
        tasks.advance(ticket.pk, ticket.attempt, device_id)
    finally:
        Ticket.objects.release("")


def test_a_sick_gpu_is_taken_out_of_service_shown_and_put_back(preflight, device, client, viewer):
    run, worker = preflight(), Worker.objects.create(host="here", device=device, local_id=GONE)
    with pytest.raises(Sick):
        work_on(worker, GONE)
    Ticket.objects.update(due_at=Now())
    run.refresh_from_db()
    assert (run.baseline, run.is_active, worker.claim(), worker.claim_checkup()) == (None, True, None, False)
    client.force_login(viewer)
    assert f"out of service</span> A trusted task fails on {GONE}." in client.get("/workers/").text

    Worker.objects.update(checkup_at=Now())
    assert (worker.claim_checkup(), worker.claim_checkup()) == (True, False)
    tasks.check_up(worker.pk, GONE)
    assert not Worker.objects.serving().exists()
    tasks.check_up(worker.pk, "cpu")
    work_on(worker, "cpu")
    run.refresh_from_db()
    assert (run.status, run.baseline.verdict) == (Status.FINISHED, "correct")


def test_a_commands_own_worker_keeps_trying_so_that_its_run_ends(preflight, device):
    preflight(lane="command")
    worker = Worker.objects.create(host="here", device=device, local_id=GONE, lane="command")
    with pytest.raises(Sick):
        work_on(worker, GONE)
    assert Worker.objects.serving().get() == worker


def test_a_kernels_own_crash_is_no_sickness(watchful):
    verdict = watchful.evaluate(Job(TRUSTED_TASK, CRASHING))
    assert (verdict.verdict, "signal 11" in verdict.reason) == ("rejected", True)


def test_a_compiler_that_breaks_is_a_sickness_and_no_kernels_fault(tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", "false")
    built = f"from kernelhub.runtime import cpp\ncpp('void f(float* x) {{}}')\n{CRASHING}"
    with WatchfulJudge(tmp_path, compilers=False) as judge, pytest.raises(Sick, match="false fails"):
        judge.evaluate(Job(TRUSTED_TASK, built))


def test_a_gpu_needs_nvcc_and_a_cpu_does_not(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_HOME", "/nowhere")
    with WatchfulJudge(tmp_path, compilers=False) as judge:
        assert (judge.lack("cpu"), judge.lack("cuda:0").partition(":")[0]) == ("", "/nowhere/bin/nvcc cannot be run")


def test_a_hosts_other_cards_are_checked_before_they_spend_a_runs_attempts(preflight, device):
    preflight()
    first, second = (Worker.objects.create(host="here", device=device, local_id=GONE) for _ in range(2))
    others = {Worker.objects.create(host="there", device=device), Worker.objects.create(host="here", model="writer")}
    with pytest.raises(Sick):
        work_on(first, GONE)
    Ticket.objects.update(due_at=Now())
    assert set(Worker.objects.serving()) == {second, *others}
    assert (second.claim(), second.claim_checkup(), first.claim_checkup()) == (None, True, False)
    tasks.check_up(second.pk, "cpu")
    tasks.check_up(second.pk, GONE)  # It is no longer due.
    assert second.claim()
