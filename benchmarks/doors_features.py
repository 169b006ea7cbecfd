"""What it takes to use each feature through each of its doors."""

import itertools
import os
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

import httpx2

from kernelhub import paths
from tests.hub import process
from tests.optimizer.llm_server import MODEL, reply

SERIAL = itertools.count()


class Visit:
    """One use of a door, at a place in the hub. Each door raises unless the hub did as it was asked.

    `seconds` counts the time behind the doors, and not that of setting the scene.
    """

    def __init__(self, clients: dict[str, httpx2.Client], folder: Path, place: dict[str, int], scale: int) -> None:
        self.clients, self.file, self.seconds = clients, folder / f"file-{next(SERIAL)}", 0.0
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

    @cached_property
    def proposal(self) -> int:
        """Another person's, waiting for review."""
        from apps.accounts.models import User
        from apps.memory.content import Content
        from apps.memory.models import Direction, Strategy

        content = Content(WORDS["title"], WORDS["when"], ["Load it."])
        direction, author = Direction.objects.get(slug=WORDS["direction"]), User.objects.get(username="user1")
        return Strategy.objects.propose(direction, content, author=author).pk

    @cached_property
    def exported(self) -> int:
        """The run, as if a worker had tried its package."""
        from apps.optimizer import exporting
        from apps.optimizer.models import Run

        run = Run.objects.get(pk=self.run)
        trial = exporting.request(run, run.author)
        Run.objects.filter(pk=trial.pk).update(status="finished", phase="done", interface=self.source)
        return run.pk

    def written_by(self, *arguments: str) -> Path:
        subprocess.run([process.KERNELHUB, *arguments, self.file], check=True, capture_output=True)
        return self.file

    @contextmanager
    def _timed(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.seconds += time.perf_counter() - start

    def page(self, url: str, **form: object) -> None:
        with self._timed():
            response = self.clients["page"].request("POST" if form else "GET", url, data=form)
        assert response.status_code == (302 if form else 200), (url, response.status_code, response.text[-2000:])

    def rest(self, path: str, **body: object) -> dict:
        with self._timed():
            response = self.clients["api"].request("POST" if body else "GET", f"/api/v1/{path}", json=body or None)
        assert response.is_success, (path, response.text[:2000])
        return response.json() if "json" in response.headers["Content-Type"] else {}

    def mcp(self, tool: str, **arguments: object) -> dict:
        call = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": tool, "arguments": arguments}}
        with self._timed():
            result = self.clients["api"].post("/mcp", json=call, headers={"MCP-Protocol-Version": "2025-06-18"}).json()
        assert "result" in result and not result["result"].get("isError"), result  # noqa: PT018
        return result["result"]["structuredContent"]

    def cli(self, *arguments: object, **environment: str) -> None:
        api = self.clients["api"]
        remote = {"KERNELHUB_URL": str(api.base_url), "KERNELHUB_TOKEN": api.headers["Authorization"].split()[1]}
        command = [process.KERNELHUB, *map(str, arguments)]
        with self._timed():
            done = subprocess.run(command, env=os.environ | remote | environment, capture_output=True, text=True)
        assert not done.returncode, (arguments, done.stderr)


NEW_TASK = {"name": "Timed", "precision": "standard", "mode": "eval", "visibility": "organization"}
NEW_RUN = {"writer": "llm:", "max_steps": 6, "policy": "greedy", "candidates": 1}
WORDS = {"title": "Keep a row in registers", "when": "A row is short.", "direction": "fusion"}
STRATEGY = {**WORDS, "steps": "Load it once.", "syntax": "cuda", "prior": 0.1}
FEATURES: dict[str, dict[str, Callable[[Visit], object]]] = {
    "Add a task and start a run": {
        "page": lambda at: at.page("/tasks/new/", source=at.source, devices=at.device, **NEW_TASK, **NEW_RUN),
        "rest": lambda at: at.rest("runs/", task=at.rest("tasks/", name="Timed", source=at.source)["id"]),
        "mcp": lambda at: at.mcp(
            "start_run", task=at.mcp("submit_task", name="Timed", source=at.source)["id"], writer="llm"
        ),
        "cli": lambda at: at.cli("remote", "submit", at.file.with_suffix(".py"), "--no-wait"),
    },
    "Ask for a draft": {
        "page": lambda at: at.page("/tasks/drafts/new/", description="RMSNorm", model=MODEL, device=at.device),
        "rest": lambda at: at.rest("drafts/", description="RMSNorm"),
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
    "Give a hint": {
        "page": lambda at: at.page(f"/runs/{at.waiting}/hint/", hint="Try wider loads."),
        "rest": lambda at: at.rest(f"runs/{at.waiting}/hint/", text="Try wider loads."),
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
    "Ask for a wheel": {
        "page": lambda at: at.page(f"/runs/{at.run}/export/", now=1),
        "rest": lambda at: at.rest(f"runs/{at.run}/export/", now=1),
    },
    "Download a wheel": {
        "page": lambda at: at.page(f"/runs/{at.exported}/wheel/"),
        "rest": lambda at: at.rest(f"runs/{at.exported}/wheel/"),
        "cli": lambda at: at.cli("export", at.exported, "--out", at.file),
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
    "Propose a strategy": {
        "page": lambda at: at.page("/memory/propose/", **STRATEGY),
        "mcp": lambda at: at.mcp("propose_strategy", kernel=at.kernel, steps=["Load it."], **WORDS),
    },
    "Propose a winner": {
        "page": lambda at: at.page(f"/memory/kernels/{at.kernel}/propose/", **WORDS),
        "rest": lambda at: at.rest(f"kernels/{at.kernel}/propose/", **WORDS),
    },
    "Read a proposal": {"page": lambda at: at.page(f"/memory/revisions/{at.proposal}/")},
    "Edit a proposal": {"page": lambda at: at.page(f"/memory/revisions/{at.proposal}/edit/", **STRATEGY)},
    "Promote a proposal": {"page": lambda at: at.page(f"/memory/revisions/{at.proposal}/", action="promote")},
    "Annotate a kernel": {
        "page": lambda at: at.page(f"/memory/kernels/{at.kernel}/", action="annotate", line=1, text="Load this once.")
    },
    "Workers and queues": {
        "page": lambda at: at.page("/workers/"),
        "rest": lambda at: at.rest("queues/"),
        "mcp": lambda at: at.mcp("describe_hub"),
    },
    "Export the memory": {"cli": lambda at: at.cli("memory", "export", at.file)},
    "Import the memory": {"cli": lambda at: at.cli("memory", "import", at.written_by("memory", "export"))},
    "Export trajectories": {"cli": lambda at: at.cli("trajectories", os.devnull)},
    "Back up": {"cli": lambda at: at.cli("backup", at.file)},
    "Restore": {
        "cli": lambda at: at.cli("restore", at.written_by("backup"), KERNELHUB_HOME=f"{at.file}-home", DATABASE_URL="")
    },
    "--help": {"cli": lambda at: at.cli("--help")},
}
