"""Residual add with RMSNorm against an incumbent, its winner as a recipe, and then a decoder block. It uses no LLM.

These are two runs with a promotion between them, in a temporary hub.
"""

import argparse
import time
from pathlib import Path

from apps.benchmarks.judge.verdict import Mode, Precision
from apps.memory.terms import Memory
from apps.optimizer.policies import Policy
from benchmarks.homes import own_home
from kernelhub import hub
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
        if not run.result:
            raise SystemExit(f"{path.stem} has no result. {run.error}")
        show(options.out, path.stem, run.result.report, run.result.kernel and run.result.kernel.source)
        return run.result.kernel

    search = following.Search(0, Memory.HTAM, None, True, None, options.seconds, None, Policy.GREEDY, 1, None)
    with following.crew(options.device, search, slots=None) as crew:
        if winner := optimize(NORM, INCUMBENT):
            reviewer = User.objects.create_user("reviewer", "reviewer@example.org", role=Role.REVIEWER)
            Strategy.objects.propose_winner(winner, reviewer).promote(reviewer)
        optimize(BLOCK, regions=options.regions)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device")
    parser.add_argument("--seconds", type=int, help="start no step of a run after this long")
    parser.add_argument("--regions", type=int, default=0, help="also optimize this many parts of the block apart")
    parser.add_argument("--out", type=Path, help="a folder for the kernels")
    options = parser.parse_args()
    with own_home(), hub.opened():
        searched(options)


if __name__ == "__main__":
    main()
