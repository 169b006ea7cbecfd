"""Runs as plain values, for JSON and for a terminal."""

import re
from statistics import fmean, geometric_mean, median
from typing import NamedTuple, Self

from django.template.defaultfilters import pluralize
from msgspec import Struct

from apps.benchmarks.judge.verdict import Outcome, WorkloadResult
from apps.optimizer.models import Run, Step, Writer

KEEP_THE_REFERENCE = "\n\nclass ModelNew(Model):\n    pass\n"


class StepReport(Struct, frozen=True):
    number: int
    parent: int | None
    writer: str
    direction: str | None
    strategy: str | None
    setting: str
    verdict: str | None
    speedup: float | None
    reason: str
    seconds: float | None

    @classmethod
    def of(cls, step: Step) -> Self:
        return cls(
            number=step.number,
            parent=step.parent.number if step.parent else None,
            writer=step.writer,
            direction=step.direction_id,
            strategy=step.strategy.strategy.slug if step.strategy else None,
            setting=step.setting,
            verdict=step.verdict,
            speedup=step.speedup,
            reason=step.reason,
            seconds=(step.finished_at - step.created_at).total_seconds() if step.finished_at else None,
        )

    def summary(self) -> str:
        move = " / ".join(filter(None, (self.direction, self.setting or self.strategy))) or "no advice"
        outcome = f"{self.speedup:.2f}×" if self.speedup else f"{self.verdict}: {' '.join(self.reason.split())[:300]}"
        return f"Step {self.number} ({self.writer}; {move}): {outcome}"


class WorkloadReport(Struct, frozen=True):
    name: str
    weight: float
    kernel_ms: float
    speedup: float
    speedup_vs_compile: float | None
    speedup_vs_incumbent: float | None

    @classmethod
    def of(cls, result: WorkloadResult) -> Self:
        ratios = result.speedup, result.speedup_vs_compile, result.speedup_vs_incumbent
        return cls(result.name, result.weight, result.timing.kernel_ms, *ratios)


class RunReport(Struct, frozen=True):
    run: int
    task: str
    suite: str
    status: str
    refused: bool  # The judge would not accept the task.
    error: str
    device: str
    stack: str
    speedup: float | None  # Confirmed. 1 where the reference is kept.
    speedup_vs_compile: float | None
    speedup_vs_tf32: float | None
    speedup_vs_incumbent: float | None
    worst_speedup: float | None
    worst_workload: str
    workloads: list[WorkloadReport]
    language: str | None  # None where the reference is kept.
    own_share: float | None
    tokens: int
    cost: float
    seconds: float
    notes: list[str]
    steps: list[StepReport]
    sweep: list[StepReport]

    @classmethod
    def of(cls, run: Run) -> Self:
        result, error = run.result, run.error
        if result and result.disqualified_at:
            error, result = f"Its kernel has been disqualified: {result.disqualified_for}", None
        history = run.history()
        profile = result.report.profile if result else None
        return cls(
            run=run.pk,
            task=run.revision.task.name,
            suite=run.revision.task.suite,
            status=run.status,
            refused=bool(run.baseline and run.baseline.verdict != Outcome.CORRECT),
            error=error,
            device=run.device.name,
            stack=result.stack if result else run.device.stack,
            speedup=result.speedup if result else None,
            speedup_vs_compile=result.speedup_vs_compile if result else None,
            speedup_vs_tf32=result.speedup_vs_tf32 if result else None,
            speedup_vs_incumbent=result.speedup_vs_incumbent if result else None,
            worst_speedup=result.worst_speedup if result else None,
            worst_workload=result.worst_workload if result else "",
            workloads=list(map(WorkloadReport.of, result.report.workloads if result else [])),
            language=result.kernel.language if result and result.kernel else None,
            own_share=profile.own_share if profile else None,
            tokens=run.tokens,
            cost=float(run.cost),
            seconds=run.seconds,
            notes=run.notes,
            steps=[StepReport.of(step) for step in history if step.writer != Writer.SWEEP],
            sweep=[StepReport.of(step) for step in history if step.writer == Writer.SWEEP],
        )

    @property
    def score(self) -> "Score":
        ratios = self.speedup, self.speedup_vs_compile, self.speedup_vs_tf32
        return Score(*ratios, len(self.steps), self.tokens, self.seconds)

    def summary(self) -> str:
        if self.speedup is None:
            return f"Run {self.run}: {self.status}"
        winner = f"{self.language} kernel, {self.own_share or 0:.0%} of its time in its own code"
        shapes = "".join(
            f"\n  {printable(item.name)}: {_against(item)}{' (the worst)' * (item.name == self.worst_workload)}"
            for item in self.workloads
        )
        return (
            f"Run {self.run}: {_against(self)}, "
            f"on {self.device}\n  {winner if self.language else 'keep the reference'}; "
            f"{len(self.steps)} step{pluralize(self.steps)}, {self.tokens:,} tokens, {self.seconds:.0f} s{shapes}"
        )


