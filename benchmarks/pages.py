"""How long each page and list endpoint takes on a large hub, from the request to the rendered response.

python -m benchmarks.pages
"""

import argparse
import random
import statistics
import time
from collections.abc import Callable
from itertools import cycle
from pathlib import Path

from benchmarks.homes import own_home
from kernelhub import hub

TARGET_MS = 150
FIXED = """
/ /tasks/ /tasks/?page=300 /tasks/?q=task+77 /tasks/new/ /runs/ /runs/?page=1400 /runs/?q=task+77 /runs/?status=failed
/runs/?author=user7 /leaderboards/ /leaderboards/?page=280 /leaderboards/?suite=Suite+3 /leaderboards/by/suite/
/leaderboards/by/team/ /leaderboards/by/person/ /leaderboards/by/model/ /leaderboards/strategies/
/metrics /workers/ /people/ /account/
/api/v1/tasks/ /api/v1/runs/ /api/v1/runs/?status=failed /api/v1/kernels/ /api/v1/kernels/?digest=0
/api/v1/kernels/?language=triton /api/v1/evaluations/ /api/v1/evaluations/?confirmed=true
/api/v1/evaluations/?verdict=task_error /api/v1/boards/ /api/v1/strategies/ /api/v1/standings/person/
/api/v1/standings/strategy/ /api/v1/people/ /api/v1/teams/ /api/v1/invitations/ /api/v1/tokens/ /api/v1/devices/
/api/v1/workers/ /api/v1/queues/ /api/v1/me/
/leaderboards/?format=csv /leaderboards/by/suite/?format=csv /leaderboards/by/team/?format=csv
/leaderboards/by/person/?format=csv /leaderboards/by/model/?format=csv /leaderboards/strategies/?format=csv
/memory/ /memory/strategies/ /memory/strategies/?q=shared+memory+tiles /memory/propose/ /memory/review/ /memory/audit/
/memory/advise/ /account/password/ /logout/ /people/1/ /people/invite/ /people/teams/new/ /people/teams/1/
/runs/benches/
/models/ /models/new/ /tasks/drafts/new/ /api/v1/models/ /api/v1/drafts/ /api/v1/attention/ /api/v1/spending/
"""
SAMPLED = """
/tasks/{task}/ /runs/{run}/ /runs/{run}/steps/9/ /kernels/{kernel}/ /kernels/{kernel}/compare/
/evaluations/{evaluation}/ /leaderboards/{board}/ /api/v1/runs/{run}/ /api/v1/runs/{run}/steps/
/api/v1/runs/?task={task} /api/v1/kernels/?task={task} /api/v1/evaluations/?task={task} /api/v1/boards/{board}/
/api/v1/tasks/{task}/revisions/ /leaderboards/{board}/?format=csv
/tasks/{task}/r1/ /tasks/{task}/r1/submit/ /tasks/{task}/settings/ /tasks/{task}/revise/ /kernels/{kernel}/edit/
/tasks/{task}/r1/download/ /kernels/{kernel}/download/
/runs/{run}/export/
/memory/advise/?task={task} /memory/directions/{direction}/ /memory/directions/{direction}/{direction}/
/memory/strategies/{strategy}/ /memory/revisions/{wording}/ /memory/revisions/{wording}/similar/
/memory/revisions/{wording}/edit/ /memory/annotations/{annotation}/ /memory/kernels/{kernel}/
/memory/kernels/{kernel}/propose/
"""


def measure(tasks: int, requests: int, only: str) -> None:
    from django.db.models import F
    from django.test import Client

    from apps.accounts.models import User
    from apps.benchmarks.models import Board, Evaluation, Task
    from apps.memory.models import Annotation, Evidence, Strategy
    from benchmarks import pages_data

    if not User.objects.exists():
        pages_data.generate(tasks)
    user, client = User.objects.get(username="user0"), Client(headers={"Host": "localhost"})
    client.force_login(user)
    keys = ("revision__task", "record__runs", "record__kernel", "record", "id")
    rows = list(Board.objects.visible_to(user).order_by("id").values_list(*keys))
    places = [dict(zip(("task", "run", "kernel", "evaluation", "board"), row, strict=True)) for row in rows]
    used = Strategy.objects.filter(pk__in=Evidence.objects.values("strategy")).order_by("id")
    strategies = cycle(used.values("direction", strategy=F("slug"), wording=F("current")))
    annotations = cycle(Annotation.objects.visible_to(user).values(annotation=F("pk")))
    places = [place | next(strategies) | next(annotations) for place in places]
    rng, worst = random.Random(0), 0.0
    print(f"{Task.objects.count():,} tasks, {Evaluation.objects.count():,} evaluations")
    print(f"{'URL':<48}{'median ms':>10}{'p95 ms':>8}{'queries':>9}")
    for pattern in (FIXED + SAMPLED).split():
        if only in pattern:
            samples = [_timed(client.get, pattern.format(**rng.choice(places))) for _ in range(requests + 1)]
            times, queries = zip(*samples[1:], strict=True)  # The first request compiles the templates.
            p95 = statistics.quantiles(times, n=20, method="inclusive")[-1]
            worst = max(worst, p95)
            print(f"{pattern:<48}{statistics.median(times):>10.0f}{p95:>8.0f}{max(queries):>9}", flush=True)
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
    with own_home(options.keep and options.keep / "generated-hub"), hub.opened():
        measure(options.tasks, options.requests, options.only)


if __name__ == "__main__":
    main()
