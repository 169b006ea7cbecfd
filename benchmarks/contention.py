"""Several runs at once on one device, with a slow writer: who holds the device's timing lock, and do timings hold?

python -m benchmarks.contention

The holders are read from /proc/locks, the replies from the writer's server, and the compiles from the sandboxes.
"""

import argparse
import itertools
import os
import re
import sys
import threading
import time
from collections import defaultdict
from pathlib import Path
from statistics import median
from typing import NamedTuple

from msgspec.structs import replace

from apps.benchmarks.judge.verdict import Verdict
from benchmarks.checks import reported
from benchmarks.homes import own_home
from kernelhub import hub
from tests.optimizer.llm_server import MODEL, LlmServer, reply

POLL_SECONDS = 0.005
TOLERANCE, IDLE_PASSES, PARTS = 0.03, 3, ("kernel_ms", "eager_ms")
# On an H100 these span calls of a fraction of a millisecond, as most winners take, to several.
WIDTH, ROWS, MULTIPLES = 4096, {"cuda": 256, "cpu": 2}, (1, 2, 3, 4, 6, 10, 16, 26)
# A sandbox's parent is its arbiter, which takes the locks. Its build cache is the one place that outlasts it.
NOTE = """
import os, time, torch

def note(event):
    with open(os.path.join(os.environ["XDG_CACHE_HOME"], "notes"), "a") as notes:
        print({run}, os.getppid(), event, time.monotonic(), file=notes)
"""
TASK = """# Contender {run}
import torch._dynamo
{note}
note("load")
torch._dynamo.callback_handler.register_start_callback(lambda *_: note("begin"))
torch._dynamo.callback_handler.register_end_callback(lambda *_: note("reference"))

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear({width}, {width})

    def forward(self, x):
        return self.layer((x * x + x * {run}.5).relu() * x - x)

def get_inputs():
    return [torch.randn({rows}, {width})]

def get_init_inputs():
    return []
"""
KERNEL = """{note}
{code}

class ModelNew(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear({width}, {width})

    def forward(self, x):
        x = x.contiguous()
        y = torch.empty_like(x)
        {launch}
        return self.layer(y)
"""
BUILT = '''
from kernelhub.runtime import {language}

note("begin")
ops = {language}("""
{prefix} void fused(const float* x, float* y, long n) {{
    {loop} {{
        float v = x[i], inner = v * v + v * RUN.5f;
        y[i] = (inner < 0 ? 0 : inner) * v - v;
    }}
}}""")
note("kernel")
'''
GRID_LOOP = "for (long i = blockIdx.x * 256L + threadIdx.x; i < n; i += gridDim.x * 256L)"
# Triton compiles at the first call, and then builds its launcher.
TRITON = """
import triton
import triton.language as tl

triton.knobs.runtime.jit_cache_hook = lambda **_: note("begin")
triton.knobs.runtime.kernel_load_end_hook.add(lambda *_: note("kernel"))

@triton.jit
def fused(x, y, n):
    i = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    v = tl.load(x + i, i < n)
    inner = v * v + v * RUN.5
    tl.store(y + i, tl.where(inner < 0, 0, inner) * v - v, i < n)
"""
# The runs of a device take turns with these: the code, and its launch.
DIALECTS = {
    "cuda": [
        (
            BUILT.format(language="cuda", prefix="__global__", loop=GRID_LOOP),
            "ops.fused(x, y, x.numel(), grid=x.numel() // 1024, block=256)",
        ),
        (TRITON, "fused[(triton.cdiv(x.numel(), 1024),)](x, y, x.numel())"),
    ],
    "cpu": [
        (BUILT.format(language="cpp", prefix="", loop="for (long i = 0; i < n; i++)"), "ops.fused(x, y, x.numel())")
    ],
}


class Span(NamedTuple):
    run: int
    start: float
    end: float


