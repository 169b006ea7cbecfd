"""Writes scheduled graphs as Python functions: one for each call, and one for the weights."""

import keyword
import math
import re
from collections import Counter
from collections.abc import Collection, Container, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from apps.memory.recipes.graph import Node, Order, Program, aten, blank, substitute, unbind, upstream
from apps.memory.recipes.kernel import Kernel
from apps.memory.recipes.primitives import VIEWS, order, stored
from apps.memory.recipes.schedule import Same, Schedule, Step

RESERVED = (
    *("torch", "aten", "kernels", "w", "model", "device", "types", "operator", "float", "size", "kernelhub"),
    *("dtype", "grid", "block", "shared", "new_tensor", "memory_format"),
)
# These take the same arguments as their operators, and cost the host less.
DIRECT = {name: f"torch.{name}" for name in ("matmul", "mm", "bmm", "addmm")} | {
    name: f"torch.nn.functional.{name}" for name in ("linear", "scaled_dot_product_attention")
}
WORTH_FREEING = 1 << 22
WORD = re.compile(r"(?<![\w.])\w+")
ARITHMETIC = ("add", "sub", "mul", "div", "clamp", "clamp_max", "reciprocal", "lt", "eq", "logical_not", "masked_fill")
# Conversions say nothing of what a kernel is for.
UNTOLD = ("reshape", "permute", "expand", "slice", "_to_copy", "stored", "window", "binade")


@dataclass(frozen=True)
class Draft:
    """One call's code. Its `kernels.name` and `w.name` are its own, until it joins the others in a file."""

    parameters: list[str]
    lines: list[str]
    kernels: dict[str, str]  # Each has NAME for its name.
    constants: dict[str, Node]


class Printer:
    packing: bool

    def __init__(self, buffers: Container[Node] = ()) -> None:
        self.buffers = buffers
        self.names: dict[Node, str] = {}
        self.taken = Counter(RESERVED)
        self.constants: dict[Node, None] = {}

    def fresh(self, wanted: str) -> str:
        wanted = re.sub(r"\W", "_", wanted).strip("_")
        wanted = wanted if wanted.isidentifier() and not keyword.iskeyword(wanted) else f"t_{wanted}"
        name = wanted
        while self.taken[name]:
            name = f"{wanted}_{self.taken[wanted]}"
            self.taken[wanted] += 1
        self.taken[name] += 1
        return name

    def name(self, node: Node) -> str:
        if node not in self.names:
            self.names[node] = self.fresh(_label(node))
        if node.constant and not self.packing:
            self.constants[node] = None
            return f"w.{self.names[node]}"
        return self.names[node]

    def text(self, value: Any) -> str:
        match value:
            case Node():
                return self.call(value) if self.inlined(value) else self.name(value)
            case list():
                return f"[{', '.join(map(self.text, value))}]"
            case tuple():
                return f"({', '.join(map(self.text, value))}{',' * (len(value) == 1)})"
            case dict():
                return f"{{{', '.join(f'{key!r}: {self.text(item)}' for key, item in value.items())}}}"
            case torch.device():
                return "device"
            case float() if not math.isfinite(value):
                return f'float("{value}")'
        return repr(value)

    def inlined(self, node: Node) -> bool:
        """Views are written where they are used."""
        return node.op in VIEWS and node.constant == self.packing and node not in self.buffers

    def call(self, node: Node) -> str:
        match node.op:
            case "weight":  # A tensor that is a plain attribute does not move with its module.
                return _attribute("model", node["path"]) + ".to(device)" * node["movable"]
            case "state":
                return f"{_attribute('w.model', node['path'])}.to(device)"
            case "update":
                return f"{_attribute('w.model', node['path'])}.copy_({self.text(node.source)})"
            case "literal":
                return f"torch.tensor({self.text(node['values'])}, dtype={node.dtype}, device=device)"
            case "item":
                return f"{self.name(node.source)}[{node['index']!r}]"
            case "part":
                weights = "model" if node["weights"] is None else self.text(node["weights"])
                return f"{node['name']}.on({weights}, device, training={node['training']})"
            case "graft":
                return f"{self.name(node['part'])}({', '.join(map(self.dense, node['arguments']))})"
            case "reshape" | "permute" | "expand":
                sizes = _sizes(node["dims"] if node.op == "permute" else node.shape)
                return f"{self.text(node.source)}.{node.op}({sizes})"
        args, kwargs = unbind(node.overload, node.args)
        if not node.inputs and "device" in node.args:
            kwargs["device"] = torch.device("meta")
        items = [*map(self.text, args), *(f"{key}={self.text(value)}" for key, value in kwargs.items())]
        variant = node.overload._overloadname
        callee = DIRECT.get(node.op, f"aten.{node.op}") if variant == "default" else f"aten.{node.op}.{variant}"
        return f"{callee}({', '.join(items)})"

    def dense(self, value: Any, layout: Order = ()) -> str:
        """PyTorch does not promise a layout, so it is asked for, which mostly costs nothing."""
        if not isinstance(value, Node):
            return self.text(value)
        permuted = "" if list(layout) == sorted(layout) else f".permute({_sizes(layout)})"
        aligned = value.meta.storage_offset() * value.dtype.itemsize % 16 == 0
        copy = ".contiguous()" if aligned else ".clone(memory_format=torch.contiguous_format)"
        return self.text(value) + permuted + copy

    def _freeing(self, groups: list[list[str]], returned: str) -> list[str]:
        """The steps' lines, with each large tensor dropped after its last use."""
        tensors = (node for node in self.names if isinstance(node.meta, torch.Tensor) and node.constant == self.packing)
        large = {self.names[n] for n in tensors if n.op not in ("input", "weight") and n.bytes >= WORTH_FREEING}
        alive, lines = set(WORD.findall(returned)), []
        for group in reversed(groups):
            used = set(WORD.findall(" ".join(group)))
            dead = sorted(used & large - alive)
            lines += [f"del {', '.join(dead)}"] * bool(dead) + group[::-1]
            alive |= used
        return lines[::-1]


