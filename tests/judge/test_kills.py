"""Who is blamed when a sandbox is killed. The tests signal only sandboxes of a judge that they started."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from apps.benchmarks.judge.client import TRIES
from apps.benchmarks.judge.verdict import Job
from tests.judge.files import kernel, task

# It waits to be killed, or to be told to go on.
WAITING = """
import os, time
open(f"{os.getpid()}.waiting", "w").close()
while not os.path.exists("go"):
    time.sleep(0.01)
"""
WRONG = "return x * 3"


def judged_after_kills(judge, job, kills, number=signal.SIGKILL):
    earlier, seen = set(waiting(judge)), set()  # The last verdict's sandboxes may not have been cleared yet.
    with ThreadPoolExecutor(1) as pool:
        verdict = pool.submit(judge.evaluate, job)
        while not verdict.done():
            for mark in set(waiting(judge)) - earlier - seen:
                seen.add(mark)
                os.kill(int(mark.stem), number) if len(seen) <= kills else mark.with_name("go").touch()
            time.sleep(0.01)
        return verdict.result(), len(seen)


def waiting(judge):
    ours = {f"{child.pid}.waiting" for child in psutil.Process().children(recursive=True)}
    for folder, _, names in os.walk(judge.folder / "scratch"):
        yield from (judge.folder / folder / name for name in ours.intersection(names))


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_a_kernel_that_is_killed_from_outside_is_judged_again(judge, number):
    verdict, tries = judged_after_kills(judge, Job(task(), kernel(WRONG, top=WAITING)), 1, number)
    assert ("output is wrong" in verdict.reason, tries) == (True, 2), verdict.reason


def test_a_reference_that_is_killed_from_outside_is_no_task_error(judge):
    only_reference = f"import os\nif os.environ['XDG_CACHE_HOME'] == os.environ['HOME']:\n    exec({WAITING!r})"
    verdict, tries = judged_after_kills(judge, Job(task(top=only_reference), kernel(WRONG)), 1)
    assert ("output is wrong" in verdict.reason, tries) == (True, 2), verdict.reason


def test_a_kernel_that_is_killed_every_time_is_rejected_in_the_end(judge):
    verdict, tries = judged_after_kills(judge, Job(task(), kernel(top=WAITING)), 100)
    assert (verdict.verdict, "ended by signal 9" in verdict.reason, tries) == ("rejected", True, TRIES)


@pytest.mark.parametrize("code", ["os.kill(os.getpid(), 9)", "signal.raise_signal(9)", "os.kill(os.getpid(), 15)"])
def test_a_kernel_that_kills_itself_once_gets_no_second_try(judge, code):
    once = "import os, signal\nmark = os.environ['XDG_CACHE_HOME'] + '/tried'\n"
    once += f"if not os.path.exists(mark):\n    open(mark, 'w').close()\n    {code}"
    verdict = judge.evaluate(Job(task(), kernel(top=once)))
    assert (verdict.verdict, verdict.reason) == ("rejected", "The kernel tried to kill itself before it answered.")