class Writer:
    def __init__(self, seconds: float) -> None:
        self.seconds, self.kind, self.spans = seconds, "", []

    def __call__(self, prompt: str) -> str:
        run, start = int(re.search(r"# Contender (\d+)", prompt)[1]), time.monotonic()
        time.sleep(self.seconds)
        self.spans.append(Span(run, start, time.monotonic()))
        code, launch = DIALECTS[self.kind][run % len(DIALECTS[self.kind])]
        code = code.replace("RUN", str(run))
        return reply(KERNEL.format(note=NOTE.format(run=run), code=code, launch=launch, width=WIDTH))


class Watch(threading.Thread):
    """Each sighting is a holder, and two moments between which it had a lock to itself."""

    def __init__(self, locks: Path) -> None:
        super().__init__(daemon=True)
        self.locks, self.over, self.sightings = locks, threading.Event(), []

    def run(self) -> None:
        while not self.over.wait(POLL_SECONDS):
            inodes = {path.stat().st_ino for path in self.locks.glob("*.clock")}
            before, table = time.monotonic(), Path("/proc/locks").read_text()
            for pid, inode in re.findall(r"(?m)^\d+: FLOCK +ADVISORY +WRITE +(\d+) \w+:\w+:(\d+)", table):
                if int(inode) in inodes:
                    self.sightings.append((int(pid), before, time.monotonic()))


def read_notes(builds: Path) -> tuple[dict[int, int], dict[str, list[Span]]]:
    """The run of each arbiter, and the compiles of kernels and of references."""
    arbiters, compiles = {}, {"kernel": [], "reference": []}
    for path in builds.glob("*/notes"):
        for run, pid, event, moment in map(str.split, path.read_text().splitlines()):
            arbiters[int(pid)] = int(run)
            if event == "begin":
                start = float(moment)
            elif event in compiles:
                compiles[event].append(Span(int(run), start, float(moment)))
    return arbiters, compiles


def inside(holds: list[Span], spans: list[Span], *, own: bool) -> int:
    """How many of the spans saw the lock held, by their own run or by another."""
    return sum(
        any((hold.run == span.run) == own and span.start <= hold.start and hold.end <= span.end for hold in holds)
        for span in spans
    )


def contend(options: argparse.Namespace, server: LlmServer, writer: Writer) -> bool:
    from apps.benchmarks.models import Task
    from apps.optimizer.models import Run
    from apps.optimizer.tasks import judge
    from kernelhub import host

    with host.running() as running:
        wanted = judge().resolve(options.device)
        info = next(info for info in judge().devices if info.id == wanted)
        device, writer.kind = running.serve_device(info, options.runs), info.kind
        running.serve_llm(options.runs)
        (watch := Watch(judge().folder / "locks")).start()
        for run in range(options.runs):
            rows = MULTIPLES[run % len(MULTIPLES)] * ROWS[info.kind]
            source = TASK.format(run=run, note=NOTE.format(run=run), rows=rows, width=WIDTH)
            revision = Task.objects.create(name=f"Contender {run}").revise(source)
            Run.objects.start(revision, device, model=MODEL, recipes=False, max_steps=1)
        with server:
            while Run.objects.active().exists() and time.monotonic() < options.deadline:
                time.sleep(0.2)
        for name in running.workers:
            running.supervisor.remove(name)
        watch.over.set()
        watch.join()
        for run in Run.objects.order_by("id"):
            steps = [(step.status, step.kernel and step.kernel.language, step.reason[:300]) for step in run.steps.all()]
            print(f"{run}: {run.status} in phase {run.phase} {steps} {run.error[:300]} {run.notes}")
        arbiters, compiles = read_notes(judge().folder / "builds")
        finished = {"every run finished": Run.objects.filter(status="finished").count() == options.runs}
        waits = {"replies": writer.spans} | {f"compiles of a {part}": spans for part, spans in compiles.items()}
        fair = reported(finished | locks(watch, arbiters, waits, options.runs))
        return reported(timings(wanted, options.runs)) and fair


