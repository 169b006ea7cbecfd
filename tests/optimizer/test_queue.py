from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
from django.contrib.sessions.models import Session
from django.db import connection, transaction
from django.db.models.functions import Now
from django.utils import timezone

from apps.optimizer import tasks
from apps.optimizer.models import Run, RunError, Status, StepStatus, Ticket, Worker
from apps.optimizer.models.queue import LEASE, MAX_ATTEMPTS
from kernelhub.host import Host
from kernelhub.supervisor import Supervisor
from tests.optimizer.llm_server import MODEL, reply

KERNEL = reply("class ModelNew: ...")


@pytest.fixture
def start(revision, device, owner):
    return lambda **options: Run.objects.start(revision, device, **{"author": owner} | options)


@pytest.fixture
def hire(device):
    return lambda **fields: Worker.objects.create(**{"host": "here", "device": device, "local_id": "cuda:0"} | fields)


def silence(worker, duration=LEASE):
    Worker.objects.filter(pk=worker.pk).update(seen_at=Now() - duration)


def test_a_worker_claims_no_more_than_it_can_start(start, hire):
    runs, worker = [start() for _ in range(3)], hire(slots=2)
    assert [worker.claim().run, worker.claim().run, worker.claim()] == [*runs[:2], None]
    assert hire().claim().run == runs[2]


def test_a_lease_lasts_as_long_as_its_workers_heart_beats(start, hire):
    start()
    first, second = hire(), hire()
    first.claim()
    silence(first)
    first.beat()
    assert second.claim() is None
    silence(first)
    assert second.claim().attempt == 2


def test_work_that_a_worker_lost_goes_before_work_that_came_since(start, hire, teammate):
    runs, lost = [start(), start()], hire()
    hire().claim(), lost.claim()
    start(author=teammate)
    silence(lost)
    assert hire().claim().run == runs[1]


def test_a_hub_clears_sessions_that_have_expired(db):
    for key, days in ("old", -1), ("new", 1):
        Session.objects.create(session_key=key, expire_date=timezone.now() + timedelta(days=days))
    Host(Supervisor(), "").tend()
    assert [session.pk for session in Session.objects.all()] == ["new"]


@pytest.mark.django_db(transaction=True)
def test_workers_that_race_never_claim_the_same_ticket(start, hire):
    def drain(worker):
        claimed = [ticket.run_id for ticket in iter(worker.claim, None)]
        connection.close()
        return claimed

    runs, workers = [start().pk for _ in range(40)], [hire(slots=40) for _ in range(4)]
    with ThreadPoolExecutor(4) as pool:
        assert sorted(run for claimed in pool.map(drain, workers) for run in claimed) == runs


def test_a_run_and_its_ticket_are_stored_together_or_not_at_all(start):
    with transaction.atomic():
        start()
        transaction.set_rollback(True)
    assert (Run.objects.count(), Ticket.objects.count()) == (0, 0)


@pytest.mark.parametrize("signed_in", [True, False], ids=["a person's", "the command line's"])
def test_a_benchmark_of_250_tasks_takes_turns_with_anothers_single_run(start, hire, owner, teammate, signed_in):
    first = start(author=owner if signed_in else None)
    like = {"revision": first.revision, "device": first.device, "author": first.author}
    benchmark = [first, *Run.objects.bulk_create(Run(**like) for _ in range(249))]
    for run in benchmark[1:]:
        Ticket.objects.issue(first.ticket.queue, run_id=run.pk)
    single, worker, served = start(author=teammate), hire(), []
    assert single.queue_position == 1
    for _ in range(12):
        ticket = worker.claim()
        served.append(ticket.run)
        ticket.delete()
        if ticket.run == single or served.count(ticket.run) < 2:  # Each of the benchmark's runs has two pieces.
            ticket.run.enqueue()
    assert served[:4] == [benchmark[0], single, benchmark[0], single]
    assert served.count(single) >= 6


def test_a_run_moves_up_when_its_authors_earlier_ones_end(start, teammate):
    *earlier, single = [start() for _ in range(6)]
    for _ in range(5):
        start(author=teammate)
    for run in earlier:
        run.cancel()
    assert single.queue_position == 0


def test_runs_of_one_piece_each_take_turns_by_author(start, hire, owner, teammate):
    for author in [owner] * 3 + [None] * 3 + [teammate] * 3:
        start(author=author)
    worker, served = hire(), []
    while ticket := worker.claim():
        served.append(ticket.run.author)
        ticket.delete()
    assert served == [owner, None, teammate] * 3


def test_a_free_slot_goes_to_the_author_who_holds_fewest(start, hire, owner, teammate):
    for author in [owner] * 4:
        start(author=author)
    hire().claim(), hire().claim()
    for author in [teammate] * 4:
        start(author=author)
    assert [hire().claim().run.author for _ in range(4)] == [teammate, teammate, owner, teammate]


