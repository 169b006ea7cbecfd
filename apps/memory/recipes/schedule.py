"""Decides which values reach memory, and so where one kernel ends and the next begins."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from apps.memory.recipes.graph import Node, Order, Program, upstream
from apps.memory.recipes.kernel import Kernel, Plan, Target, parts
from apps.memory.recipes.lowering import extents
from apps.memory.recipes.operators import representable
from apps.memory.recipes.primitives import base, computed, dense_order, is_elementwise, is_view, order, stored, tidy
from apps.memory.recipes.scopes import Position, Scope, Unfit

WORTH_STORING = 1.5  # Bytes that computing a value again would read, for each of its own.


@dataclass(frozen=True)
class Same:
    """A node that is a tensor we already have."""

    node: Node
    source: Node


Step = Node | Kernel | Same
Maker = Callable[[Plan], Kernel]


class Schedule:
    """Values are computed where they are needed. One that is needed again is stored by the kernel that first had it."""

    def __init__(self, program: Program, target: Target) -> None:
        self.target = target
        self.steps: list[Step] = []
        self.buffers: dict[Node, Order] = {}  # What our kernels have written.
        self.offered: dict[Node, Kernel] = {}
        self.called: set[Node] = set()
        self.kept: dict[Node, bool] = {}
        for node in program.nodes:
            if node.op == "stored":
                self.place(node)
            elif not (node.constant or computed(node) or node.op == "update"):
                self.call(node)
        pairs = list(zip(program.outputs, program.layouts, strict=True))
        position = {node: number for number, node in enumerate(program.nodes)}
        self.results = {
            node: self.result(node, layout) for node, layout in sorted(pairs, key=lambda p: -position[p[0]])
        }
        updates = [node for node in program.effects if node.op == "update"]
        for update in updates:
            self.provide(update.source)
        self.steps += updates

    def holds(self, node: Node) -> bool:
        if not computed(node) or node in self.buffers:
            return True
        if node not in self.kept:
            self.kept[node] = node in self.offered and not is_view(node) and self._worth_storing(node)
        return self.kept[node]

    def layout(self, node: Node) -> Order:
        return self.buffers.get(node) or order(node)

    def _worth_storing(self, node: Node) -> bool:
        def ready(other: Node) -> bool:
            return not computed(other) or other in self.buffers or (other in self.offered and _loops(other))

        reached = upstream([node], ready)
        if _loops(node) or any(_loops(other) and other.numel >= node.numel for other in reached):
            return True
        return sum(other.bytes for other in reached if ready(other)) > WORTH_STORING * node.bytes

    def call(self, node: Node) -> None:
        if node not in self.called and node.op != "input":
            for source in node.inputs:
                self.provide(source)
            self.called.add(node)
            self.steps.append(node)

    def provide(self, node: Node) -> None:
        """Make the node a tensor that PyTorch can take."""
        if node.constant or not computed(node) or node in self.buffers:
            return
        if is_view(node) and (self._in_memory(base(node)) or (not node.own and not _copies(node))):
            self.call(node)
        else:
            self.write(node, tuple(range(node.rank)))

    def _in_memory(self, node: Node) -> bool:
        return not computed(node) or node in self.buffers

    def result(self, node: Node, layout: Order) -> Node:
        if computed(node) and not self._in_memory(base(node)) and node not in self.buffers:
            self.write(node, layout)
        elif representable(node) and (self.layout(node) != layout or _has_gaps(node)):
            self.place(node := stored(node, layout))
        self.provide(node)
        return node

    def place(self, node: Node) -> None:
        source, layout = node.source, order(node)
        if not computed(source) and order(source) == layout:
            self.steps.append(Same(node, source))
            return
        if self.buffers.get(source) != layout:
            if not computed(source) or source in self.buffers:
                source = replace(node, op="reshape")  # A copy, in the other layout.
            self.write(source, layout)
        self.steps.append(Same(node, source))
        self.buffers[node] = layout

    def write(self, node: Node, layout: Order) -> None:
        layout = tidy(layout, node.shape)
        if node in self.offered and layout == order(node):
            self.offered[node].export(node, layout)
        elif node.op == "cat" and layout == order(node) and all(map(self._has_template, node.inputs)):
            self._write_pieces(node, layout)
        else:
            self._commit(self._kernel(node, layout))
        self.buffers[node] = layout

    def _has_template(self, node: Node) -> bool:
        pending = self._pending(node)
        templates = [other for other in pending if other.op == "template"]
        return (
            not self.holds(node) and node.op != "cat" and bool(templates) and templates[-1] in _epilogue(node, pending)
        )

    def _write_pieces(self, joined: Node, layout: Order) -> None:
        """Each piece's own kernel writes straight into its place."""
        start = 0
        for piece in joined["tensors"]:
            self._commit(self._kernel(piece, layout, (joined, start)))
            start += piece.shape[joined["dim"]]

    def _commit(self, kernel: Kernel) -> None:
        for node in kernel.reads:
            if not self._in_memory(node):
                self.write(node, order(node))
        self.steps.append(kernel)
        self.offered = dict.fromkeys(kernel.offers, kernel) | self.offered
        self.kept.clear()

    def _pending(self, root: Node) -> list[Node]:
        """What a kernel for the root has to compute, the root last."""
        reached = upstream([root], lambda node: node is not root and self.holds(node))
        return [node for node in reached if node is root or not self.holds(node)]

    def _kernel(self, root: Node, layout: Order, aim: tuple[Node, int] | None = None) -> Kernel:
        def new(plan: Plan) -> Kernel:
            kernel = Kernel(self.target, self, root, layout, plan)
            if aim:
                kernel.aim_at(*aim)
            return kernel

        while True:
            pending = self._pending(root)
            try:
                return self._from_template(new, layout, pending) or self._generated(new, layout, pending)
            except Unfit as unfit:
                first = _first_to_store(unfit.node, pending[:-1])
                self.write(first, order(first))

    def _from_template(self, new: Maker, layout: Order, pending: list[Node]) -> Kernel | None:
        root, node = pending[-1], next((node for node in reversed(pending) if node.op == "template"), None)
        if node is None:
            return None
        if node is not root and (node not in _epilogue(root, pending) or tidy(layout, node.shape) != order(node)):
            raise Unfit(node)
        if any(
            other.op == "reduce"
            for other in upstream([root], lambda n: n is node or n not in pending)[:-1]
            if other in pending
        ):
            raise Unfit(node)  # A reduction after it is better off in one kernel with the root.
        kernel = new(Plan(layout))

        def finish(scope: Scope, position: Position, value: str) -> None:
            scope.known[node, position, ()] = value
            kernel.varying.add(value)
            kernel.offer(node, scope, position, value)
            kernel.finish(scope, position)

        node["writer"](kernel, node, finish)
        return kernel

    def _generated(self, new: Maker, layout: Order, pending: list[Node]) -> Kernel:
        root, piece, failures = pending[-1], parts(pending[-1])[0], []
        orders = list(dict.fromkeys([tidy(layout, piece.shape), order(piece)]))
        for shape in _shapes(piece, pending):
            kernels: list[Kernel] = []
            for rough in (Plan(domain, 1, *shape) for domain in orders):
                try:
                    new(rough).fill()
                except Unfit as unfit:
                    failures.append(unfit)
                    continue
                kernels += [new(plan).fill() for plan in self.target.plans(rough, piece, orders, pending)]
            if kernels:
                best = min(kernels, key=self.target.cost)
                return new(best.plan).fill([(n, at) for n, at in best.reductions if not n["serial"] and n is not root])
        raise next((unfit for unfit in failures if unfit.node is not root), failures[0])


