"""Finds another task's graph inside a program, and calls that task's winning kernel in its place."""

import hashlib
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch.utils import _pytree as pytree

from apps.benchmarks.judge.verdict import Job, Mode, Precision
from apps.memory.recipes import ranges
from apps.memory.recipes.client import quoted
from apps.memory.recipes.graph import Node, Program, Span, substitute, upstream
from apps.memory.recipes.primitives import VIEWS
from apps.memory.recipes.tracing import Tracer

Match = dict[Node, Node]  # From the winner's task to the program.
STRICTNESS = [Precision.RELAXED, Precision.STANDARD, Precision.EXACT]


def part(task: str, kernel: str, mode: Mode, weights: dict[str, Node] | None) -> Node:
    """A kernel file's forward pass, on these weights, or else on the whole model's."""
    name = "PART_" + hashlib.sha256(repr((task, kernel)).encode()).hexdigest()[:8]
    definition = f"{name} = kernelhub.runtime.parts.Part(\n{quoted(task)},\n{quoted(kernel)},\n)"
    args = {"name": name, "definition": definition, "weights": weights, "training": mode == Mode.TRAIN}
    return Node("part", args, (), constant=True)


class Winner:
    def __init__(self, task: str, kernel: str, *, device: str, precision: str, mode: str) -> None:
        self.task, self.kernel, self.device = task, kernel, device
        self.precision, self.mode = Precision(precision), Mode(mode)
        self.tracer = cache(lambda device: Tracer(Job(task, None, device, self.precision, self.mode), "winner_task"))

    def graft(self, program: Program) -> Program:
        strict_enough = STRICTNESS.index(self.precision) >= STRICTNESS.index(program.job.precision)
        if program.result is None or program.device != self.device or not strict_enough:
            return program
        for pattern in filter(_is_pure, _patterns(self.tracer(program.job.device), program)):
            while match := next(_matches(pattern, program), None):
                program = _replaced(program, self._call(pattern, match))
        return program

    def _call(self, pattern: Program, match: Match) -> Match:
        """The nodes that take the place of the match's results."""
        weights = {node["path"]: match[node] for node in match if node.op == "weight"}
        arguments = [match.get(node, node.meta) for node in pattern.inputs]
        args = {"part": part(self.task, self.kernel, self.mode, weights), "arguments": arguments}
        call, made = Node("graft", args, _metas(pattern.result)), {}
        for path, output in pytree.tree_leaves_with_path(pattern.result):
            node, value = call, pattern.result
            for key in path:
                value, index = key.get(value), key.key if isinstance(key, pytree.MappingKey) else key.idx  # type: ignore[attr-defined]
                node = Node("item", {"self": node, "index": index}, _metas(value))
            if isinstance(output, Node):
                made[match[output]] = node
        return made


def _metas(result: Any) -> Any:
    return substitute(result, lambda node: node.meta)


def _patterns(tracer: Tracer, program: Program) -> Iterator[Program]:
    """The winner's task at the shapes that it was judged for: its workloads, and the sizes between them."""
    if not operators(tracer.program(0)) <= operators(program):
        return
    yield from map(tracer.program, range(len(tracer.workloads)))
    for line in ranges.lines(tracer):
        lasts = {node.op for node in line.greatest.outputs}
        for size in sorted({size for node in program.nodes if node.op in lasts for size in ranges.shape_of(node)}):
            sizes = _stands_for(size, program.span)
            inside = min(line.workloads) <= sizes[0] and sizes[-1] <= max(line.workloads)
            if inside and size not in (1, *line.workloads) and (make := line.maker(sizes)):
                yield make(Span(sizes, size))


def _stands_for(size: int, span: Span | None) -> range:
    if not span or size % span.probe:
        return range(size, size + 1)
    return range(size // span.probe * span.sizes[0], size // span.probe * span.sizes[-1] + 1)


def operators(program: Program) -> set[str]:
    return {node.op for node in program.nodes if not node.constant} - {"input", *VIEWS}


def _is_pure(pattern: Program) -> bool:
    """Whether it only computes results, from dense tensors that it all reads."""
    tensors = [node for node in pattern.inputs if isinstance(node.meta, torch.Tensor)]
    plain = all(node.meta.is_contiguous() and node in pattern.nodes for node in tensors)
    return plain and bool(pattern.outputs) and not (pattern.effects or pattern.aliasing)


def _matches(pattern: Program, program: Program) -> Iterator[Match]:
    def extend(outputs: list[Node], match: Match) -> Iterator[Match]:
        if not outputs:
            yield match
            return
        for node in [match[outputs[-1]]] if outputs[-1] in match else program.nodes:
            if node.op == outputs[-1].op and not node.constant and (longer := _unified(outputs[-1], node, match)):
                yield from extend(outputs[:-1], longer)

    found = extend(sorted(pattern.outputs, key=pattern.nodes.index), {})
    return (match for match in found if _stands_apart(pattern, program, match))


def _unified(wanted: Node, node: Node, match: Match) -> Match | None:
    if wanted in match:
        return match if match[wanted] is node else None
    if _form(wanted) != _form(node):
        return None
    if wanted.op in ("input", "weight"):
        return match | {wanted: node} if node.constant or wanted.op == "input" else None
    if _call(wanted) != _call(node):
        return None
    swaps = node.op in ("add", "mul") and node.args.get("alpha", 1) == 1
    for sources in [node.inputs, node.inputs[::-1]][: 1 + swaps]:
        longer: Match | None = match | {wanted: node}
        for pair in zip(wanted.inputs, sources, strict=True):
            longer = longer and _unified(*pair, longer)
        if longer:
            return longer
    return None


def _form(node: Node) -> object:
    return [(x.shape, x.dtype) if isinstance(x, torch.Tensor) else x for x in pytree.tree_leaves(node.meta)]


def _call(node: Node) -> object:
    """All but the tensors. A view's sizes can be spelled in many ways, and its shape says what they mean."""
    told = None if node.op in ("reshape", "expand") else substitute(node.args, lambda source: ...)
    return node.op, node.overload, told


def _stands_apart(pattern: Program, program: Program, match: Match) -> bool:
    """Whether nothing else needs a value inside the match, and none of its inputs needs one of its results."""
    inputs = [match[node] for node in pattern.inputs if node in match]
    results = {match[node] for node in pattern.outputs}
    inside = {node for wanted, node in match.items() if wanted.op != "input" and not node.constant}
    hidden = {node for node in inside - results if node.op not in VIEWS}
    needed = {*program.outputs, *(source for node in program.nodes if node not in inside for source in node.inputs)}
    return (
        len(results) == len(set(pattern.outputs)) and hidden.isdisjoint(needed) and inside.isdisjoint(upstream(inputs))
    )


def _replaced(program: Program, new: Match) -> Program:
    for node in program.nodes:
        if node not in new:
            moved = any(new[source] is not source for source in node.inputs)
            new[node] = replace(node, args=substitute(node.args, new.__getitem__)) if moved else node
    result, effects = substitute((program.result, program.effects), new.__getitem__)
    return replace(program, result=result, effects=effects, specialized=True)
