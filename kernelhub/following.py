"""A command's runs: finds or starts their workers, shows their progress, and cancels them if it is interrupted."""

import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, fields
from decimal import Decimal
from pathlib import Path
from typing import Any, Self

import typer
from django.conf import settings
from django.db import connection

from apps.benchmarks.judge.client import JudgeError, UnknownDevice
from apps.benchmarks.judge.verdict import Language, Mode, Precision
from apps.benchmarks.models import Device, Task, TaskRevision
from apps.memory.content import storable
from apps.memory.terms import Memory
from apps.optimizer import llm
from apps.optimizer.models import LanguageModel, Run, RunError, Worker, Writer
from apps.optimizer.models.providers import offered_models
from apps.optimizer.policies import Policy
from apps.optimizer.reports import StepReport, printable
from apps.optimizer.tasks import judge
from kernelhub import host, hub
from kernelhub.commands import shared

POLL_SECONDS = 0.2
SETTLED_SECONDS = 1.0  # A reply file that changed more recently may still be being written.
HUB_ABSENCE_SECONDS = 30


@dataclass(frozen=True)
class Search:
    steps: int
    memory: Memory
    language: Language | None
    recipes: bool
    max_tokens: int | None
    max_seconds: int | None
    max_cost: float | None
    policy: Policy
    candidates: int
    agent: Path | None
    model: str = ""
    regions: int = 0

    @classmethod
    def among(cls, arguments: dict[str, Any]) -> Self:
        """From a command's arguments of the same names."""
        return cls(**{item.name: arguments[item.name] for item in fields(cls)})

    @classmethod
    def of(cls, run: Run, agent: Path | None) -> Self:
        advice = Memory(run.memory_mode), Language(run.language), run.recipes
        budgets = run.max_tokens, run.max_seconds, None if run.max_cost is None else float(run.max_cost)
        return cls(run.max_steps, *advice, *budgets, Policy(run.policy), run.candidates, agent, run.model, run.regions)

    def options(self, model: str) -> dict[str, Any]:
        return {
            "max_steps": self.steps,
            "memory_mode": self.memory.value,
            "language": self.language or "",
            "recipes": self.recipes,
            "max_tokens": self.max_tokens,
            "max_seconds": self.max_seconds,
            "max_cost": None if self.max_cost is None else Decimal(f"{self.max_cost:.6f}"),
            "policy": self.policy.value,
            "candidates": self.candidates,
            "writer": Writer.AGENT if self.agent else Writer.LLM,
            "model": "" if self.agent else model,
        } | ({"regions": self.regions} if self.regions else {})  # A bench finds its earlier runs by these options.


@dataclass
class Crew:
    search: Search
    device: Device
    model: str
    slots: int
    own: host.Host | None  # None where a hub's workers do the work.
    runs: list[Run] = field(default_factory=list)
    shown: dict[int, set[object]] = field(default_factory=dict)
    hub_seen: float = field(default_factory=time.monotonic)

    @property
    def lane(self) -> str:
        return self.own.lane if self.own else ""

    def start(self, revision: TaskRevision, *, hint: str = "", **more: Any) -> Run:
        options = self.search.options(self.model) | more
        try:
            run = Run.objects.start(revision, self.device, lane=self.lane, hint=storable(hint), **options)
        except RunError as error:
            shared.fail(str(error))
        self.follow(run)
        return run

    def resume(self, run: Run) -> None:
        if run.device != self.device:
            shared.fail(
                f"{run} is for {run.device}, not for {self.device}. If this host has one, name it with --device."
            )
        try:
            run.resume(lane=self.lane)
        except RunError as error:
            shared.fail(str(error))
        self.follow(run)

    def finish(self) -> None:
        while self.runs:
            self.watch()

    def follow(self, run: Run) -> None:
        self.runs.append(run)
        self.shown[run.pk] = set(run.steps.exclude(finished_at=None).values_list("number", flat=True))
        _say(run, f"{run.revision.task} on {self.device}")

    def watch(self) -> list[Run]:
        """Wait a moment, and return the runs that have ended."""
        time.sleep(POLL_SECONDS)
        self._tend()
        ended = []
        with host.outlasting_the_database():
            for run in self.runs:
                run.refresh_from_db()
                self._show(run)
                if not run.is_active:
                    ended.append(run)
                elif self.search.agent:
                    self._exchange(run, self.search.agent)
        self.runs = [run for run in self.runs if run not in ended]
        return ended

    def _tend(self) -> None:
        if self.own:
            self.own.tend()
        elif host.hub_is_running():
            self.hub_seen = time.monotonic()
        elif time.monotonic() > self.hub_seen + HUB_ABSENCE_SECONDS:
            shared.fail("the hub has stopped. What was found so far is kept.", shared.FAILED)

    def _show(self, run: Run) -> None:
        shown = self.shown[run.pk]
        numbers = [key for key in shown if isinstance(key, int)]
        steps = run.steps.exclude(finished_at=None).exclude(number__in=numbers)
        lines: dict[object, str] = {step.number: StepReport.of(step).summary() for step in steps}
        if run.is_active:
            lines[run.phase] = run.get_phase_display()
        lines |= {note: note for note in run.notes}
        for key, line in lines.items():
            self._say_once(run, key, line)

    def _exchange(self, run: Run, folder: Path) -> None:
        if not (step := run.awaited_step):
            return
        prompt, reply = (folder / f"run{run.pk}-{step.label}.{kind}.md" for kind in ("prompt", "reply"))
        if prompt not in self.shown[run.pk]:
            _put(prompt, step.prompt.encode())
            self._say_once(run, prompt, f"The prompt is in {prompt}. Waiting for {reply}")
        try:
            is_settled = reply.exists() and abs(time.time() - reply.stat().st_mtime) > SETTLED_SECONDS
            if is_settled and (text := reply.read_text(encoding="utf-8-sig")).strip():
                run.answer(step.number, text)
        except (OSError, UnicodeError, RunError) as error:
            self._say_once(run, reply, f"Cannot use {reply}: {error}")

    def _say_once(self, run: Run, key: object, line: str) -> None:
        if key not in self.shown[run.pk]:
            self.shown[run.pk].add(key)
            _say(run, line)