def _loops(node: Node) -> bool:
    return node.op in ("reduce", "template")


def _has_gaps(node: Node) -> bool:
    """Whether a recipe has cut the node out of something larger."""
    return node.own and is_view(node) and not node.meta.permute(dense_order(node.meta)).is_contiguous()


def _copies(view: Node) -> bool:
    return is_view(view) and ((view.op == "reshape" and not view.source.meta.is_contiguous()) or _copies(view.source))


def _extents(node: Node) -> tuple[int, int, int] | None:
    return extents(node.source, node["dims"]) if node.op == "reduce" and not node["serial"] else None


def _shapes(root: Node, pending: list[Node]) -> list[tuple[int, int, int]]:
    """The loop nests worth trying: that of the last reduction, then none."""
    last = next(filter(None, map(_extents, reversed(pending))), None)
    fits = last and root.numel % (last[0] * last[2]) == 0 and root.numel <= last[0] * last[1] * last[2]
    return [last, (0, 1, 1)] if last and fits else [(0, 1, 1)]


def _epilogue(root: Node, pending: list[Node]) -> list[Node]:
    """What the root is computed from at its own position."""

    def leaves_position(node: Node) -> bool:
        elsewhere = node not in pending or node.shape != root.shape or node.op == "cat"
        return elsewhere or not is_elementwise(node) or order(node) != tuple(range(node.rank))

    return [node for node in upstream([root], leaves_position) if node.shape == root.shape]


def _first_to_store(stuck: Node, pending: list[Node]) -> Node:
    """The last node that a kernel for `stuck` can go on to at no extra cost."""
    if _extents(stuck):
        return next((node for node in reversed(pending) if _extents(node) == _extents(stuck)), stuck)
    if stuck.op != "template":
        return stuck
    for node in reversed(pending):
        loops = [other for other in upstream([node], lambda n: n is stuck or n not in pending) if _loops(other)]
        if stuck in _epilogue(node, pending) and not set(loops) & set(pending) - {stuck}:
            return node
    return stuck
