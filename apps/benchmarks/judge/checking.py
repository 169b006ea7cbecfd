"""Takes one instance of a kernel through each of a task's workloads, and through sizes that lie between them."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from apps.benchmarks.judge import sizes, vetting
from apps.benchmarks.judge.accuracy import Accuracy
from apps.benchmarks.judge.faults import Crowded, Fault, Mismatch
from apps.benchmarks.judge.pair import Pair
from apps.benchmarks.judge.verdict import Axes, Facts, Workload


@dataclass(frozen=True)
class Case:
    workload: Workload
    facts: Facts
    frugal: bool


@dataclass(frozen=True)
class Checked:
    workload: Workload
    facts: Facts
    accuracy: Accuracy
    weights: tuple[int, float]  # Under which its sensitive probes tell inputs apart.

    @contextmanager
    def chosen(self, pair: Pair) -> Iterator[None]:
        with _at(pair, self.workload):
            pair.restore_weights(self.weights)
            yield


def vet(pair: Pair) -> list[Case]:
    cases = []
    for workload in pair.reference.ask("workloads", list[Workload])[: sizes.MAX_WORKLOADS]:
        with _at(pair, workload):
            cases.append(Case(workload, vetting.vet(pair), pair.frugal))
    return cases


def check(pair: Pair, cases: list[Case]) -> list[Checked]:
    """With the weights that the seed gives; failing that, with the reference's, by name or by shape."""
    try:
        return _check_each(pair, cases)
    except Mismatch as by_seed:
        if pair.kernel.weights != pair.weights or not pair.match_weights(write=False):
            raise
        pair.copy_weights = True
        pair.new_weights(1.0)
        try:
            return _check_each(pair, cases)
        except Mismatch as by_name:
            raise min(by_name, by_seed, key=lambda mismatch: mismatch.error) from None


def check_unseen(pair: Pair, cases: list[Checked]) -> list[Axes]:
    """The sizes at which the kernel passed. One that the reference cannot take is left out."""
    smallest = min((case.facts for case in cases), key=lambda facts: facts.compulsory_bytes)
    kind, passed = cases[-1].accuracy.sensitive[-1], []
    for axes in sizes.between([case.workload for case in cases], secrets.SystemRandom()):
        with _at(pair, Workload(axes, 0.0), ", a size between the workloads"):
            if Accuracy(pair, smallest).spot_check(kind):
                passed.append(axes)
    return passed


def _check_each(pair: Pair, cases: list[Case]) -> list[Checked]:
    checked: list[Checked] = []
    for case in cases:
        with _at(pair, case.workload):
            accuracy = Accuracy(pair, case.facts)
            accuracy.resume() if checked else accuracy.run()
        checked.append(Checked(case.workload, case.facts, accuracy, pair.weights))
    return checked


@contextmanager
def _at(pair: Pair, workload: Workload, remark: str = "") -> Iterator[None]:
    """A fault names the size at which it showed."""
    try:
        pair.resize(workload.axes)
        yield
    except (Fault, Crowded) as error:
        fault = error.fault if isinstance(error, Crowded) else error
        if workload.axes:
            fault.args = (f"At {workload.name}{remark}: {fault}",)
        raise
