"""How many verdicts does the order of recipes cost? Memory warmed on other tasks, the shipped memory, and chance.

python -m benchmarks.recipe_order --warm hub.dump --cache verdicts.json TASK...

`--warm` is a backup of a hub that has run recipes. Its memory is rebuilt from the recipe steps of all its other tasks,
whatever their runs' memory mode, and learns nothing from TASK. Every arm is the real planner, up to the end of its
recipes. Each distinct kernel is judged once, unless `--warm`, `--verdicts` or `--cache` has its verdict already.
If `--seconds` runs out, the same command goes on from `--cache`.
"""

import argparse
import hashlib
import statistics
import threading
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import msgspec

from apps.benchmarks.judge.client import Judge, ScriptError
from apps.benchmarks.judge.verdict import Job, Verdict
from benchmarks.homes import own_home
from benchmarks.turns import take_turns
from kernelhub import hub
from kernelhub.commands import backup, shared

CLOSE = 1.05
BEFORE_THE_END = ("profile", "regions", "recipes")


class SharedJudge(Judge):
    """Answers each question once."""

    def __init__(self, home: Path, known: dict[str, Any], at_once: int) -> None:
        super().__init__(home)
        self.known, self.slots, self.locks = known, threading.Semaphore(at_once), defaultdict(threading.Lock)
        self.judged = 0

    def once(self, key, find):
        with self.locks[key]:
            if key not in self.known:
                with self.slots:
                    self.known[key] = find()
            return self.known[key]

    def evaluate(self, job):
        def find():
            verdict = Judge.evaluate(self, job)
            verdict = Judge.evaluate(self, job) if verdict.verdict == "task_error" else verdict
            self.judged += 1
            return msgspec.json.encode(verdict).decode()

        return read(self.once(key_of(job, self.name), find))

    def execute(self, function, argument, answer, **options):
        def find():
            try:
                return [Judge.execute(self, function, argument, Any, **options), ""]
            except ScriptError as error:
                return [None, str(error)]

        value, error = self.once(digest(function, argument), find)
        if error:
            raise ScriptError(error)
        return msgspec.convert(value, answer)


def read(text: str) -> Verdict:
    """JSON has no infinity, which is the error of some rejected kernels. Nothing here needs the probes."""
    return msgspec.convert(msgspec.json.decode(text) | {"probes": []}, Verdict)


def digest(*parts) -> str:
    return hashlib.sha256(msgspec.json.encode(parts)).hexdigest()


def key_of(job: Job, device: str) -> str:
    """The comment that lists a kernel's recipes also lists those that were left nothing to do."""
    from apps.optimizer.prompts import RECIPE_HEADING

    return digest(device, job.task, RECIPE_HEADING.sub("", job.kernel or ""), job.precision, job.mode, job.gradients)


def harvest(known: dict[str, Any], sources: list[str]) -> None:
    """The verdicts of searches. Confirmations are of another build."""
    from django.db.models import Q

    from apps.benchmarks.models import Evaluation
    from apps.optimizer.models import Run, Step

    searched = Q(pk__in=Step.objects.values("evaluation")) | Q(pk__in=Run.objects.values("baseline"))
    for item in Evaluation.objects.filter(searched, revision__source__in=sources).exclude(verdict="task_error"):
        key = key_of(item.revision.job(item.kernel, ""), item.device.name)
        known.setdefault(key, msgspec.json.encode(item.details).decode())


def warm(sources: list[str]) -> str:
    from apps.memory.models import Evidence
    from apps.optimizer import results
    from apps.optimizer.models import Step, Ticket

    Ticket.objects.all().delete()
    Evidence.objects.all().forget()
    steps = Step.objects.filter(writer="recipe", status="judged").exclude(run__revision__source__in=sources)
    for step in steps.order_by("id"):
        results.remember(step.run, step)
    return f"{Evidence.objects.count()} outcomes of {Evidence.objects.values('task').distinct().count()} other tasks"


def speedups(run) -> list[float]:
    """The reference's, and then one for each verdict."""
    return [1.0, *(step.speedup or 0.0 for step in run.history() if step.status == "judged")]


def is_open(run) -> bool:
    return run.is_active and run.phase in BEFORE_THE_END


def advance(run, judge, device, enough, deadline) -> None:
    from django.db import connection

    from apps.optimizer import planning, work

    while is_open(run) and max(speedups(run)) < enough and time.monotonic() < deadline:
        save = work.perform(run, judge, device)
        if time.monotonic() < deadline:
            with run.locked():
                save(run)
                if run.is_active:
                    planning.plan(run)
    connection.close()