def test_queues_keep_devices_llms_and_lanes_apart(start, hire):
    run = start(lane="command")
    assert [hire().claim(), hire(device=None, model=MODEL, lane="command").claim()] == [None, None]
    assert run.lacks_worker
    assert hire(lane="command").claim().run == run
    assert not run.lacks_worker


def test_a_worker_that_lost_its_lease_stores_nothing(server, play, hire, monkeypatch):
    run, slow, rival = play().run, hire(device=None, model=MODEL), hire(device=None, model=MODEL)
    ticket, perform = slow.claim(), tasks.work.perform

    def overtaken(*arguments):
        silence(slow)
        rival.claim()
        return perform(*arguments)

    server.script = [KERNEL]
    monkeypatch.setattr(tasks.work, "perform", overtaken)
    tasks.advance(ticket.pk, ticket.attempt, "")
    assert (len(server.requests), run.open_step.reply, Ticket.objects.get().worker) == (1, "", rival)


def test_a_task_that_is_delivered_twice_is_paid_for_once(server, play, hire):
    server.script, run = [KERNEL, KERNEL], play().run
    ticket = hire(device=None, model=MODEL).claim()
    for _ in range(2):
        tasks.advance(ticket.pk, ticket.attempt, "")
    assert (len(server.requests), run.steps.count()) == (1, 1)


def test_work_that_always_fails_ends_its_run_with_the_cause(start, hire):
    run, worker = start(), hire()
    for _ in range(MAX_ATTEMPTS):
        worker.claim()
        Ticket.objects.release("The disk is full.")
        Ticket.objects.update(due_at=Now())
    ticket = worker.claim()
    tasks.advance(ticket.pk, ticket.attempt, "cuda:0")
    run.refresh_from_db()
    assert (run.status, run.error) == (Status.FAILED, "Gave up after 5 attempts. The disk is full.")
    assert not Ticket.objects.exists()


def test_shutting_down_frees_work_at_once_and_is_no_failed_attempt(server, play, hire):
    server.script, player = [KERNEL], play()
    for _ in range(MAX_ATTEMPTS + 1):
        hire(device=None, model=MODEL).claim()
        Worker.objects.retire()
    player.call_llm()
    assert player.run.open_step.reply == KERNEL


def test_a_reply_that_arrives_after_cancelling_is_kept_for_resuming(server, play, hire, monkeypatch):
    server.script, player, perform = [KERNEL], play(), tasks.work.perform
    monkeypatch.setattr(tasks.work, "perform", lambda *arguments: player.run.cancel() or perform(*arguments))
    player.call_llm()
    assert (player.run.status, Ticket.objects.count()) == (Status.CANCELLED, 0)
    player.run.resume()
    assert (player.run.open_step.status, hire().claim().run) == (StepStatus.JUDGING, player.run)
    with pytest.raises(RunError, match="Only a cancelled or failed run"):
        player.run.resume()


def test_the_time_that_a_run_lies_cancelled_is_not_counted(start):
    run, now = start(), timezone.now()
    run.cancel()
    Run.objects.update(started_at=now - timedelta(hours=3), finished_at=now - timedelta(hours=2))
    run.resume()
    run.cancel()
    run.refresh_from_db()
    assert run.seconds == pytest.approx(3600, abs=60)


def test_a_cancelled_run_leaves_nothing_in_the_queue_of_a_worker_that_stops(start, hire):
    run = start(lane="command")
    hire(lane="command").claim()
    run.cancel()
    Worker.objects.retire()
    assert not Ticket.objects.exists()


def test_the_runs_of_a_killed_command_are_cancelled_and_no_others(start, hire):
    runs = [start(lane=lane) for lane in ("dead", "alive", "")]
    silence(hire(lane="dead"), timedelta(minutes=3))
    hire(lane="alive")
    Run.objects.cancel_abandoned()
    assert list(Run.objects.active().order_by("id")) == runs[1:]


def test_a_run_that_is_resumed_in_another_lane_gets_there_once_its_dead_workers_lease_ends(start, hire):
    run, dead = start(lane="dead"), hire(lane="dead")
    dead.claim()
    run.cancel()
    run.resume(lane="next")
    assert (worker := hire(lane="next")).claim() is None
    silence(dead, timedelta(minutes=1))
    assert worker.claim().run == run


def test_starting_twice_with_one_key_gives_one_run(start, revision, device, owner, teammate):
    first = start(idempotency_key="k")
    assert start(idempotency_key="k") == first
    assert start(idempotency_key="k", author=teammate) != first
    with pytest.raises(RunError, match="another task"):
        Run.objects.start(revision.task.revise(revision.source + "#"), device, author=owner, idempotency_key="k")


def test_a_language_that_the_device_cannot_run_is_refused(start):
    with pytest.raises(RunError, match="not in cpp"):
        start(language="cpp")