class Score(NamedTuple):
    speedup: float | None
    speedup_vs_compile: float | None
    speedup_vs_tf32: float | None
    steps: int
    tokens: int
    seconds: float


class Figures(Struct, frozen=True):
    """A task with no confirmed result counts as 1. One without a time for another baseline is left out of its mean."""

    count: int
    geomean: float | None
    median: float | None
    geomean_vs_compile: float | None
    median_vs_compile: float | None
    count_vs_compile: int
    geomean_vs_tf32: float | None
    median_vs_tf32: float | None
    count_vs_tf32: int
    mean_steps: float
    mean_tokens: float
    mean_minutes: float

    @classmethod
    def of(cls, scores: list[Score]) -> Self:
        eager = [score.speedup or 1.0 for score in scores]
        compiled = [score.speedup_vs_compile for score in scores if score.speedup_vs_compile]
        tf32 = [score.speedup_vs_tf32 for score in scores if score.speedup_vs_tf32]
        efforts = [(score.steps, score.tokens, score.seconds / 60) for score in scores] or [(0, 0, 0)]
        steps, tokens, minutes = map(fmean, zip(*efforts, strict=True))
        return cls(
            len(eager),
            *_middles(eager),
            *_middles(compiled),
            len(compiled),
            *_middles(tf32),
            len(tf32),
            steps,
            tokens,
            minutes,
        )

    def summary(self) -> str:
        tf32 = f"{_times(self.geomean_vs_tf32)} eager with TF32 (median {_times(self.median_vs_tf32)}, "
        return (
            f"{self.count} task{'s' * (self.count != 1)}: "
            f"geomean {_times(self.geomean)} eager (median {_times(self.median)}), "
            f"{_times(self.geomean_vs_compile)} torch.compile "
            f"(median {_times(self.median_vs_compile)}, over {self.count_vs_compile})"
            + f", {tf32}over {self.count_vs_tf32})" * bool(self.count_vs_tf32)
            + f"; a task took {self.mean_steps:.1f} steps, {self.mean_tokens:,.0f} tokens "
            + f"and {self.mean_minutes:.1f} minutes"
        )


class BenchReport(Struct, frozen=True):
    tasks: list[RunReport]
    refused: dict[str, str]  # Reasons by file. These are in no figure.
    geomean: float | None
    median: float | None
    geomean_vs_compile: float | None
    suites: dict[str, Figures]
    overall: Figures

    @classmethod
    def of(cls, runs: list[RunReport], refused: dict[str, str]) -> Self:
        whole, names = Figures.of([run.score for run in runs]), sorted({run.suite for run in runs})
        suites = {name: Figures.of([run.score for run in runs if run.suite == name]) for name in names}
        return cls(runs, refused, whole.geomean, whole.median, whole.geomean_vs_compile, suites, whole)

    def summary(self) -> str:
        lines = [f"{'Task':<56} {'Eager':>8} {'TF32':>8} {'Compile':>8} {'Steps':>6} {'Tokens':>9} {'Minutes':>8}"]
        lines += [
            f"{f'{run.suite}/{run.task}':<56.56} {_times(run.speedup):>8} {_times(run.speedup_vs_tf32):>8} "
            f"{_times(run.speedup_vs_compile):>8} {len(run.steps):>6} {run.tokens:>9,} {run.seconds / 60:>8.1f}"
            for run in self.tasks
        ]
        lines += ["", *(f"Refused {file}: {' '.join(reason.split())[:300]}" for file, reason in self.refused.items())]
        if len(self.suites) > 1:
            lines += [f"{name}, {figures.summary()}" for name, figures in self.suites.items()]
        lines += [self.overall.summary(), *sorted({f"{run.device}; {run.stack}" for run in self.tasks})]
        return printable("\n".join(lines))


def best_source(run: Run) -> str | None:
    """Always a kernel file, so that whatever uses it needs no special case for a reference that is kept."""
    if run.result is None or run.result.disqualified_at:
        return None
    return run.result.kernel.source if run.result.kernel else run.revision.source + KEEP_THE_REFERENCE


def printable(text: str) -> str:
    """Reasons quote untrusted code, which must not steer a terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "?", text)


def _middles(values: list[float]) -> tuple[float | None, float | None]:
    return (geometric_mean(values), median(values)) if values else (None, None)


def _against(report: RunReport | WorkloadReport) -> str:
    incumbent = f", {_times(report.speedup_vs_incumbent)} the incumbent" * bool(report.speedup_vs_incumbent)
    return f"{_times(report.speedup)} eager, {_times(report.speedup_vs_compile)} torch.compile{incumbent}"


def _times(ratio: float | None) -> str:
    return f"{ratio:.2f}×" if ratio else "n/a"
