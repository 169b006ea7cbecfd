"""Each feature through each door, on a usual hub with usual inputs and with ten times of both; then the hub's own
share of a step. Requests go to a real gunicorn, and commands are real processes.

python -m benchmarks.doors

What a judge or a compiler decides is timed elsewhere: see self_judge.py and export_check.py.
"""

import argparse
import itertools
import json
import multiprocessing
import os
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import httpx2

from benchmarks.checks import reported
from benchmarks.doors_features import FEATURES, Visit
from benchmarks.homes import own_home
from kernelhub import hub
from tests.hub import process
from tests.optimizer.llm_server import MODEL, LlmServer, reply

HELP_MS, STEP_MS, STEPS, WARM_UP = 300, 100, 24, 2
DOORS = ("page", "rest", "mcp", "cli")


@contextmanager
def generated(tasks: int, server: LlmServer) -> Iterator[Path]:
    """A temporary home, opened. Each of its tasks has five runs of 18 steps."""
    with own_home() as home:
        os.environ |= server.environment
        with hub.opened():
            from benchmarks import pages_data

            pages_data.generate(tasks)
            yield home


def cookies_of(username: str) -> dict[str, str]:
    from django.test import Client

    from apps.accounts.models import User

    (client := Client()).force_login(User.objects.get(username=username))
    return {name: morsel.value for name, morsel in client.cookies.items()}


def features(home: Path, scale: int, requests: int) -> dict[str, float]:
    """The median of each, in milliseconds. Commands that take over two seconds are timed once."""
    from apps.accounts.models import Scope, Token, User
    from apps.benchmarks.models import Board

    user, found = User.objects.get(username="user0"), {}
    keys = ("revision__task", "record__runs", "record__kernel", "record", "id", "device")
    boards = list(Board.objects.visible_to(user).order_by("id").values(*keys))
    places = itertools.cycle(random.Random(0).sample(boards, len(boards)))  # A winner can be proposed only once.
    token, csrf = Token.objects.create(user, name="Timing", scope=Scope.ADMIN)[1], "0" * 32
    with process.hub(home, "--no-devices", quiet=True) as running:
        common = {"base_url": running.url, "timeout": 300, "trust_env": False}
        cookies = cookies_of("user0") | {"kernelhub_csrf": csrf}
        clients = {
            "page": httpx2.Client(cookies=cookies, headers={"X-CSRFToken": csrf}, **common),
            "api": httpx2.Client(headers={"Authorization": f"Bearer {token}"}, **common),
        }
        for name, doors in FEATURES.items():
            for door, use in doors.items():
                times = []
                for _ in range(0 if door == "cli" else WARM_UP):
                    use(Visit(clients, home, next(places), scale))
                while len(times) < requests and sum(times) < 2:
                    use(visit := Visit(clients, home, next(places), scale))
                    times.append(visit.seconds)
                found[f"{name}/{door}"] = 1000 * statistics.median(times)
    return found


def step_overhead(server: LlmServer) -> float:
    """The median time from the end of one step to the end of the next, less what its verdict took. The writer answers
    at once, so the queue, advice, the prompt, the LLM's client and all storing are counted."""
    from apps.benchmarks.models import Task
    from apps.optimizer.health import TRUSTED_TASK
    from apps.optimizer.models import Run
    from apps.optimizer.tasks import judge
    from kernelhub import host

    verdicts, evaluate = multiprocessing.SimpleQueue(), judge().evaluate

    def timed(job):
        start = time.perf_counter()
        verdict = evaluate(job)
        verdicts.put(time.perf_counter() - start)
        return verdict

    judge().evaluate = timed
    kernels = (f"{TRUSTED_TASK}class ModelNew(Model):\n    attempt = {number}\n" for number in range(STEPS + 1))
    server.script = [reply(kernel, "new") for kernel in kernels]  # A writer that credits one uses the advice up.
    with host.running() as running:
        device = running.serve_device(judge().devices[-1])
        running.serve_llm()
        revision = Task.objects.create(name="Twice").revise(TRUSTED_TASK)
        run = Run.objects.start(revision, device, model=MODEL, recipes=False, max_steps=STEPS + 1)
        seconds = [verdicts.get() for _ in range(STEPS + 2)][2:]
        process.until(lambda: run.steps.correct().count() > STEPS)
    ends = itertools.pairwise(run.steps.values_list("finished_at", flat=True))
    return 1000 * statistics.median((b - a).total_seconds() - own for (a, b), own in zip(ends, seconds, strict=True))


def measure(tasks: int, scale: int, requests: int) -> dict[str, float]:
    with LlmServer() as server, generated(tasks * scale, server) as home:
        return {"step": step_overhead(server)} | features(home, scale, requests)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", type=int, default=250, help="of the usual hub")
    parser.add_argument("--requests", type=int, default=15, help="for each feature and door")
    parser.add_argument("--scale", type=int, help="measure at this one multiple, and print JSON")
    parser.add_argument("--step", action="store_true", help="time only what the hub adds to a step")
    options = parser.parse_args()
    if options.step:
        with LlmServer() as server, generated(options.tasks * (options.scale or 1), server):
            step = step_overhead(server)
        sys.exit(not reported({f"the hub adds {step:.0f} ms to a step": step < STEP_MS}))
    if options.scale:
        return print(json.dumps(measure(options.tasks, options.scale, options.requests)))
    again = [sys.executable, "-m", __spec__.name, *sys.argv[1:]]  # Django takes one database in a process's life.
    usual, tenfold = (json.loads(subprocess.check_output([*again, f"--scale={scale}"])) for scale in (1, 10))
    print(f"{'Median ms, usual / tenfold':<28}", *(f"{door:>15}" for door in DOORS))
    for name in FEATURES:
        keys = (f"{name}/{door}" for door in DOORS)
        print(
            f"{name:<28}", *(f"{f'{usual[key]:.0f} / {tenfold[key]:.0f}' if key in usual else '':>15}" for key in keys)
        )
    step, answer = (max(usual[key], tenfold[key]) for key in ("step", "--help/cli"))
    checks = {
        f"--help answers in {answer:.0f} ms": answer < HELP_MS,
        f"the hub adds {usual['step']:.0f} / {tenfold['step']:.0f} ms to a step": step < STEP_MS,
    }
    sys.exit(not reported(checks))


if __name__ == "__main__":
    main()
