import threading
import time

import psutil
import pytest

from apps.benchmarks.judge.gate import SEATS, Cores, Gate
from apps.benchmarks.judge.verdict import Job
from tests.judge.files import kernel, task


def test_timing_waits_until_the_other_verdicts_have_given_way(tmp_path):
    first, second, events = Gate(tmp_path, "cpu"), Gate(tmp_path, "cpu"), []

    def time_something():
        with first.timing():
            events.append("timed")

    (timer := threading.Thread(target=time_something)).start()
    while not second.clock.is_wanted():
        time.sleep(0.01)
    events.append("gave way")
    second.give_way()
    events.append("went on")
    timer.join()
    assert events == ["gave way", "timed", "went on"]


def test_a_verdict_waits_until_enough_memory_is_free(tmp_path):
    first, second, third = (Gate(tmp_path, "cpu") for _ in range(3))
    first.take_memory(SEATS - 6)
    second.take_memory(2)
    third.take_memory(2)
    second.take_memory(4)
    (waiting := threading.Thread(target=third.take_memory, args=[5])).start()
    waiting.join(0.2)
    assert waiting.is_alive()
    second.memory.release()
    waiting.join()
    assert [gate.memory.count for gate in (first, second, third)] == [SEATS - 6, 0, 5]


def next_core(cores):
    with cores.take_next() as core:
        return core


def test_a_tour_visits_every_core_but_the_one_on_which_another_gpu_is_timed(tmp_path):
    ours, theirs = Cores(tmp_path, range(4)), Cores(tmp_path, range(4))
    with theirs.take_next() as taken:
        assert sorted(next_core(ours) for _ in range(6)) == sorted(2 * list({0, 1, 2, 3} - {taken}))
    assert {next_core(ours) for _ in range(4)} == {0, 1, 2, 3}


def test_with_every_core_taken_a_gpu_waits_for_one(tmp_path):
    found = []
    with Cores(tmp_path, [7]).take_next():
        (waiting := threading.Thread(target=lambda: found.append(next_core(Cores(tmp_path, [7]))))).start()
        waiting.join(0.2)
        assert not found
    waiting.join()
    assert found == [7]


def test_an_error_while_timing_passes_through_and_frees_the_core(tmp_path):
    with pytest.raises(BlockingIOError), Cores(tmp_path, [7]).take_next():
        raise BlockingIOError
    assert next_core(Cores(tmp_path, [7])) == 7


def test_a_kernel_that_is_still_building_does_not_hold_up_another_verdict(judge):
    building = kernel(
        "return x", top="import os, time\nopen('started', 'w')\nwhile not os.path.exists('go'): time.sleep(0.01)"
    )
    verdicts, middling = [], task(inputs=f"[torch.zeros({psutil.virtual_memory().total // 1500}) + torch.rand(1)]")
    (slow := threading.Thread(target=lambda: verdicts.append(judge.evaluate(Job(middling, building))))).start()
    while not (started := list(judge.folder.glob("scratch/*/*/started"))):
        time.sleep(0.01)
    gate = Gate(judge.folder, "cpu")
    gate.take_memory()
    gate.clock.release()
    verdicts.append(judge.evaluate(Job(task(), kernel())))
    gate.memory.release()
    started[0].with_name("go").touch()
    slow.join()
    assert [verdict.verdict for verdict in verdicts] == ["correct", "rejected"]
