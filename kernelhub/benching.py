"""Many runs from one command. It keeps no state but the runs themselves, which it finds again by their settings."""

import hashlib
from collections import deque
from dataclasses import dataclass, field
from pathlib import Path

import msgspec
import typer

from apps.benchmarks.judge import source as sources
from apps.benchmarks.judge.verdict import Mode, Precision
from apps.benchmarks.models import TaskRevision
from apps.memory.content import storable
from apps.optimizer.models import Run, Status
from apps.optimizer.models.runs import BENCH_PREFIX
from apps.optimizer.reports import BenchReport, RunReport, best_source, printable
from kernelhub.commands.shared import bench_name
from kernelhub.following import Crew, store


@dataclass
class Bench:
    crew: Crew
    precision: Precision
    mode: Mode
    gradients: bool
    fresh: bool
    out: Path | None
    reports: dict[Path, RunReport] = field(default_factory=dict)
    refused: dict[str, str] = field(default_factory=dict)
    unanswered: list[str] = field(default_factory=list)

    def run(self, files: list[Path]) -> BenchReport:
        waiting, sources_of = deque(files), dict[int, list[Path]]()
        while waiting or self.crew.runs:
            while waiting and len(self.crew.runs) < self._room(files):
                file = waiting.popleft()
                if not (run := self._begin(file)):
                    continue
                if run.is_active:
                    sources_of.setdefault(run.pk, []).append(file)
                else:
                    self._collect(file, run, len(files))
            for run in self.crew.watch():
                for file in sources_of.pop(run.pk):
                    self._collect(file, run, len(files))
        return BenchReport.of([self.reports[file] for file in files if file in self.reports], self.refused)

    def _room(self, files: list[Path]) -> int:
        """A run that waits for its writer leaves its slot to another."""
        if self.crew.search.agent:
            return len(files)
        return self.crew.slots * (2 if self.crew.model and self.crew.search.steps else 1)

    def _begin(self, file: Path) -> Run | None:
        try:
            source = sources.decode(file.read_bytes())
            sources.check_task(source)
        except (OSError, sources.SourceError) as error:
            self.refused[storable(str(file))] = storable(str(error))
            return None
        return self._find_or_start(store(file, source, self.precision, self.mode, self.gradients))

    def _find_or_start(self, revision: TaskRevision) -> Run:
        crew = self.crew
        settings = msgspec.json.encode([crew.search.options(crew.model), crew.device.stack])
        key = f"{BENCH_PREFIX}{hashlib.sha256(settings).hexdigest()}"
        run = revision.runs.filter(device=crew.device, author=None, idempotency_key=key).first()
        if run and run in crew.runs:
            return run
        if run is None or self.fresh or (run.status == Status.FINISHED and run.lost_its_writer):
            return crew.start(revision, idempotency_key=key)
        run.cancel()  # A bench that was killed leaves its runs active, in a lane that nothing serves.
        if run.status != Status.FINISHED:
            crew.resume(run)
        return run

    def _collect(self, file: Path, run: Run, total: int) -> None:
        report = RunReport.of(run)
        if report.refused:
            self.refused[storable(str(file))] = report.error
        else:
            self.reports[file] = report
        if run.lost_its_writer:
            self.unanswered.append(report.task)
        done = len(self.reports) + len(self.refused)
        typer.echo(printable(f"({done}/{total}) {report.task}. {report.summary()} {report.error}".strip()), err=True)
        if self.out:
            name = bench_name(file)
            (self.out / f"{name}.json").write_bytes(msgspec.json.encode(report))
            if best := best_source(run):
                (self.out / f"{name}.kernel.py").write_text(best, encoding="utf-8")
