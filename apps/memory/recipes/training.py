"""Code for a task with gradients. Around each node that a recipe has claimed, kernels of ours run both ways.

The rest stays PyTorch's, under autograd, and is worked out from the weights anew at every call.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache

from apps.memory.recipes import derivatives
from apps.memory.recipes.graph import Node, Program, blank, nodes_in, substitute, upstream
from apps.memory.recipes.kernel import Target
from apps.memory.recipes.lowering import lower
from apps.memory.recipes.primitives import cast, stored, wide
from apps.memory.recipes.printing import CallPrinter, Draft, Printer, function
from apps.memory.recipes.schedule import Schedule

KEPT = ("weight", "literal")


def claim(program: Program, wanted: Callable[[Node], bool]) -> Program:
    """For a recipe: the nodes that it wants get a forward and a backward kernel, along with their neighbours."""
    if not program.job.gradients or program.effects or program.aliasing:
        return program
    taken = {node for region in regions(program) for node in region.members}
    chosen = {node for node in program.nodes if node not in taken and derivatives.has_rule(node) and wanted(node)}
    return program.rewrite(Node.owned, only=chosen)


@dataclass(frozen=True, eq=False)
class Region:
    members: list[Node]  # Each after its inputs.
    inputs: list[Node]
    outputs: list[Node]


def regions(program: Program) -> Iterator[Region]:
    """Neighbours join if the same number of library calls lies before them, so that none can lie between them."""
    readers: dict[Node, list[Node]] = defaultdict(list)
    for node in program.nodes:
        for source in dict.fromkeys(node.inputs):
            readers[source].append(node)
    depths: dict[Node, int] = {}
    groups: dict[Node, set[Node]] = {}
    for node in program.nodes:
        is_piece = node.op == "slice" and not node.constant and derivatives.tile(node.source, readers[node.source])
        joins = is_piece or derivatives.has_rule(node)
        depths[node] = max((depths[source] for source in node.inputs), default=0) + (not joins and not node.constant)
        if joins:
            near = [other for other in (*node.inputs, *readers[node.source] * is_piece) if other in groups]
            group = {node}.union(*(groups[other] for other in near if depths[other] == depths[node]))
            groups |= dict.fromkeys(group, group)
    for group in {id(group): group for node, group in groups.items() if node.own}.values():
        members = [node for node in program.nodes if node in group]
        inputs = dict.fromkeys(source for node in members for source in node.inputs if source not in group)
        outputs = [node for node in members if node in program.outputs or not group.issuperset(readers[node])]
        yield Region(members, list(inputs), outputs)


class TrainingPrinter(Printer):
    packing = False

    def __init__(self, program: Program, target: Target) -> None:
        self.program, self.target = program, target
        self.owners = {node: region for region in regions(program) for node in region.members}
        super().__init__(self.owners)
        self.lines = ["device = w.device"]
        self.kernels: dict[str, str] = {}
        self.done: set[Node | Region] = set()

    def draft(self) -> Draft:
        parameters = [self.name(node) for node in self.program.inputs]
        for node in self.program.nodes:
            self._emit(node)
        lines = [*self.lines, f"return {self.text(self.program.result)}"]
        return Draft(parameters, lines, self.kernels, {self.names[node]: node for node in self.constants})

    def name(self, node: Node) -> str:
        if node.constant and node.op not in KEPT:  # Autograd has to see it worked out.
            return self.names.get(node) or self.names.setdefault(node, self.fresh(node.op))
        return super().name(node)

    def _emit(self, node: Node) -> None:
        step = self.owners.get(node, node)
        if step in self.done or node.op in ("input", *KEPT):
            return
        for source in step.inputs:
            self._emit(source)
        self.done.add(step)
        if isinstance(step, Region):
            self._fuse(step)
        elif not self.inlined(node):
            self.lines.append(f"{self.name(node)} = {self.call(node)}")

    def _fuse(self, region: Region) -> None:
        given = {node: _input(node, f"x{index}") for index, node in enumerate(region.inputs)}
        values = self._values(region, given)
        forward = self._function("forward", list(given.values()), [values[node] for node in region.outputs])
        arguments, saved, gradients = self._backward(region, given)
        backward = self._function("backward", arguments, gradients)
        call = ", ".join([forward, backward, str(saved), *map(self.text, region.inputs)])
        results = ", ".join(map(self.name, region.outputs))
        self.lines.append(f"[{results}] = kernelhub.runtime.Fused.apply({call})")

    def _values(self, region: Region, known: dict[Node, Node]) -> dict[Node, Node]:
        values = dict(known)
        for node in (node for node in region.members if node not in known):
            meta = node.meta if node.op == "slice" else blank(node.shape, node.dtype)
            moved = replace(node, args=substitute(node.args, values.__getitem__), meta=meta)
            values[node] = derivatives.spelled_out(self.program, moved)
        return values

    def _backward(self, region: Region, given: dict[Node, Node]) -> tuple[list[Node], list[int], list[Node | None]]:
        """A result that the region itself reads, as a norm does the residual stream, is saved instead of its inputs."""
        read = {source for node in region.members for source in node.inputs}
        kept = [node for node in region.outputs if node in read and node.op in derivatives.BINARY]
        known = given | {node: _input(node, f"y{index}") for index, node in enumerate(kept)}
        incoming = [_input(node, f"gradient{index}") for index, node in enumerate(region.outputs)]
        backward = derivatives.Backward(self.program, self._values(region, known))
        for node, gradient in zip(region.outputs, incoming, strict=True):
            backward.terms[node].append(wide(gradient))
        for node in reversed(region.members):
            backward.propagate(node)
        # Stored in order, so that the pass over the rows comes before the sums over them, and once for both of an add.
        finished = cache(lambda gradient, dtype: stored(cast(gradient, dtype), tuple(range(gradient.rank))))
        gradients = [finished(backward.gradient(node), node.dtype) if _learns(node) else None for node in region.inputs]
        needed, numbered = set(upstream(nodes_in(gradients))), [*region.inputs, *region.outputs]
        saved = [node for node in known if known[node] in needed]
        return [*incoming, *map(known.__getitem__, saved)], [*map(numbered.index, saved)], gradients

    def _function(self, role: str, inputs: list[Node], results: list[Node] | list[Node | None]) -> str:
        layouts = tuple(tuple(range(node.rank)) for node in nodes_in(results))
        program = lower(replace(self.program, inputs=tuple(inputs), result=results, layouts=layouts))
        draft, name = CallPrinter(program, Schedule(program, self.target)).draft(), self.fresh(role)
        names = {old: self.fresh(f"{role}_{old}") for old in draft.kernels}
        self.kernels |= {names[old]: text for old, text in draft.kernels.items()}
        lines = [re.sub(r"(?<=^kernels\.)\w+", lambda old: names[old[0]], line) for line in draft.lines]
        self.lines += function(f"{name}({', '.join(draft.parameters)})", lines).split("\n")
        return name


def _input(like: Node, name: str) -> Node:
    return Node("input", {"name": name}, blank(like.shape, like.dtype))


def _learns(node: Node) -> bool:
    return any(x.op == "input" or (x.op == "weight" and not x["movable"]) for x in upstream([node]))