def timings(device: str, runs: int) -> dict[str, bool]:
    """Each step and each confirmation, against the median of verdicts that have the device to themselves."""
    from apps.optimizer.models import Step
    from apps.optimizer.tasks import judge

    steps = list(Step.objects.correct().order_by("run"))
    jobs = [replace(step.run.revision.job(step.kernel, device), counters=False) for step in steps]
    passes = [[judge().evaluate(job) for job in jobs] for _ in range(IDLE_PASSES)]  # So that a job's lie far apart.
    busy, drift = [], []
    for step, verdicts in zip(steps, zip(*passes, strict=True), strict=True):
        idle = {part: median(getattr(verdict.timing, part) for verdict in verdicts) for part in PARTS}
        busy.append(difference(f"{step.run}, step", step.evaluation.report, idle, PARTS))
        if result := step.run.result:  # With no kernel, the run has kept its reference.
            busy.append(difference(f"{step.run}, confirmed", result.report, idle, PARTS[not result.kernel :]))
        drift += [difference(f"{step.run}, idle", verdict, idle, PARTS) for verdict in verdicts]
    print(f"The idle verdicts lie at worst {max(drift, default=0):.1%} from their own medians.")
    worst = max(busy, default=1.0)
    check = f"{len(busy)} verdicts were timed as on the idle device, at worst {worst:.1%} apart"
    return {check: len(busy) == 2 * runs and worst <= TOLERANCE}


def locks(watch: Watch, arbiters: dict[int, int], waits: dict[str, list[Span]], runs: int) -> dict:
    holds = [Span(arbiters.get(pid, -1), start, end) for pid, start, end in watch.sightings]
    moments = defaultdict(list)
    for pid, start, _ in watch.sightings:
        moments[pid].append(start)
    held = sum(b - a for times in moments.values() for a, b in itertools.pairwise(times) if b - a < 20 * POLL_SECONDS)
    known = {hold.run for hold in holds} == set(range(runs))
    checks = {f"{len(moments)} verdicts were seen to hold a lock, {held:.1f} s in all, each for a known run": known}
    for name, spans in waits.items():
        own, others = inside(holds, spans, own=True), inside(holds, spans, own=False)
        seconds, is_whole = sum(span.end - span.start for span in spans), len({span.run for span in spans}) == runs
        checks[f"of {len(spans)} {name} ({seconds:.0f} s), their own run held a lock in {own}"] = is_whole and not own
        checks[f"other runs were timed during {others} {name}, so an overlap can be seen"] = others > 0
    return checks


def difference(name: str, verdict: Verdict, idle: dict[str, float], parts: tuple[str, ...]) -> float:
    times = {part: getattr(verdict.timing, part) for part in parts}
    shown = (f"{part} {ms:.4f} ({ms / idle[part] - 1:+.1%})" for part, ms in times.items())
    host = f"empty call {verdict.timing.empty_call_ms:.3f}"  # It follows the pace of the host.
    print(f"{name}:", "; ".join([*shown, host]), f"by the {verdict.timing.clock} clock", flush=True)
    return max(abs(ms / idle[part] - 1) for part, ms in times.items())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", help="by default the first GPU, or else the CPU")
    parser.add_argument("--runs", type=int, default=8)
    parser.add_argument("--reply", type=float, default=20, help="seconds that each reply takes")
    parser.add_argument("--patience", type=float, default=900, help="seconds after which the runs are cut short")
    options, began = parser.parse_args(), time.monotonic()
    options.deadline, writer = began + options.patience, Writer(options.reply)
    server = LlmServer(*[writer] * 4 * options.runs)
    with own_home():
        os.environ |= server.environment | {"NO_PROXY": "127.0.0.1"}
        with hub.opened():
            passed = contend(options, server, writer)
    print(f"{time.monotonic() - began:.0f} s in all")
    sys.exit(not passed)


if __name__ == "__main__":
    main()
