"""Each feature through each door, on a usual hub with usual inputs and with ten times of both; then the hub's own
share of a step. Requests go to a real gunicorn, and commands are real processes.

python -m benchmarks.doors

What a judge or a compiler decides is timed elsewhere: see self_judge.py and export.py.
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
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

import httpx2

from benchmarks.checks import reported
from benchmarks.homes import own_home
from kernelhub import hub, paths
from tests.hub import process
from tests.optimizer.llm_server import MODEL, LlmServer, reply

HELP_MS, STEP_MS, STEPS, WARM_UP = 300, 100, 24, 2
DOORS = ("page", "rest", "mcp", "cli")
SERIAL = itertools.count()


class Visit:
    """One use of a door, at a place in the hub. Each method raises unless the hub did as it was asked."""

    def __init__(self, clients: dict[str, httpx2.Client], folder: Path, place: dict[str, int], scale: int) -> None:
        self.clients, self.file = clients, folder / f"file-{next(SERIAL)}"
        self.task, self.run, self.kernel, self.evaluation, self.board, self.device = place.values()
        lines = "".join(f"SCALE_{number} = {number} * 0.5\n" for number in range(100 * scale))
        self.source = f"{(paths.ASSETS / 'examples' / 'rms_norm.py').read_text()}{lines}# {self.file.name}\n"
        self.solution = f"{self.source}class ModelNew(Model):\n    pass\n"
        self.file.with_suffix(".py").write_text(self.source)

    @cached_property
    def waiting(self) -> int:
        """A run whose first step waits for an agent."""
        from apps.optimizer.models import Run

        like = Run.objects.get(pk=self.run)
        facts = {"writer": "agent", "phase": "write", "status": "running", "baseline": like.baseline}
        run = Run.objects.create(revision=like.revision, device=like.device, **facts)
        run.steps.create(number=1, writer="agent", prompt=self.source)
        return run.pk

    def page(self, url: str, **form: object) -> None:
        response = self.clients["page"].request("POST" if form else "GET", url, data=form)
        assert response.status_code == (302 if form else 200), (url, response.status_code, response.text[-2000:])

    def rest(self, path: str, **body: object) -> dict:
        response = self.clients["api"].request("POST" if body else "GET", f"/api/v1/{path}", json=body or None)
        assert response.is_success, (path, response.text[:2000])
        return response.json() if "json" in response.headers["Content-Type"] else {}

    def mcp(self, tool: str, **arguments: object) -> dict:
        call = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": tool, "arguments": arguments}}
        result = self.clients["api"].post("/mcp", json=call, headers={"MCP-Protocol-Version": "2025-06-18"}).json()
        assert "result" in result and not result["result"].get("isError"), result  # noqa: PT018
        return result["result"]["structuredContent"]

    def cli(self, *arguments: object) -> None:
        api = self.clients["api"]
        remote = {"KERNELHUB_URL": str(api.base_url), "KERNELHUB_TOKEN": api.headers["Authorization"].split()[1]}
        command = [process.KERNELHUB, *map(str, arguments)]
        done = subprocess.run(command, env=os.environ | remote, capture_output=True, text=True)
        assert not done.returncode, (arguments, done.stderr)


NEW_TASK = {"name": "Timed", "precision": "standard", "mode": "eval", "visibility": "organization"}
NEW_RUN = {"writer": "llm:", "max_steps": 6, "policy": "greedy", "candidates": 1}
WORDS = {"title": "Keep a row in registers", "when": "A row is short.", "direction": "fusion"}
FEATURES: dict[str, dict[str, Callable[[Visit], object]]] = {
    "Add a task and start a run": {
        "page": lambda at: at.page("/tasks/new/", source=at.source, devices=at.device, **NEW_TASK, **NEW_RUN),
        "rest": lambda at: at.rest("runs/", task=at.rest("tasks/", name="Timed", source=at.source)["id"]),
        "mcp": lambda at: at.mcp(
            "start_run", task=at.mcp("submit_task", name="Timed", source=at.source)["id"], writer="llm"
        ),
        "cli": lambda at: at.cli("remote", "submit", at.file.with_suffix(".py"), "--no-wait"),
    },
    "Submit a kernel": {
        "page": lambda at: at.page(f"/tasks/{at.task}/r1/submit/", source=at.solution, devices=at.device),
        "rest": lambda at: at.rest("kernels/", task=at.task, source=at.solution),
        "mcp": lambda at: at.mcp("submit_kernel", task=at.task, source=at.solution),
    },
    "Answer a prompt": {
        "page": lambda at: at.page(f"/runs/{at.waiting}/steps/1/", reply=reply(at.solution)),
        "rest": lambda at: at.rest(f"runs/{at.waiting}/answer/", number=1, reply=reply(at.solution)),
        "mcp": lambda at: at.mcp("answer_step", run=at.waiting, number=1, reply=reply(at.solution)),
    },
    "Cancel a run": {
        "page": lambda at: at.page(f"/runs/{at.waiting}/cancel/", now=1),
        "rest": lambda at: at.rest(f"runs/{at.waiting}/cancel/", now=1),
        "mcp": lambda at: at.mcp("cancel_run", id=at.waiting),
        "cli": lambda at: at.cli("remote", "cancel", at.waiting),
    },
    "Follow a run": {
        "page": lambda at: at.page(f"/runs/{at.run}/"),
        "rest": lambda at: (at.rest(f"runs/{at.run}/"), at.rest(f"runs/{at.run}/steps/")),
        "mcp": lambda at: at.mcp("get_run", id=at.run),
        "cli": lambda at: at.cli("remote", "status", at.run),
    },
    "Read a step": {
        "page": lambda at: at.page(f"/runs/{at.run}/steps/9/"),
        "rest": lambda at: at.rest(f"runs/{at.run}/steps/9/"),
    },
    "Read a verdict": {
        "page": lambda at: at.page(f"/evaluations/{at.evaluation}/"),
        "rest": lambda at: at.rest(f"evaluations/{at.evaluation}/"),
        "mcp": lambda at: at.mcp("get_evaluation", id=at.evaluation),
    },
    "Download a kernel": {
        "page": lambda at: at.page(f"/kernels/{at.kernel}/download/"),
        "rest": lambda at: at.rest(f"kernels/{at.kernel}/download/"),
        "mcp": lambda at: at.mcp("get_kernel", id=at.kernel),
        "cli": lambda at: at.cli("remote", "download", at.run, "--out", at.file),
    },
    "List runs": {"page": lambda at: at.page("/runs/"), "rest": lambda at: at.rest("runs/")},
    "A leaderboard": {
        "page": lambda at: at.page(f"/leaderboards/{at.board}/"),
        "rest": lambda at: at.rest(f"boards/{at.board}/"),
    },
    "Standings": {
        "page": lambda at: at.page("/leaderboards/by/person/"),
        "rest": lambda at: at.rest("standings/person/"),
    },
    "Search the memory": {
        "page": lambda at: at.page("/memory/strategies/?q=shared+memory+tiles"),
        "rest": lambda at: at.rest("strategies/?q=tile"),
        "mcp": lambda at: at.mcp("search_memory", text="shared memory tiles"),
    },
    "Propose a strategy": {"mcp": lambda at: at.mcp("propose_strategy", kernel=at.kernel, steps=["Load it."], **WORDS)},
    "Workers and queues": {
        "page": lambda at: at.page("/workers/"),
        "rest": lambda at: at.rest("queues/"),
        "mcp": lambda at: at.mcp("describe_hub"),
    },
    "Export the memory": {"cli": lambda at: at.cli("memory", "export", at.file)},
    "Export trajectories": {"cli": lambda at: at.cli("trajectories", os.devnull)},
    "Back up": {"cli": lambda at: at.cli("backup", at.file)},
    "--help": {"cli": lambda at: at.cli("--help")},
}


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

    user, rng, found = User.objects.get(username="user0"), random.Random(0), {}
    keys = ("revision__task", "record__runs", "record__kernel", "record", "id", "device")
    places = list(Board.objects.visible_to(user).order_by("id").values(*keys))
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
                    use(Visit(clients, home, rng.choice(places), scale))
                while len(times) < requests and sum(times) < 2:
                    visit = Visit(clients, home, rng.choice(places), scale)
                    _ = visit.waiting
                    start = time.perf_counter()
                    use(visit)
                    times.append(time.perf_counter() - start)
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