class CallPrinter(Printer):
    packing = False

    def __init__(self, program: Program, schedule: Schedule) -> None:
        super().__init__(schedule.buffers)
        self.program, self.schedule = program, schedule
        self.packed: dict[Node, Node] = {}
        self.definitions: dict[str, str] = {}

    def draft(self) -> Draft:
        parameters = [self.name(node) for node in self.program.inputs]
        groups = [self._step(step) for step in self.schedule.steps]
        returned = self.text(substitute(self.program.result, self.schedule.results.__getitem__))
        lines = ["device = w.device", *self._freeing(groups, returned), f"return {returned}"]
        kernels = {name: text for text, name in self.definitions.items()}
        return Draft(parameters, lines, kernels, {self.names[node]: node for node in self.constants})

    def _step(self, step: Step) -> list[str]:
        if isinstance(step, Same):
            self.names[step.node] = self.name(step.source)
            return []
        if isinstance(step, Node):
            call = self.call(step)
            return [] if self.inlined(step) else [f"{self.name(step)} = {call}"]
        fresh = {node: layout for node, (_, layout) in step.writes.items() if node not in self.names}
        tensors = [*map(self._readable, step.reads), *map(self.name, step.writes)]
        made = [f"{self.name(node)} = {_allocation(self.program, node, layout)}" for node, layout in fresh.items()]
        launch = [*self._launch(step), *[f"shared={step.shared}"] * bool(step.shared)]
        return [*made, f"kernels.{self._define(step)}({', '.join([*tensors, *launch])})"]

    def _launch(self, kernel: Kernel) -> list[str]:
        blocks, threads = kernel.target.launch(kernel)
        wanted = kernel.items * kernel.plan.threads
        if threads and self.program.span and blocks == -(-wanted // threads):
            return [f"grid=-(-{wanted} // {threads})", f"block={threads}"]  # This much grows in step with the size.
        return [f"grid={blocks}", f"block={threads}"] * bool(threads)

    def _define(self, kernel: Kernel) -> str:
        text = kernel.definition()
        if text not in self.definitions:
            nodes = upstream([kernel.root], kernel.reads.__contains__)
            told = [_operation(node) for node in nodes if node not in kernel.reads and node.op not in UNTOLD]
            self.definitions[text] = self.fresh("_".join(["fused", *_headline(told)]))
        return self.definitions[text]

    def _readable(self, node: Node) -> str:
        """The node in the layout that our kernels assume."""
        if node in self.schedule.buffers or (node.op == "stored" and node.source in self.schedule.buffers):
            return self.name(node)
        layout = order(node)
        if node.constant:
            return self.name(self.packed.setdefault(node, _conformed(node, layout)))
        return self.dense(node.source if node.op == "stored" else node, layout)  # It is PyTorch's tensor.


class Packer(Printer):
    """The constants of all the workloads. Those that are worked out in the same way are one."""

    packing = True

    def __init__(self) -> None:
        super().__init__()
        self.known: dict[str, Node] = {}
        self.shared: dict[Node, Node] = {}

    def share(self, constant: Node) -> Node:
        for node in upstream([constant], self.shared.__contains__):
            if node not in self.shared:
                args = substitute(node.args, self.shared.__getitem__)
                key = repr([node.op, node.overload, substitute(args, id), node.meta])
                self.shared[node] = self.known.setdefault(key, replace(node, args=args))
        return self.shared[constant]

    def function(self, constants: Collection[Node], with_model: bool) -> str:
        steps = [[f"{self.name(node)} = {self.call(node)}"] for node in upstream(constants) if not self.inlined(node)]
        kept = [f"{self.name(node)}={self.text(node)}" for node in constants]
        lines = [
            *self._freeing(steps, " ".join(kept)),
            "return types.SimpleNamespace(",
            *(f"    {item}," for item in ["device=device", *["model=model"] * with_model, *kept]),
            ")",
        ]
        return function("pack_weights(model, device)", lines)


def _conformed(node: Node, layout: Order) -> Node:
    return stored(aten.clone(node) if node.meta.storage_offset() else node, layout)


def _attribute(owner: str, path: str) -> str:
    plain = all(part.isidentifier() and not keyword.iskeyword(part) for part in path.split("."))
    return f"{owner}.{path}" if plain else f"operator.attrgetter({path!r})({owner})"


def _operation(node: Node) -> str:
    return node["kind"] if node.op == "reduce" else node["writer"].__name__ if node.op == "template" else node.op


def _headline(operations: list[str]) -> list[str]:
    """At most four of a kernel's operations, arithmetic only if there is nothing more telling."""
    distinct = list(dict.fromkeys(operations))
    return ([name for name in distinct if name not in ARITHMETIC] or distinct or ["copy"])[-4:]


def _label(node: Node) -> str:
    if node.op in ("input", "weight", "state"):
        return node.args.get("name") or node["path"]
    return _label(node.source) if node.op in (*UNTOLD, "contiguous", "clone") else _operation(node)


def _sizes(sizes: Sequence[int]) -> str:
    """PyTorch parses separate numbers faster than a list."""
    return ", ".join(map(str, sizes)) or "()"


def _allocation(program: Program, node: Node, layout: Order) -> str:
    meta, rest = blank(node.shape, node.dtype, layout), f"dtype={node.dtype}, device=device"
    if not program.span and all(wrapper.name != "compiled" for wrapper in program.wrappers):
        return f"new_tensor({node.shape}, {meta.stride()}, {node.dtype})"
    if meta.is_contiguous():
        return f"torch.empty({_sizes(node.shape)}, {rest})"
    return f"torch.empty_strided({node.shape}, {meta.stride()}, {rest})"


def function(signature: str, lines: list[str]) -> str:
    return "\n    ".join([f"def {signature}:", *lines])
