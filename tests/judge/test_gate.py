import threading
import time

import psutil

from apps.benchmarks.judge.gate import SEATS, Gate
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
