"""Which kernel a writer continues from. Each policy is a pure function of the attempts so far."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from enum import StrEnum

from apps.benchmarks.judge.verdict import Verdict

EXPLORATION = 0.5


class Policy(StrEnum):
    GREEDY = "greedy"
    BANDIT = "bandit"
    TREE = "tree"
    ELITES = "elites"


@dataclass(frozen=True)
class Node:
    """A step by its number. The reference is number 0, and its own parent."""

    number: int
    parent: int
    verdict: Verdict | None  # None unless it is correct and still stands.
    gain: float = 0.0
    written: bool = True  # Recipes' steps can be continued from, but say nothing of what a writer will achieve.

    @property
    def speedup(self) -> float:
        return (self.verdict.speedup or 0.0) if self.verdict else 0.0


def choose(policy: Policy, nodes: Sequence[Node]) -> int:
    """`nodes` begins with the reference."""
    return {Policy.GREEDY: _greedy, Policy.BANDIT: _bandit, Policy.TREE: _tree, Policy.ELITES: _elites}[policy](nodes)


def _greedy(nodes: Sequence[Node]) -> int:
    return _fastest([nodes[0], *(node for node in nodes if node.verdict and node.gain > 0)]).number


def _bandit(nodes: Sequence[Node]) -> int:
    """Kernels that behave alike are one arm, rewarded by the gains made from them. Its fastest is played."""
    total = sum(node.written for node in nodes)

    def bound(arm: list[Node]) -> float:
        gains = [child.gain for child in _attempts_from(arm, nodes)]
        return math.log(_fastest(arm).speedup) + sum(gains) / (1 + len(gains)) + _bonus(total, len(gains))

    return _fastest(max(_grouped(nodes, _behaviour), key=bound)).number


def _tree(nodes: Sequence[Node]) -> int:
    """UCT: walk down from the reference to whichever promises most, a child's subtree or another try from here."""

    def subtree(node: Node) -> list[Node]:
        return [node, *(below for child in nodes[1:] if child.parent == node.number for below in subtree(child))]

    def bound(members: list[Node], total: int) -> float:
        return math.log(_fastest(members).speedup) + _bonus(total, len(_attempts_from(members, nodes)))

    here = nodes[0]
    while True:
        total = len(_attempts_from(subtree(here), nodes))
        options = [[here], *(subtree(child) for child in nodes[1:] if child.parent == here.number and child.verdict)]
        chosen = max(options, key=lambda members: bound(members, total))[0]
        if chosen is here:
            return here.number
        here = chosen


def _elites(nodes: Sequence[Node]) -> int:
    """The fastest kernel of each niche takes its turn, the fastest of them first."""
    elites = [_fastest(niche) for niche in _grouped(nodes, _niche)]
    return min(elites, key=lambda elite: (len(_attempts_from([elite], nodes)), -elite.speedup)).number


def _fastest(nodes: Sequence[Node]) -> Node:
    return max(nodes, key=lambda node: node.speedup)


def _attempts_from(parents: Sequence[Node], nodes: Sequence[Node]) -> list[Node]:
    numbers = {parent.number for parent in parents}
    return [node for node in nodes[1:] if node.written and node.parent in numbers]


def _bonus(total: int, own: int) -> float:
    return EXPLORATION * math.sqrt(math.log(1 + total) / (1 + own))


def _grouped(nodes: Sequence[Node], key: Callable[[Verdict], Hashable]) -> list[list[Node]]:
    groups = defaultdict(list)
    for node in nodes:
        if node.verdict:
            groups[key(node.verdict)].append(node)
    return list(groups.values())


def _behaviour(verdict: Verdict) -> Hashable:
    """Its time to the nearest octave, and the resources of its slowest launch."""
    slowest = verdict.profile.kernels[:1] if verdict.profile else []
    resources = [(item.registers // 32, item.shared_bytes.bit_length(), item.block_threads) for item in slowest]
    return round(math.log2(verdict.speedup or 1)), *resources


def _niche(verdict: Verdict) -> Hashable:
    """Thirds of the bandwidth, thirds of the arithmetic rate, and the order of magnitude of its launches."""
    profile = verdict.profile
    return profile and (int(3 * profile.bandwidth_share), int(3 * profile.compute_share), profile.launches.bit_length())
