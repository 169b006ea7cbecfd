"""Where django-q2 as it comes goes wrong, tried on real clusters. The work itself is the test's own."""

import os
import signal
import time
from functools import partial

import psutil
import pytest
from django.db import OperationalError, connection
from django_q.conf import Conf

from apps.benchmarks.judge.verdict import Job
from apps.optimizer import broker, tasks
from apps.optimizer.models import LanguageModel, Run, Status, Ticket, Worker
from apps.optimizer.models.queue import MAX_ATTEMPTS
from kernelhub import host, supervisor
from tests.hub.process import those, until
from tests.judge.files import kernel, task
from tests.memory.verdicts import GPU

pytestmark = pytest.mark.django_db(transaction=True)


class Site:
    """Hosts whose clusters are forked from this process. Each piece of work is noted in a file, and ends its run."""

    def __init__(self, folder, start):
        self.folder, self.start, self.hosts, self.work = folder, start, [], lambda: None

    def perform(self, run, judge, device):
        with (self.folder / "work").open("a") as notes:
            print(run.pk, os.getppid(), connection.connection.info.backend_pid, file=notes)
        self.work()
        return partial(Run.end, status=Status.FAILED, error="Done.")

    @property
    def notes(self):
        path = self.folder / "work"
        return [tuple(map(int, line.split())) for line in path.read_text().splitlines()] if path.exists() else []

    def open(self, lane=""):
        self.hosts.append(added := host.Host(supervisor.Supervisor(), lane))
        added.serve_device(GPU, 1)
        return psutil.Process(added.supervisor.children[0].process.pid)

    def until(self, condition):
        return until(lambda: [each.tend() for each in self.hosts] and condition(), seconds=60)

    def finish(self):
        self.until(lambda: not Run.objects.active().exists())


@pytest.fixture
def site(revision, device, tmp_path, monkeypatch):
    site = Site(tmp_path, lambda **options: Run.objects.start(revision, device, **options))
    monkeypatch.setattr(tasks.work, "perform", site.perform)
    monkeypatch.setattr(supervisor, "RESTART_SECONDS", 0)
    monkeypatch.setattr(Conf, "GUARD_CYCLE", 0.05)
    yield site
    for each in site.hosts:
        each.supervisor.__exit__()


def workers_of(cluster):
    return sorted(until(lambda: len(found := cluster.children()) == 3 and found), key=lambda child: child.pid)


def test_no_task_is_hoarded_or_run_again_while_it_waits(site, monkeypatch):
    monkeypatch.setattr(Conf, "RETRY", 0)
    site.work = lambda: until((site.folder / "go").exists)
    runs = [site.start().pk for _ in range(4)]
    busy = site.open()
    site.until(lambda: site.notes)
    idle = site.open()
    site.until(lambda: len(site.notes) == 2)
    assert ([cluster for _, cluster, _ in site.notes], Ticket.objects.waiting().count()) == ([busy.pid, idle.pid], 2)
    (site.folder / "go").touch()
    site.finish()
    assert sorted(run for run, _, _ in site.notes) == runs


def test_a_killed_clusters_task_does_not_wait_for_its_lease(site):
    site.work = lambda: len(site.notes) == 1 and time.sleep(300)
    run, cluster = site.start(), site.open()
    site.until(lambda: site.notes)
    Worker.objects.update(seen_at="2999-01-01T00:00Z")
    cluster.kill()
    site.finish()
    assert [number for number, _, _ in site.notes] == [run.pk] * 2


def test_killing_an_idle_worker_wedges_nothing(site):
    workers_of(site.open())[0].kill()
    run = site.start()
    site.finish()
    assert [number for number, _, _ in site.notes] == [run.pk]


def test_sigterm_to_a_clusters_whole_group_ends_it(site):
    cluster = site.open()
    everyone = [cluster, *workers_of(cluster)]
    os.killpg(cluster.pid, signal.SIGTERM)
    assert until(lambda: not any(map(supervisor.is_alive, everyone)), seconds=60)