@contextmanager
def crew(device: str | None, search: Search, *, slots: int | None) -> Iterator[Crew]:
    with _staffed(device, search, slots) as crew:
        try:
            yield crew
        finally:
            if crew.runs:
                connection.close()  # An interrupt may have cut a query short.
            for run in crew.runs:
                run.cancel()
                _say(run, "Cancelled" if run.is_benched else f"Cancelled. To go on: kernelhub resume {run.pk}")


@contextmanager
def _staffed(name: str | None, search: Search, slots: int | None) -> Iterator[Crew]:
    """A running hub's workers are used if they have the device, and the LLM that this command is set up for."""
    workers = host.hub_workers()
    wanted = {"cuda": "cuda:0"}.get(name or "", name)
    ours = next((item for item in workers if item.device and wanted in (None, item.local_id)), None)
    if ours and ours.device and (model := _model_among(workers, search.model)) is not None:
        yield Crew(search, ours.device, model, slots or ours.slots, None)
        return
    if search.model not in ("", settings.LLM_MODEL, *(served := LanguageModel.objects.served_here())):
        known = ", ".join(sorted({*offered_models(), *served})) or "none"
        shared.fail(printable(f"no worker here can use the model {search.model!r}. The models on offer: {known}"))
    with host.running(lane=secrets.token_hex(8)) as own:
        try:
            wanted = judge().resolve(name)
            info = next(info for info in judge().devices if info.id == wanted)
            host.require_compilers(info)
        except JudgeError as error:
            shared.fail(str(error), shared.BAD_INPUT if isinstance(error, UnknownDevice) else shared.FAILED)
        slots = slots or host.default_slots(info)
        if search.steps and not search.agent:
            own.serve_llm(2 * slots, search.model)
        yield Crew(search, own.serve_device(info, slots), search.model or settings.LLM_MODEL, slots, own)


def _model_among(workers: list[Worker], named: str) -> str | None:
    if named not in ("", settings.LLM_MODEL):
        return named if named in Worker.objects.online().shared().model_names() else None
    offered = [(worker.model, worker.endpoint) for worker in workers if worker.model]
    if not settings.LLM_MODEL:
        return offered[0][0] if offered else ""
    return settings.LLM_MODEL if (settings.LLM_MODEL, llm.endpoint()) in offered else None


def store(path: Path, source: str, precision: Precision, mode: Mode, gradients: bool) -> TaskRevision:
    """A file is a task named after it, in a suite named after its folder. Raises SourceError."""
    names = {"name": storable(path.stem)[:200], "suite": storable(path.resolve().parent.name)[:200]}
    content = {"source": source, "precision": precision, "mode": mode, "gradients": gradients}
    with hub.exclusively():
        task = Task.objects.filter(author=None, team=None, **names).last() or Task.objects.create(**names)
        return task.revisions.filter(**content).first() or task.revise(**content)  # type: ignore[arg-type]


def _put(prompt: Path, text: bytes) -> None:
    try:
        if prompt.exists() and prompt.read_bytes() != text:
            shared.fail(f"{prompt} belongs to another hub's run. Give --agent an empty folder.")
        prompt.write_bytes(text)
    except OSError as error:
        shared.fail(f"cannot write {prompt}: {error.strerror}", shared.FAILED)


def _say(run: Run, text: str) -> None:
    typer.echo(f"[{run}] {printable(text)}", err=True)
