"""One generated kernel: what it reads and writes, and how its elements are dealt out."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol, Self

from apps.memory.recipes import operators
from apps.memory.recipes.graph import Node, Order
from apps.memory.recipes.indexing import Index, unflatten
from apps.memory.recipes.scopes import STORAGE, Access, Loop, Position, Scope

MAX_NARROW_INDEX = 2**31 - 2**24  # Leaves room for padding and for the threads past the end.
WARP = 32


@dataclass(frozen=True)
class Plan:
    domain: Order  # The order in which the result's elements are counted.
    lanes: int = 1
    rows: int = 0  # With `length` and `after`, the extents of the reductions that the kernel loops over.
    length: int = 1
    after: int = 1
    threads: int = 1  # That share a row.
    tiled: bool = False  # Lanes go along the domain's last dimension, and a warp's threads along the one before.

    @property
    def shares_rows(self) -> bool:
        return self.length > 1 and self.after == 1


class Memory(Protocol):
    def holds(self, node: Node) -> bool: ...

    def layout(self, node: Node) -> Order: ...


class Target(Protocol):
    """What differs between CUDA and C++."""

    language: str
    packs: bool
    flags: list[str]
    unfused: str  # The flag that keeps a product and a sum from becoming one instruction.

    def plans(self, rough: Plan, root: Node, orders: Sequence[Order], pending: Sequence[Node]) -> Iterable[Plan]: ...

    def cost(self, kernel: "Kernel") -> float: ...

    def keeps(self, length: int) -> bool: ...

    def over_lanes(self, lanes: int, body: list[str], clause: str) -> list[str]: ...

    def reduction_clause(self, totals: list[tuple[str, str]]) -> str: ...

    def loop(self, loop: Loop, body: list[str]) -> list[str]: ...

    def frame(self, kernel: "Kernel", body: list[str]) -> list[str]: ...

    def launch(self, kernel: "Kernel") -> tuple[int, int]: ...

    def heading(self, kernel: "Kernel") -> str: ...


def parts(root: Node) -> list[Node]:
    """Equal pieces of a concatenation are computed side by side, and share their loads."""
    return root["tensors"] if root.op == "cat" and len({piece.shape for piece in root.inputs}) == 1 else [root]


class Kernel:
    def __init__(self, target: Target, memory: Memory, root: Node, layout: Order, plan: Plan) -> None:
        self.target, self.memory, self.root, self.plan = target, memory, root, plan
        self.lanes, self.shares_rows, self.row = plan.lanes, plan.shares_rows, (plan.length, plan.after)
        self.row_variables = {"row"} if plan.shares_rows else {"item", "k"}
        self.result, self.start = root, 0  # What is stored, and where the root begins if it is one piece of that.
        self.reads: dict[Node, str] = {}
        self.writes: dict[Node, tuple[str, Order]] = {root: ("out0", layout)}
        self.offers: dict[Node, tuple[Scope, Position, str]] = {}
        self.reductions: list[tuple[Node, Position]] = []
        self.accesses: set[Access] = set()
        self.varying: set[str] = set()
        self.counts: Counter[str] = Counter()
        self.levels: dict[Node, int] = {}
        self.items = 0  # Rows, or else threads.
        self.pieces: list[str | Scope] = []  # A template's lines, with its scopes among them.
        self.largest = 0  # Of the indices.
        self.attributes = ""
        self.shared = 0  # Bytes of dynamic shared memory.
        self.at_once = 0  # Blocks that must fit on a processor, if that matters.
        self.launch: tuple[int, int] | None = None  # A template's blocks, and threads in each.

    def fill(self, first: Sequence[tuple[Node, Position]] = ()) -> Self:
        """Write the statements by the plan. The reductions in `first` are worked out before anything else."""
        plan, piece = self.plan, parts(self.root)[0]
        rows = plan.rows * plan.after if plan.length > 1 else piece.numel
        self.top = Scope(self, 1 if self.shares_rows else plan.lanes, rows)
        flat = self._deal(rows, piece.shape[plan.domain[-1]] if plan.tiled else 0)
        for node, position in first:
            self.top.value(node, position)
        scope = self.top
        if (length := piece.numel // rows) > 1:
            scope = loop = self.top.loop(math.inf, length)
            flat = (flat // plan.after * length + loop.position) * plan.after + flat % plan.after
        self.finish(scope, unflatten(flat, piece.shape, plan.domain))
        return self

    def _deal(self, count: int, width: int) -> Index:
        if self.shares_rows:
            self.items = count
            return Index.over("row", count)
        lane = Index.over("k", self.lanes)
        if not width:
            self.items = count // self.lanes
            return Index.over("item", self.items) * self.lanes + lane
        self.spots, self.groups = count // width, width // self.lanes
        self.items = -(-self.spots // WARP) * WARP * self.groups
        return Index.over("spot", self.spots) * width + Index.over("group", self.groups) * self.lanes + lane

    def finish(self, scope: Scope, position: Position) -> None:
        start = self.start
        for piece in parts(self.root):
            place = list(position)
            if piece is not self.result:
                place[self.result["dim"]] += start
                start += piece.shape[self.result["dim"]]
            scope.store(self.result, tuple(place), scope.value(piece, position))

    def aim_at(self, joined: Node, start: int) -> None:
        """Store the root as a piece of a concatenation."""
        self.result, self.start, self.writes = joined, start, {joined: ("out0", self.writes[self.root][1])}

    def compose(self, text: str, scopes: Sequence[Scope], blocks: int, threads: int) -> None:
        """Make this a kernel written by hand. Each line of `text` that is just `@` stands for the next scope."""
        remaining = iter(scopes)
        self.pieces = [next(remaining) if line == "@" else line for line in text.split("\n")]
        self.launch, self.items = (blocks, threads), blocks * threads

    def holds(self, node: Node) -> bool:
        return node is not self.root and self.memory.holds(node)

    def fresh(self, prefix: str) -> str:
        self.counts[prefix] += 1
        return f"{prefix}{self.counts[prefix] - 1}"

    def varies(self, *names: str) -> bool:
        return not self.varying.isdisjoint(names)

    def reading(self, node: Node) -> str:
        return self.reads.setdefault(node, f"in{len(self.reads)}")

    def offer(self, node: Node, scope: Scope, position: Position, value: str) -> None:
        """Note that the kernel could store this node as well, should a later one want it."""
        self.offers.setdefault(node, (scope, position, value))

    def export(self, node: Node, layout: Order) -> None:
        self.writes[node] = (f"out{len(self.writes)}", layout)
        scope, position, value = self.offers[node]
        scope.store(node, position, value)

    def level(self, node: Node) -> int:
        """How many reductions lie one upon another in this kernel, up to this node."""
        if node not in self.levels:
            below = -1 if self.holds(node) else max(map(self.level, node.inputs))
            self.levels[node] = 0 if below < 0 else below + (node.op == "reduce" and not node["serial"])
        return self.levels[node]

    def costly(self, node: Node) -> bool:
        if self.holds(node) or (node.op == "reduce" and not node["serial"]):
            return False
        return node.op == "reduce" or operators.costly(node) or any(map(self.costly, node.inputs))

    def definition(self) -> str:
        """The function, with NAME for its name."""
        pointers = [f"const {STORAGE[node.dtype][0]}* __restrict__ {name}" for node, name in self.reads.items()]
        pointers += [f"{STORAGE[node.dtype][0]}* __restrict__ {name}" for node, (name, _) in self.writes.items()]
        largest = max(self.largest, self.items * self.plan.threads, *(x.numel for x in [*self.reads, *self.writes]))
        wide = largest > MAX_NARROW_INDEX or not self.target.packs
        lines = [f"using Int = {'int64_t' if wide else 'int'};", *self._statements()]
        head = f"{self.target.heading(self)} NAME(\n    " + ",\n    ".join(pointers) + ") {"
        return "\n".join([head, *_indented(lines), "}"])

    def _statements(self) -> list[str]:
        if not self.launch:
            return self.target.frame(self, self.top.lines())
        return [line for piece in self.pieces for line in ([piece] if isinstance(piece, str) else piece.lines())]


def _indented(lines: Iterable[str]) -> Iterable[str]:
    depth = 1
    for line in (part.strip() for text in lines for part in text.strip().split("\n")):
        depth -= line.startswith("}")
        yield "  " * depth + line
        depth += line.endswith("{")
