"""Does memory help an outside writer? Each task gets a run with `htam` memory and one with `none`, from one kernel.

One command is one round, and all state travels in a backup, so the device's host may be a new one each time:

python -m benchmarks.agent_study --out round0 --kernels results/ TASK...
python -m benchmarks.agent_study --out round1 --state round0/state.dump --replies replies/

`--kernels` is a folder that `kernelhub bench --out` wrote. A round leaves `state.dump`, `table.txt` and
`prompts.tar.gz`. The reply to `htam/NAME.step2.prompt.md` is `htam/NAME.step2.reply.md`. Replies that were taken before
are passed over, and work that `--seconds` cut short goes on in the next round.

Each arm has its own copy of a task, and `none` neither reads nor writes memory, so no arm learns from the other.
"""

import argparse
import io
import os
import tarfile
import time
from pathlib import Path
from statistics import geometric_mean

from benchmarks.homes import own_home
from benchmarks.turns import take_turns
from kernelhub import hub
from kernelhub.commands import backup, shared

ARMS = ("htam", "none")


def runs(arm=None):
    from apps.optimizer.models import Run

    found = Run.objects.select_related("revision__task").order_by("revision__task__name", "id")
    return found.filter(memory_mode=arm) if arm else found


def start(arm, name, source, kernel, device, steps):
    from apps.benchmarks.models import Task
    from apps.optimizer.models import Run

    revision = Task.objects.create(name=name, suite=arm).revise(source)
    options = {"writer": "agent", "model": "", "recipes": False, "memory_mode": arm, "max_steps": steps}
    return Run.objects.start(revision, device, incumbent=revision.add_kernel(kernel), **options)


def pair_up():
    """The second arm takes the first one's verdicts on the reference and the starting kernel, so both start alike."""
    from django.db import transaction

    from apps.optimizer import planning, results
    from apps.optimizer.models import Ticket

    paired = runs(ARMS[1]).values("revision__task__name")
    for first in runs(ARMS[0]).exclude(revision__task__name__in=paired).filter(steps__number=1, steps__status="judged"):
        revision = first.revision
        with transaction.atomic():
            run = start(
                ARMS[1], revision.task.name, revision.source, first.incumbent.source, first.device, first.max_steps
            )
            Ticket.objects.filter(run=run).delete()
            with run.locked():
                run.status, run.started_at = "running", first.started_at
                results.store_baseline(run, first.baseline.report)
                planning.plan(run)
                results.store_verdict(run, run.open_step, first.steps.get(number=1).evaluation.report)
                planning.plan(run)
                run.enqueue()


def awaited():
    for run in runs():
        if step := run.awaited_step:
            yield f"{run.memory_mode}/{run.revision.task.name}.{step.label}", run, step


def take_replies(folder):
    for name, run, step in list(awaited()):
        if (file := folder / f"{name}.reply.md").exists():
            run.answer(step.number, file.read_text(encoding="utf-8-sig"))
        else:
            print(f"No reply yet: {name}")


def write_prompts(file):
    with tarfile.open(file, "w:gz") as archive:
        for name, _, step in awaited():
            entry = tarfile.TarInfo(f"{name}.prompt.md")
            entry.size = len(content := step.prompt.encode())
            archive.addfile(entry, io.BytesIO(content))
        return len(archive.getmembers())


def work(options, deadline):
    """Returns how many runs still have work to do."""
    from apps.benchmarks.models import Device
    from apps.optimizer.models import Ticket
    from apps.optimizer.tasks import judge
    from kernelhub import host

    with host.running() as own:
        info = next(info for info in judge().devices if info.id == judge().resolve(options.device))
        if other := runs().exclude(device__name=info.name).first():
            shared.fail(f"this study runs on {other.device}, not on {info.name}.")
        for task in options.tasks:
            name = f"{task.resolve().parent.name}.{task.stem}"
            sources = shared.read_source(task), shared.read_source(options.kernels / f"{name}.kernel.py")
            start(ARMS[0], name, *sources, Device.objects.register(info), options.steps)
        own.serve_device(info, options.slots)
        while True:
            left = Ticket.objects.exists()
            pair_up()
            if not (left or Ticket.objects.exists()) or time.monotonic() > deadline:
                break
            own.tend()
            time.sleep(0.1)
    pair_up()
    return Ticket.objects.count()


def gain(run):
    """Over the starting kernel: as confirmed once the run has ended, and until then as the search measured it."""
    first, best = run.steps.get(number=1), run.best
    return 1.0 if best.kernel in (None, run.incumbent) else best.speedup / max(first.speedup or 1.0, 1.0)


def table():
    lines, gains = [], {arm: [] for arm in ARMS}
    for first in runs(ARMS[0]):
        name = first.revision.task.name
        if not (second := runs(ARMS[1]).filter(revision__task__name=name).first()):
            lines.append(f"{name}: left out, {first.error[:200] or 'not started yet'}")
            continue
        begin = first.steps.get(number=1)
        lines.append(f"{name}: starts at {f'{begin.speedup:.2f}× eager' if begin.speedup else begin.reason[:200]}")
        for run in (first, second):
            gains[run.memory_mode].append(gain(run))
            steps = run.steps.filter(number__gt=1).exclude(finished_at=None)
            tries = " ".join(f"{step.speedup:.2f}" if step.speedup else step.verdict for step in steps)
            state = "confirmed" if run.result else f"UNCONFIRMED ({run.status}, {run.phase})"
            lines.append(f"  {run.memory_mode:<5}{gain(run):6.2f}× its start, {state}; steps over eager: {tries}")
    lines += [
        f"{arm}: geomean {geometric_mean(values):.3f}× over the starting kernels of {len(values)} tasks"
        for arm, values in gains.items()
        if values
    ]
    return "\n".join(lines)


def economize(options):
    """Set before the workers are forked."""
    from apps.benchmarks.models import TaskRevision
    from apps.optimizer import planning

    planning.MAX_SWEEP_STEPS = options.sweep
    if options.quick:
        job = TaskRevision.job
        TaskRevision.job = lambda *arguments, confirm=False, **named: job(*arguments, **named)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tasks", nargs="*", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--kernels", type=Path)
    parser.add_argument("--state", type=Path)
    parser.add_argument("--replies", type=Path)
    parser.add_argument("--device")
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--slots", type=int, default=max(1, len(os.sched_getaffinity(0)) // 2))
    parser.add_argument("--seconds", type=float, default=float("inf"), help="stop work this long after the start")
    parser.add_argument("--sweep", type=int, default=0, help="the most steps that tune declared parameters")
    parser.add_argument("--quick", action="store_true", help="confirm in the quick build, and without torch.compile")
    parser.add_argument("--beside", type=Path, help="the home of a hub with which to take turns on the device")
    options = parser.parse_args()
    if not (options.state or options.tasks) or bool(options.tasks) != bool(options.kernels):
        parser.error("give tasks with --kernels, or --state, or both")
    deadline = time.monotonic() + options.seconds
    options.out.mkdir(parents=True, exist_ok=True)
    with own_home() as home, hub.opened():
        if options.beside:
            take_turns(home, options.beside)
        if options.state:
            backup.restore(options.state)
        if options.replies:
            take_replies(options.replies)
        economize(options)
        left = work(options, deadline)
        backup.backup(options.out / "state.dump")
        prompts, text = write_prompts(options.out / "prompts.tar.gz"), table()
        (options.out / "table.txt").write_text(f"{text}\n", encoding="utf-8")
    print(f"{text}\n{prompts} prompts wait for replies, and {left} runs for the device.")


if __name__ == "__main__":
    main()
