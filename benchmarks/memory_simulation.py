"""A simulation: no kernel is written or timed. Real advice and evidence meet a made-up world in which order matters.

Each direction has one hidden successor, and only that move pays well. All priors are equal and the situation never
changes, so the order can be learned from nothing but the history of directions.

python -m benchmarks.memory_simulation
"""

import argparse
import math
import random
import statistics
from dataclasses import dataclass

import benchmarks.memory_database  # noqa: F401

# isort: split
from django.db import transaction

from apps.benchmarks.judge.verdict import Bottleneck
from apps.benchmarks.models import Device, Evaluation, Task
from apps.memory.advice import advise
from apps.memory.content import Content
from apps.memory.models import Direction, Evidence, Strategy, Transition
from apps.memory.situation import Situation, fitting
from apps.memory.terms import Memory
from tests.memory.verdicts import GPU, TASK, passed

PRIOR, IN_ORDER, OUT_OF_ORDER, NOISE = 0.1, 0.25, 0.0, 0.06
SKILLS = [1.0, 0.7, 0.4]  # How much of a move's worth each of a direction's strategies brings out.


@dataclass(frozen=True)
class Result:
    speedup: float  # The geometric mean over the last third of the runs.
    in_order: float  # The share of moves in those runs that followed the hidden order.


class World:
    def __init__(self, seed: int, directions: int) -> None:
        self.rng = random.Random(seed)
        slugs, fit = [f"d{number}" for number in range(directions)], dict.fromkeys(Bottleneck, 0.5)
        order = self.rng.sample(slugs, directions)
        self.successor: dict[str | None, str] = dict(zip(order, order[1:] + order[:1], strict=True))
        self.skill: dict[int, float] = {}
        for slug in slugs:
            direction = Direction.objects.create(slug=slug, title=slug, prior=PRIOR, fit=fit, vector=fitting(fit))
            for number, skill in enumerate(self.rng.sample(SKILLS, len(SKILLS))):
                content = Content(title=slug, when="Always.", steps=["Try."], prior=PRIOR)
                revision = Strategy.objects.propose(direction, content, author=None, slug=f"{slug}_{number}")
                revision.strategy.serve(revision)
                self.skill[revision.strategy_id] = skill
        Transition.objects.bulk_create(Transition(source_id=a, target_id=b, prior=PRIOR) for a in slugs for b in slugs)
        self.task, self.device = Task.objects.create(name="Simulated").revise(TASK), Device.objects.register(GPU)

    def run(self, mode: Memory, steps: int) -> Result:
        """Every step is kept, good or bad, so that a run's speedup is the product of its steps."""
        parent, history, followed = self._evaluation(1.0), [], 0
        for _ in range(steps):
            advice = advise(Situation.of(parent.report), history, mode=mode)
            previous, revision = history[-1][0] if history else None, advice.strategies[0]
            in_order = self.successor.get(previous) == advice.direction.slug
            worth = (IN_ORDER if in_order else OUT_OF_ORDER) * self.skill[revision.strategy_id]
            child = self._evaluation(parent.speedup * math.exp(self.rng.gauss(worth, NOISE)))
            evidence = Evidence.objects.record(
                parent=parent, child=child, direction=advice.direction, revision=revision, previous=previous
            )
            parent, followed = child, followed + in_order
            history.append((advice.direction.slug, evidence.gain))
        return Result(parent.speedup, followed / (steps - 1))

    def _evaluation(self, speedup: float) -> Evaluation:
        return Evaluation.objects.record(self.task, None, self.device, passed(speedup))


def simulate(mode: Memory, seed: int, *, directions: int = 9, runs: int = 90, steps: int = 6) -> Result:
    with transaction.atomic():
        world = World(seed, directions)
        results = [world.run(mode, steps) for _ in range(runs)]
        transaction.set_rollback(True)
    return average(results[-runs // 3 :])


def average(results: list[Result]) -> Result:
    speedup = statistics.geometric_mean(result.speedup for result in results)
    return Result(speedup, statistics.mean(result.in_order for result in results))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seeds", type=int, default=5)
    seeds = range(parser.parse_args().seeds)
    for mode in (Memory.HTAM, Memory.NO_HISTORY, Memory.FLAT):
        results = [simulate(mode, seed) for seed in seeds]
        mean, each = average(results), ", ".join(f"{result.speedup:.2f}" for result in results)
        print(f"{mode}: simulated speedup {mean.speedup:.2f}× ({each}), {mean.in_order:.0%} in order", flush=True)


if __name__ == "__main__":
    main()
