"""How long each page and list endpoint takes on a large hub, from the request to the rendered response.

python -m benchmarks.pages
"""

import argparse
import os
import random
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from kernelhub import hub

TARGET_MS = 150
FIXED = """
/ /tasks/ /tasks/?page=300 /tasks/?q=task+77 /tasks/new/ /runs/ /runs/?page=1400 /runs/?q=task+77 /runs/?status=failed
/runs/?author=user7 /leaderboards/ /leaderboards/?page=280 /leaderboards/?suite=Suite+3 /leaderboards/by/suite/
/leaderboards/by/team/ /leaderboards/by/person/ /leaderboards/by/model/ /leaderboards/strategies/
/workers/ /people/ /account/
/api/v1/tasks/ /api/v1/runs/ /api/v1/runs/?status=failed /api/v1/kernels/ /api/v1/kernels/?digest=0
/api/v1/kernels/?language=triton /api/v1/evaluations/ /api/v1/evaluations/?confirmed=true
/api/v1/evaluations/?verdict=task_error /api/v1/boards/ /api/v1/strategies/ /api/v1/standings/person/
"""
SAMPLED = """
/tasks/{task}/ /runs/{run}/ /runs/{run}/steps/9/ /kernels/{kernel}/ /kernels/{kernel}/compare/
/evaluations/{evaluation}/ /leaderboards/{board}/ /api/v1/runs/{run}/ /api/v1/runs/{run}/steps/
/api/v1/runs/?task={task} /api/v1/kernels/?task={task} /api/v1/evaluations/?task={task} /api/v1/boards/{board}/
"""


def measure(tasks: int, requests: int, only: str) -> None:
    from django.test import Client

    from apps.accounts.models import User
    from apps.benchmarks.models import Board, Evaluation, Task
    from benchmarks import pages_data

    if not User.objects.exists():
        pages_data.generate(tasks)
    user, client = User.objects.get(username="user0"), Client(headers={"Host": "localhost"})
    client.force_login(user)
    keys = ("revision__task", "record__runs", "record__kernel", "record", "id")
    rows = list(Board.objects.visible_to(user).order_by("id").values_list(*keys))
    places = [dict(zip(("task", "run", "kernel", "evaluation", "board"), row, strict=True)) for row in rows]
    rng, worst = random.Random(0), 0.0
    print(f"{Task.objects.count():,} tasks, {Evaluation.objects.count():,} evaluations")
    print(f"{'URL':<44}{'median ms':>10}{'p95 ms':>8}{'queries':>9}")
    for pattern in (FIXED + SAMPLED).split():
        if only in pattern:
            samples = [_timed(client.get, pattern.format(**rng.choice(places))) for _ in range(requests + 1)]
            times, queries = zip(*samples[1:], strict=True)  # The first request compiles the templates.
            p95 = statistics.quantiles(times, n=20, method="inclusive")[-1]
            worst = max(worst, p95)
            print(f"{pattern:<44}{statistics.median(times):>10.0f}{p95:>8.0f}{max(queries):>9}", flush=True)
    print(f"The slowest p95 is {worst:.0f} ms, against a target of {TARGET_MS}.")


def _timed(get: Callable, url: str) -> tuple[float, int]:
    from django.db import connection

    queries = []
    with connection.execute_wrapper(lambda execute, *query: queries.append(query) or execute(*query)):
        start = time.perf_counter()
        response = get(url)
        elapsed = time.perf_counter() - start
    if response.status_code != 200:
        raise SystemExit(f"{url} answered {response.status_code}")
    return elapsed * 1000, len(queries)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", type=int, default=10_000, help="each has 100 evaluations")
    parser.add_argument("--requests", type=int, default=40, help="for each URL")
    parser.add_argument("--only", default="", help="the URLs that contain this")
    parser.add_argument("--keep", type=Path, help="a folder that keeps the generated hub for the next time")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["KERNELHUB_HOME"] = str(Path(options.keep or scratch, "generated-hub"))
        os.environ.pop("DATABASE_URL", None)
        with hub.opened():
            measure(options.tasks, options.requests, options.only)


if __name__ == "__main__":
    main()
