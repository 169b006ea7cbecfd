"""Deals a kernel's elements out to OpenMP threads, in runs that the compiler can vectorize."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

import torch

from apps.memory.recipes.graph import Node, Order
from apps.memory.recipes.indexing import Variable, divisors
from apps.memory.recipes.kernel import Kernel, Plan
from apps.memory.recipes.primitives import order
from apps.memory.recipes.scopes import Access, Loop, block

RUN, LONGEST_RUN = 2048, 32768
VECTOR = 16
KEPT_ROW = 65536  # Floats on a thread's stack.
WORTH_THREADS = 1 << 15


class Cpp:
    language, packs, unfused = "cpp", False, "-ffp-contract=off"

    def __init__(self) -> None:
        self.flags = ["-mprefer-vector-width=512"] if torch.backends.cpu.get_cpu_capability() == "AVX512" else []

    def plans(self, rough: Plan, root: Node, orders: Sequence[Order], pending: Sequence[Node]) -> Iterable[Plan]:
        """A run should end where some tensor's dimension does, so that no index is divided inside it."""
        extent = root.numel if rough.length == 1 else rough.length if rough.shares_rows else rough.after
        shapes = {tuple(x.shape[dim] for dim in order(x)) for node in pending for x in (node, *node.inputs)}
        ends = {math.gcd(extent, math.prod(shape[i:])) for shape in shapes for i in range(len(shape))} | {extent}
        runs = {max(divisors(end, RUN)) for end in ends} | {end for end in ends if RUN < end <= LONGEST_RUN}
        return (replace(rough, lanes=lanes) for lanes in sorted(runs)[-8:])

    def cost(self, kernel: Kernel) -> float:
        idle = max(1, 16 / kernel.items) ** 0.25
        return sum(map(_effort, kernel.accesses)) * idle * (1.1 if kernel.lanes > RUN else 1)

    def keeps(self, length: int) -> bool:
        return length <= KEPT_ROW

    def over_lanes(self, lanes: int, body: list[str], clause: str) -> list[str]:
        return [f"#pragma omp simd{clause}", *block(f"for (Int k = 0; k < {lanes}; ++k)", body)]

    def reduction_clause(self, totals: list[tuple[str, str]]) -> str:
        return "".join(f" reduction({combine.replace('plus', '+')} : {name})" for name, combine in totals)

    def loop(self, loop: Loop, body: list[str]) -> list[str]:
        head = f"for (Int {loop.name} = 0; {loop.name} < {loop.steps}; ++{loop.name})"
        return block(head if loop.steps > 1 else "", body)

    def frame(self, kernel: Kernel, body: list[str]) -> list[str]:
        name = "row" if kernel.shares_rows else "item"
        threaded = max(access.count for access in kernel.accesses) >= WORTH_THREADS
        loop = block(f"for (Int {name} = 0; {name} < {kernel.items}; ++{name})", body)
        return ["#pragma omp parallel for"] * threaded + loop

    def launch(self, kernel: Kernel) -> tuple[int, int]:
        return 0, 0

    def heading(self, kernel: Kernel) -> str:
        return "void"


def _effort(access: Access) -> float:
    stride = access.index.stride(Variable("k", access.lanes))
    each = {0: 0, 1: 1, 2: 2, None: 32}.get(stride, 8)
    return access.count / access.lanes * (each * -(-access.lanes // VECTOR) * VECTOR + 64)
