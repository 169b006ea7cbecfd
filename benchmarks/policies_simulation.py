"""Which search policy finds the fastest kernel? A simulation: the policies are the real ones, and the writer is not.

python -m benchmarks.policies_simulation

A simulated task has a few designs, each with a ceiling and a profile of its own. A step from a kernel fails, refines it
toward its design's ceiling (or spoils it), or rewrites it as another design, at a fraction of that one's ceiling.
The worlds' numbers are guesses, chosen to range from smooth to deceptive. Every policy meets the same seeded tasks.
"""

import argparse
import math
import random
import statistics
from dataclasses import dataclass

from apps.benchmarks.judge.verdict import Bottleneck, KernelTime, Outcome, Profile, Timing, Verdict
from apps.memory import scoring
from apps.optimizer.policies import Node, Policy, choose

NOISE = 0.01
BUDGETS = (4, 6, 12, 24)


@dataclass(frozen=True)
class World:
    designs: int
    spread: float  # Of the designs' ceilings, in logarithms.
    rewrites: float  # The chance that a step changes the design.
    handicap: float  # How far below its ceiling a new design starts, in logarithms.
    failures: float


WORLDS = {
    "smooth": World(designs=1, spread=0.3, rewrites=0.0, handicap=0.7, failures=0.3),
    "rugged": World(designs=4, spread=0.4, rewrites=0.3, handicap=0.5, failures=0.3),
    "deceptive": World(designs=6, spread=0.5, rewrites=0.4, handicap=1.2, failures=0.3),
    "weak writer": World(designs=4, spread=0.4, rewrites=0.3, handicap=0.5, failures=0.65),
}


def verdict(design: int, quality: float, chance: random.Random) -> Verdict:
    """`quality` is the logarithm of the true speedup."""
    speedup = math.exp(quality + chance.gauss(0, NOISE))
    timing = Timing(1 / speedup, 1, speedup * (1 - 2 * NOISE), speedup * (1 + 2 * NOISE), 100, 0, 0, "fine")
    kernel = KernelTime("kernel", 1 / speedup, 1, True, registers=32 * (1 + design))
    profile = Profile([kernel], 2**design, 1, 0, 0, min(speedup / 8, 0.9), 0, 1 / 8, Bottleneck.LATENCY)
    return Verdict(Outcome.CORRECT, speedup=speedup, timing=timing, profile=profile)


def search(policy: Policy, world: World, steps: int, seed: int) -> float:
    """The logarithm of the true speedup of the kernel that measured fastest."""
    chance = random.Random(seed)
    ceilings = [max(0.0, chance.gauss(0.7, world.spread)) for _ in range(world.designs)]
    nodes, truths = [Node(0, 0, verdict(0, 0, chance), written=False)], [(0, 0.0)]
    repair = None
    for number in range(1, steps + 1):
        chance = random.Random(f"{seed} {number}")
        parent = choose(policy, nodes) if repair is None else repair
        design, quality = truths[parent]
        fails, rewrites = chance.random() < world.failures, chance.random() < world.rewrites
        if rewrites:
            design = chance.randrange(world.designs)
            quality = ceilings[design] - chance.uniform(0, 2 * world.handicap)
        else:
            quality += (ceilings[design] - quality) * chance.uniform(-0.3, 0.8) - chance.expovariate(30)
        judged = Verdict(Outcome.REJECTED) if fails else verdict(design, quality, chance)
        nodes.append(Node(number, parent, None if fails else judged, scoring.gain(nodes[parent].verdict, judged)))
        truths.append((design, quality))
        repair = parent if fails and repair is None else None
    return truths[max(nodes, key=lambda node: node.speedup).number][1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tasks", type=int, default=1000)
    tasks = range(parser.parse_args().tasks)
    print("Geomean speedup. In brackets: the 95% margin of a policy's ratio to greedy, over the same tasks.")
    print(f"{'World':<12}{'Steps':>6}", *(f"{policy:>16}" for policy in Policy))
    for steps in BUDGETS:
        found = {
            name: {p: [search(p, world, steps, seed) for seed in tasks] for p in Policy}
            for name, world in WORLDS.items()
        }
        found["all"] = {
            p: [statistics.fmean(found[name][p][seed] for name in WORLDS) for seed in tasks] for p in Policy
        }
        for name, results in found.items():
            cells = []
            for values in results.values():
                gaps = [ours - theirs for ours, theirs in zip(values, results[Policy.GREEDY], strict=True)]
                margin = 1.96 * statistics.stdev(gaps) / math.sqrt(len(gaps))
                cells.append(f"{math.exp(statistics.fmean(values)):8.3f} ({margin:.1%})".rjust(16))
            print(f"{name:<12}{steps:>6}", *cells)


if __name__ == "__main__":
    main()
