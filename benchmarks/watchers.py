"""Fifty people watch live runs through gunicorn, while a real worker advances those runs on the same two cores.

python -m benchmarks.watchers
"""

import argparse
import html
import itertools
import os
import random
import re
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection
from urllib.parse import urlsplit

from benchmarks.checks import reported
from benchmarks.doors import cookies_of, generated
from tests.hub import cast, process
from tests.optimizer.llm_server import MODEL, LlmServer, reply

TARGET_MS, RUNS = 200, 5


def watch(address: str, cookies: dict[str, str], run: int, start: float, seconds: int) -> list[tuple[int, float]]:
    """As htmx does: the page, and then each second the address that it names. Each answer is timed from when it was
    due, so that a stall counts against every request that it delays."""
    headers = {"Cookie": "; ".join(f"{name}={value}" for name, value in cookies.items())}
    url, answers = f"/runs/{run}/", []
    for due in (start + second for second in range(seconds)):
        time.sleep(max(0.0, due - time.monotonic()))
        with closing(HTTPConnection(urlsplit(address).netloc)) as connection:
            connection.request("GET", url, headers=headers)
            response = connection.getresponse()
            page = response.read().decode()
        answers.append((response.status, 1000 * (time.monotonic() - due)))
        if response.status != 204:
            url, headers["HX-Request"] = html.unescape(re.search(r'hx-get="([^"]*seen=[^"]*)"', page)[1]), "true"
    return answers


def p95(times: list[float]) -> float:
    return statistics.quantiles(times, n=20, method="inclusive")[-1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--people", type=int, default=50)
    parser.add_argument("--seconds", type=int, default=60)
    parser.add_argument("--tasks", type=int, default=250, help="that the hub holds already")
    options, serial, chance = parser.parse_args(), itertools.count(), random.Random(0)
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    script = [lambda prompt: reply(f"# {next(serial)}\n{cast.GOOD}")] * 10_000
    with LlmServer(*script) as server, generated(options.tasks, server) as home, process.hub(home, quiet=True) as hub:
        from apps.accounts.models import User
        from apps.benchmarks.models import Task
        from apps.optimizer.models import Run, Step, Worker

        device = Worker.objects.get(local_id="cpu").device
        revision = Task.objects.create(name="Sort").revise(cast.TASK)
        search = {"model": MODEL, "recipes": False, "max_steps": 200}
        runs = [Run.objects.start(revision, device, author=user, **search).pk for user in User.objects.all()[:RUNS]]
        sessions = [cookies_of(f"user{number}") for number in range(options.people)]
        process.until(lambda: Step.objects.filter(run__in=runs).count() >= RUNS)
        judged = Step.objects.filter(run__in=runs).correct()
        earlier = judged.count()
        with ThreadPoolExecutor(options.people) as pool:
            now = time.monotonic() + 1
            seats = zip(sessions, itertools.cycle(runs))
            people = [pool.submit(watch, hub.url, *seat, now + chance.random(), options.seconds) for seat in seats]
            answers = [answer for person in people for answer in person.result()]
        steps = judged.count() - earlier
    times, drawn = [ms for _, ms in answers], [ms for status, ms in answers if status == 200]
    print(f"{options.people} people, {len(times):,} requests, median {statistics.median(times):.0f} ms")
    print(f"{len(drawn)} of them drew the run anew: median {statistics.median(drawn):.0f} ms, p95 {p95(drawn):.0f} ms")
    checks = {f"the runs were live: {steps} steps were judged meanwhile": steps >= 2 * RUNS}
    sys.exit(not reported(checks | {f"p95 is {p95(times):.0f} ms": p95(times) < TARGET_MS}))


if __name__ == "__main__":
    main()