def test_a_host_with_another_secret_key_does_the_work(site, monkeypatch):
    run = site.start()
    monkeypatch.setattr(Conf, "SECRET_KEY", "another")
    site.open()
    site.finish()
    assert [number for number, _, _ in site.notes] == [run.pk]


def test_a_task_that_kills_its_worker_is_given_up(site):
    site.work = lambda: os.kill(os.getpid(), signal.SIGKILL)
    run = site.start()
    site.open()
    site.finish()
    run.refresh_from_db()
    assert (len(site.notes), run.error) == (MAX_ATTEMPTS, "Gave up after 5 attempts. Its worker died each time.")


def test_no_sandbox_outlives_a_tasks_timeout(site, judge):
    endless = kernel(top="import subprocess\nsubprocess.run(['sleep', '299.5'])")
    site.work = lambda: len(site.notes) == 1 and judge.evaluate(Job(task(), endless))
    judge.resolve(None)
    site.start()
    worker = workers_of(site.open())[0]
    below = psutil.Process(judge._server.pid).children
    (sleeper,) = site.until(lambda: those(below(recursive=True), lambda child: child.name() == "sleep"))
    worker.send_signal(signal.SIGALRM)  # How django-q times a task out.
    site.finish()
    assert until(lambda: not supervisor.is_alive(sleeper), seconds=60)


def test_a_cluster_serves_its_own_queue_over_one_connection(site):
    other, own = site.start(), [site.start(lane="own").pk for _ in range(3)]
    site.open("own")
    site.until(lambda: list(Run.objects.active()) == [other])
    runs, _, connections = zip(*site.notes, strict=True)
    assert (list(runs), len(set(connections))) == (own, 1)


def test_a_hub_serves_the_models_that_admins_add_until_they_are_removed(site, monkeypatch):
    monkeypatch.setattr(host, "SWEEP_SECONDS", 0)
    site.work = lambda: until((site.folder / "go").exists)
    site.open()
    facts = {"base_url": "http://127.0.0.1:9/v1", "input_price": 0, "output_price": 0}
    LanguageModel.objects.create(name="elsewhere", key_variable="KERNELHUB_KEY_ELSEWHERE", **facts)
    added = LanguageModel.objects.create(name="local", **facts)
    assert site.until(Worker.objects.model_names) == ["local"]
    site.start(model="local")
    added.delete()
    site.hosts[0].tend()
    assert Worker.objects.model_names() == ["local"], "a run that is on its device has yet to be told"
    (site.folder / "go").touch()
    site.until(lambda: not Worker.objects.model_names())
    assert len(site.hosts[0].supervisor.children) == 1


def test_a_claim_whose_answer_is_lost_is_still_worked_on_once(site, monkeypatch):
    claim = Worker.claim

    def unanswered(worker):
        if claim(worker):
            raise OperationalError("server closed the connection unexpectedly")

    monkeypatch.setattr(Worker, "claim", unanswered)
    monkeypatch.setattr(broker, "BEAT_SECONDS", 0)
    monkeypatch.setattr(broker, "POLL_SECONDS", 0.05)
    site.work, run = partial(time.sleep, 0.5), site.start()
    site.open()
    site.finish()
    assert [note[0] for note in site.notes] == [run.pk]


def test_a_model_that_would_take_the_last_connections_waits_and_the_host_goes_on(site, monkeypatch, caplog):
    monkeypatch.setattr(host.hub, "spare_connections", lambda: host.KEPT_CONNECTIONS + 15)
    for name in "first", "second":
        LanguageModel.objects.create(name=name, base_url="http://127.0.0.1:9/v1", input_price=0, output_price=0)
    site.open()
    site.hosts[0].tend()
    assert Worker.objects.model_names() == ["first"]
    assert "'second' need 10 connections" in caplog.text
