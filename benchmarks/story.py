"""Residual add with RMSNorm against an incumbent, its winner as a recipe, and then a decoder block. It uses no LLM.

By default these are two runs with a promotion between them, in the hub of KERNELHUB_HOME: give it an empty one.
With --quick there is no hub and no search. Every recipe that matches is applied, the verdicts are made side by side,
and nothing is built as an extension or confirmed.
"""

import argparse
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from msgspec.structs import replace

from apps.benchmarks.judge.client import Judge
from apps.benchmarks.judge.verdict import Job, Mode, Precision
from apps.memory.recipes import client
from apps.memory.terms import Memory
from apps.optimizer.policies import Policy
from kernelhub import hub, paths
from kernelhub.commands.judge import summary

ROOT, START = Path(__file__).parents[1], time.monotonic()
NORM, BLOCK = ROOT / "examples" / "add_rms_norm.py", ROOT / "examples" / "decoder_block.py"
INCUMBENT = Path(__file__).with_name("story_incumbent.py")


def show(out, name, verdict, kernel):
    print(f"\n== {name}, after {time.monotonic() - START:.0f} s\n{summary(verdict)}", flush=True)
    if out and kernel:
        (out / f"{name}.py").write_text(kernel)


def searched(options):
    from apps.accounts.models import Role, User
    from apps.memory.models import Strategy
    from kernelhub import following

    def optimize(path, incumbent=None, **more):
        revision = following.store(path, path.read_text(), Precision.STANDARD, Mode.EVAL, False)
        if incumbent:
            revision.set_incumbent(revision.add_kernel(incumbent.read_text()))
        run = crew.start(revision, **more)
        while crew.runs:
            crew.watch()
        if not (run.result and run.result.kernel):
            raise SystemExit(f"{path.stem} has no winner. {run.error}")
        show(options.out, path.stem, run.result.report, run.result.kernel.source)
        return run.result.kernel

    search = following.Search(0, Memory.HTAM, None, True, None, options.seconds, None, Policy.GREEDY, 1, None)
    with following.crew(options.device, search, slots=None) as crew:
        winner = optimize(NORM, INCUMBENT)
        reviewer = User.objects.create_user("reviewer", "reviewer@example.org", role=Role.REVIEWER)
        Strategy.objects.propose_winner(winner, reviewer).promote(reviewer)
        optimize(BLOCK, regions=options.regions)


def quick(options, judge):
    def written(job):
        return client.write(judge, job, [r for r in recipes if r.slug in matches[job]])

    def judged(name, job):
        show(options.out, name, judge.evaluate(job), job.kernel)

    files = (ROOT / "apps" / "memory" / "library").glob("*/*/recipe.py")
    recipes = [client.Recipe(f.parent.name, f.read_text()) for f in files if f.parent.name != "compile_remainder"]
    norm, block = (Job(path.read_text(), device=judge.resolve(options.device)) for path in (NORM, BLOCK))
    with ThreadPoolExecutor(3) as pool:
        found = pool.map(lambda job: client.matching(judge, job, [], recipes), (norm, block))
        matches = dict(zip((norm, block), found, strict=True))
        fastest, winner = pool.submit(written, block), replace(norm, kernel=written(norm))
        waiting = [
            pool.submit(judged, NORM.stem, replace(winner, incumbent=INCUMBENT.read_text(), compile_baseline=True))
        ]
        waiting.append(pool.submit(judged, BLOCK.stem, replace(block, kernel=fastest.result(), compile_baseline=True)))
        grafted = client.write(judge, block, [client.Recipe("winner", client.graft(winner))])
        print(f"The winner is called at {grafted.count('.on(')} places in the block.", flush=True)
        judged("decoder_block_with_the_winner_alone", replace(block, kernel=grafted))
        for each in waiting:
            each.result()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device")
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--seconds", type=int, help="start no step of a run after this long")
    parser.add_argument("--regions", type=int, default=0, help="also optimize this many parts of the block apart")
    parser.add_argument("--out", type=Path, help="a folder for the kernels")
    options = parser.parse_args()
    if options.quick:
        with Judge(paths.home()) as judge:
            quick(options, judge)
    else:
        with hub.opened():
            searched(options)


if __name__ == "__main__":
    main()