def together(jobs, judge, device, deadline) -> None:
    """`jobs` holds runs, each with the speedup at which it may pause."""
    from apps.optimizer.models import Run

    own = [(Run.objects.get(pk=run.pk), judge, device, enough, deadline) for run, enough in jobs]
    threads = [threading.Thread(target=advance, args=arguments, daemon=True) for arguments in own]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(max(0, min(deadline - time.monotonic(), threading.TIMEOUT_MAX)))
    for run, _ in jobs:
        run.refresh_from_db()


def best(runs) -> float:
    return max(max(speedups(run)) for run in runs)


def needed(run, target: float) -> int | None:
    return next((count for count, speedup in enumerate(speedups(run)) if speedup >= target), None)


def table(arms: dict[str, list]) -> str:
    """A run that ends short of the target is charged all its verdicts and one more, and marked with a plus."""
    lines, totals = [f"{'Task':<44}{'Best':>8}{'Warmed':>8}{'Shipped':>9}{'Random':>8}  each seed"], []
    for name, runs in arms.items():
        found = [needed(run, best(runs) / CLOSE) for run in runs]
        pending = [is_open(run) for run in runs[:2]] + [
            is_open(r) and n is None for r, n in zip(runs, found, strict=True)
        ]
        if any(pending) or any(run.error for run in runs):
            lines.append(f"{name:<44.44}  left out: {' '.join(runs[0].error.split())[:100] or 'time ran out'}")
            continue
        counts = [len(speedups(run)) if count is None else count for run, count in zip(runs, found, strict=True)]
        cells = [f"{count}{'+' * (reached is None)}" for count, reached in zip(counts, found, strict=True)]
        totals.append((counts[0], counts[1], statistics.fmean(counts[2:])))
        lines.append(
            f"{name:<44.44}{best(runs):>7.2f}×{cells[0]:>8}{cells[1]:>9}{totals[-1][2]:>8.1f}  {' '.join(cells[2:])}"
        )
    if totals:
        warmed, shipped, chance = map(sum, zip(*totals, strict=True))
        lines.append(f"{f'Verdicts until within 5%, on {len(totals)} tasks':<52}{warmed:>8}{shipped:>9}{chance:>8.1f}")
    return "\n".join(lines)


def compare(options, judge, sources: dict[str, str], deadline: float) -> str:
    from apps.benchmarks.models import Device, Task
    from apps.memory.models import Evidence
    from apps.optimizer.models import Run

    info = next(info for info in judge.devices if info.id == judge.resolve(options.device))
    device, judge.name, arms = Device.objects.register(info), info.name, {}
    print(f"On {info.name}, warmed with {warm(list(sources.values()))}.")
    for name, source in sources.items():
        revision = Task.objects.create(name=name).revise(source)
        modes = ["frozen", "frozen", *["none"] * options.seeds]
        arms[name] = [Run.objects.start(revision, device, model="", max_steps=0, memory_mode=mode) for mode in modes]
    together([(runs[0], float("inf")) for runs in arms.values()], judge, info.id, deadline)
    Evidence.objects.all().forget()
    together([(runs[1], float("inf")) for runs in arms.values()], judge, info.id, deadline)
    while time.monotonic() < deadline:  # Chance pauses near the best so far, and goes on if a seed has raised that.
        short = [(run, best(runs) / CLOSE) for runs in arms.values() for run in runs[2:] if is_open(run)]
        if not (
            short := [(run, target) for run, target in short if needed(run, target) is None][: 4 * options.at_once]
        ):
            break
        together(short, judge, info.id, deadline)
    return f"{table(arms)}\n{judge.judged} kernels were judged in this call."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tasks", nargs="+", type=Path)
    parser.add_argument("--warm", type=Path, required=True)
    parser.add_argument("--verdicts", type=Path, help="another backup, with runs on these tasks")
    parser.add_argument("--cache", type=Path, required=True)
    parser.add_argument("--device")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--at-once", type=int, default=12)
    parser.add_argument("--seconds", type=float, default=1800)
    parser.add_argument("--beside", type=Path, help="the home of a hub with which to take turns on the device")
    options = parser.parse_args()
    deadline = time.monotonic() + options.seconds
    sources = {f"{file.resolve().parent.name}/{file.stem}": shared.read_source(file) for file in options.tasks}
    known = msgspec.json.decode(options.cache.read_bytes()) if options.cache.exists() else {}
    with own_home() as home:
        if options.beside:
            take_turns(home, options.beside)
        with hub.opened(), SharedJudge(home, known, options.at_once) as judge:
            for file in filter(None, (options.verdicts, options.warm)):
                backup.restore(file, force=True)
                harvest(known, list(sources.values()))
            try:
                print(compare(options, judge, sources, deadline), flush=True)
            finally:
                threading.excepthook = lambda _: None  # Work that is still under way fails with its judge.
                options.cache.write_bytes(msgspec.json.encode(dict(known)))


if __name__ == "__main__":
    main()
