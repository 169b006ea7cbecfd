"""Exports a task as a graph that recipes can match."""

import inspect
import operator
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import cache
from typing import Any
from unittest.mock import patch

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.utils import _pytree as pytree

from apps.benchmarks.judge import loading
from apps.benchmarks.judge.verdict import Job, Mode
from apps.memory.recipes import recurrent
from apps.memory.recipes.canonical import canonical
from apps.memory.recipes.graph import Node, Order, Program, Span, aten, bind, literal, nodes_in, substitute, upstream
from apps.memory.recipes.primitives import base, dense_order

Dims = tuple[tuple[int, int], ...]  # Each is an input's position, and one of its dimensions.

MAX_LITERAL = 4096
SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
PLAIN = (bool, int, float, str, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format)
# These update running statistics, though their schemas do not say so.
TRACKING = {"batch_norm": "training", "instance_norm": "use_input_stats"}


class NoGraph(Exception):
    """The task does something that a graph of ours cannot express."""


class Mutates(NoGraph):
    pass


def trace(job: Job) -> Program:
    """The task as a program, at its first workload. One that cannot be exported gets a program with no graph."""
    return Tracer(job).program(0)


class Tracer:
    """Exports with fake tensors where the task allows it, since real ones can fill the device."""

    def __init__(self, job: Job, name: str = "task") -> None:
        self.job, self.task = job, loading.load(job.task, name)
        self.workloads = loading.workloads(self.task, job.workload)
        self.faking = FakeTensorMode(allow_non_fake_inputs=True)
        self.model = self._instantiate()
        self.program = cache(self._program)
        self.general = cache(self._general)

    def _instantiate(self) -> torch.nn.Module:
        task, job, model = self.task, self.job, None
        with self.faking, torch.device(job.device), suppress(Exception):
            model = task.Model(*getattr(task, "get_init_inputs", list)()).train(job.mode == Mode.TRAIN)
        if model is None:
            model = loading.instantiate(task, task.Model, job.device, job.mode)
        for module in model.modules():  # Export follows the updates of buffers, but not those of other attributes.
            for name in [name for name, value in vars(module).items() if isinstance(value, torch.Tensor)]:
                module.register_buffer(name, vars(module).pop(name), persistent=False)
        return model

    def inputs(self, workload: int) -> list[Any]:
        device, axes = self.job.device, self.workloads[workload].axes
        with self.faking, torch.device(device), suppress(Exception):
            return [x.to(device) if isinstance(x, torch.Tensor) else x for x in self.task.get_inputs(**axes)]
        return loading.inputs(self.task, device, axes=axes)

    def _program(self, workload: int) -> Program:
        job, device, inputs = self.job, torch.device(self.job.device), self.inputs(workload)
        major, minor = torch.cuda.get_device_capability(device) if device.type == "cuda" else (0, 0)
        program = Program(job, device.type, 10 * major + minor, pytree.tree_map(_meta, tuple(inputs)), tracer=self)
        if not all(isinstance(value, (torch.Tensor, *PLAIN)) for value in inputs):
            return replace(program, no_graph="an input is neither a tensor nor a plain value")
        try:
            return self._export(program, inputs)[1]
        except NoGraph as reason:
            return replace(program, aliasing=isinstance(reason, Mutates), no_graph=str(reason))
        except Exception as error:  # noqa: BLE001 - Export runs the task's code, which may fail in any way.
            cause = str(error).strip().partition("\n")[0]
            return replace(program, no_graph=f"torch.export failed with {type(error).__name__}: {cause}")

    def _general(self, workload: int, dims: Dims, low: int, high: int) -> Callable[[Span], Program] | None:
        """Makes programs with `dims` at any size, if export proves that one graph serves from `low` to `high`."""
        program, inputs = self.program(workload), self.inputs(workload)
        shapes, size = torch.export.ShapesCollection(), torch.export.Dim("size", min=low, max=high)
        for position in {position for position, _ in dims}:
            shapes[inputs[position]] = {dim: size for each, dim in dims if each == position}
        try:
            exported = self._export(replace(program, span=Span(range(low, high), high)), inputs, shapes)[0]
        except Exception:  # noqa: BLE001 - As above.
            return None
        return cache(lambda span: Reader(replace(program, span=span), self.model, exported).read())

    def _export(self, program: Program, inputs: list[Any], shapes: Any = None) -> tuple[ExportedProgram, Program]:
        tensors = [id(value) for value in inputs if isinstance(value, torch.Tensor)]
        if len(set(tensors)) < len(tensors):
            raise NoGraph("one tensor is passed twice")
        with _autograd(self.job.gradients), recurrent.standing_in(), warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            exported = torch.export.export(self.model, tuple(inputs), dynamic_shapes=shapes, strict=False)
            assigned = (str(w.message) for w in caught if "assigned during export" in str(w.message))
            if any("_flat_weights" not in message for message in assigned):
                raise Mutates("the model keeps state between calls")
            try:
                return exported, Reader(program, self.model, exported).read()
            except Mutates:  # Functionalizing takes as long again, so it is kept for the tasks that need it.
                exported = exported.run_decompositions({})
                return exported, Reader(program, self.model, exported).read()


@contextmanager
def _autograd(wanted: bool) -> Iterator[None]:
    """With autograd on, export shows a `no_grad` block. It would still take a Function's forward pass for all of it."""
    refusal = NoGraph("the task has a backward pass of its own")
    functions = patch.object(torch.autograd.Function, "apply", side_effect=refusal) if wanted else nullcontext()
    with torch.set_grad_enabled(wanted), functions:
        yield


def _meta(value: Any, number: Callable[[Any], Any] = lambda size: size) -> Any:
    if not isinstance(value, torch.Tensor):
        return number(value)
    geometry = number(value.storage_offset()), [*map(number, value.shape)], [*map(number, value.stride())]
    return torch.empty(0, dtype=value.dtype, device="meta").set_(torch.UntypedStorage(0, device="meta"), *geometry)


class Reader:
    def __init__(self, program: Program, model: torch.nn.Module, exported: ExportedProgram) -> None:
        self.program, self.model, self.exported = program, model, exported
        self.values: dict[torch.fx.Node, Any] = {}
        self.effects: list[Node] = []
        self.positions = {node: position for position, node in enumerate(exported.graph.nodes)}
        self.specs = {spec.arg.name: spec for spec in exported.graph_signature.input_specs}
        self.state = set(exported.graph_signature.buffers_to_mutate.values())
        self.inputs: list[Node] = []
        self.layouts: list[Order] = []
        self.owners: dict[Node, torch.fx.Node] = {}
        given = [node.meta.get("val") for node in exported.graph.find_nodes(op="placeholder")]
        sizes: list[Any] = [size for x in given if isinstance(x, torch.Tensor) for size in x.shape]
        self.symbols = {size.node.expr for size in sizes if isinstance(size, torch.SymInt)}

    def meta(self, node: torch.fx.Node) -> Any:
        """Primes cannot tell `size % 2` or `min(size, 20)` from a constant."""
        values = pytree.tree_leaves(node.meta.get("val"))
        numbers = [number for value in values for number in getattr(value, "shape", [value])]
        if any(isinstance(x, torch.SymInt | torch.SymFloat) and not x.node.expr.is_polynomial() for x in numbers):
            raise NoGraph("a number does not grow in step with the size")
        return pytree.tree_map(lambda value: _meta(value, self.number), node.meta.get("val"))

    def number(self, value: Any) -> Any:
        """What a symbolic number comes to at the program's size."""
        if not isinstance(value, SYMBOLIC):
            return value
        if not (self.program.span and value.node.expr.free_symbols <= self.symbols):
            raise NoGraph("a value depends on the data")
        return value.node.pytype(value.node.expr.subs(dict.fromkeys(self.symbols, self.program.span.probe)))

    def read(self) -> Program:
        *body, output = self.exported.graph.nodes
        for node in body:
            self.values[node] = self.placeholder(node) if node.op == "placeholder" else self.call(node)
        results = []
        for spec, node in zip(self.exported.graph_signature.output_specs, output.args[0], strict=True):
            if spec.kind == OutputKind.BUFFER_MUTATION:
                self.effects.append(_update(str(spec.target), self.values[node]))
            elif spec.kind == OutputKind.USER_OUTPUT:
                results.append(self.returned(node) if isinstance(node, torch.fx.Node) else node)
            else:
                raise Mutates(f"the task overwrites {spec.target}")
        result = pytree.tree_unflatten(results, self.exported.call_spec.out_spec)
        if repr(substitute(result, lambda node: node)) != repr(result):
            raise NoGraph("the result is not made of tuples, lists and dicts")
        self.check_effects(nodes_in(result))
        inputs, layouts, effects = tuple(self.inputs), tuple(self.layouts), tuple(self.effects)
        program = replace(self.program, inputs=inputs, result=result, layouts=layouts, effects=effects)
        samples = tuple(node.meta for node in inputs) if program.span else program.samples
        return replace(program, samples=samples, aliasing=bool(self.state))

    def returned(self, node: torch.fx.Node) -> Any:
        """Copies were dropped on the way in. A result gets its own back, unless nothing else has its memory."""
        value = self.values[node]
        if not isinstance(value, Node):
            return value
        if self.origin(node).op == "placeholder":
            raise Mutates("a result shares memory with an input")
        self.layouts.append(dense_order(self.meta(node)))
        first = self.owners.setdefault(base(value), self.origin(node))
        if value.constant or base(value).op in ("input", "state") or first is not self.origin(node):
            return replace(aten.clone(value), own=False, constant=False)
        return value

    def check_effects(self, outputs: list[Node]) -> None:
        """Nothing else may read a buffer that is updated, since nodes keep no order."""
        updated = [node for effect in self.effects for node in _updated(effect)]
        readers = [source for node in upstream([*self.effects, *outputs]) for source in node.inputs]
        if any(node.op != "weight" or readers.count(node) > 1 for node in updated):
            raise NoGraph("a buffer is both updated and read")

    def placeholder(self, node: torch.fx.Node) -> Any:
        spec, meta = self.specs[node.name], self.meta(node)
        if spec.kind == InputKind.USER_INPUT:
            self.inputs.append(Node("input", {"name": self.input_name(len(self.inputs))}, meta))
            return self.inputs[-1] if isinstance(meta, torch.Tensor) else meta
        if spec.target in self.state:
            return Node("state", {"path": spec.target}, meta)
        if spec.target and _has(self.model, spec.target):
            return Node(
                "weight", {"path": spec.target, "movable": spec.kind != InputKind.PARAMETER}, meta, constant=True
            )
        value = self.exported.constants[str(spec.target)]
        value = value.constant if isinstance(value, FakeTensor) else value
        if not node.users:
            return None
        if not isinstance(value, torch.Tensor) or value.numel() > MAX_LITERAL:
            raise NoGraph("a tensor comes from outside the model")
        return literal(value)

    def input_name(self, position: int) -> str:
        parameters = list(inspect.signature(self.model.forward).parameters.values())
        named = position < len(parameters) and parameters[position].kind == inspect.Parameter.POSITIONAL_OR_KEYWORD
        return parameters[position].name if named else f"input{position}"

    def call(self, node: torch.fx.Node) -> Any:
        arguments: Any = torch.fx.map_arg((node.args, node.kwargs), self.values.__getitem__)
        args, kwargs = arguments
        meta = self.meta(node)
        if isinstance(node.meta.get("val"), SYMBOLIC):
            return meta
        if node.target is operator.getitem:
            return canonical(Node("item", {"self": args[0], "index": args[1]}, meta, constant=args[0].constant))
        overload = recurrent.real(node.target)
        if not isinstance(overload, torch._ops.OpOverload) or overload.namespace != "aten":
            raise NoGraph(f"{overload} is not an ATen operator")
        if overload._opname.startswith("_assert"):
            if self.symbols and overload._opname == "_assert_scalar":
                raise NoGraph("the graph holds for some sizes only")
            return None
        if _elsewhere(node.meta.get("val"), self.program.job.device):
            raise NoGraph("the task uses two devices")
        arguments = substitute(bind(overload, args, dict(kwargs)), lambda node: node)
        constant = all(source.constant for source in nodes_in(arguments))
        made = Node(overload._opname, arguments, meta, overload, constant=constant)
        if made.op in ("as_strided", "resize_", "set_"):
            raise NoGraph("the result depends on a layout")
        if overload._schema.is_mutable:
            made = self.without_mutation(node, made)
        if (made.op in TRACKING and made[TRACKING[made.op]] and made["running_mean"]) or made.op == "add_":
            self.effects.append(made := replace(made, constant=False))
            return made
        made = made if made.op == "detach" and self.program.job.gradients else canonical(made)
        if _is_random(made):
            raise NoGraph("the task draws random numbers")
        return made

    def without_mutation(self, node: torch.fx.Node, made: Node) -> Node:
        """An update in place is an ordinary call if nothing can see the old value afterwards."""
        target, visible = node.args[0], Mutates(f"{made.op} updates a tensor in place")
        if not isinstance(target, torch.fx.Node):
            raise visible
        if (
            made.op == "add_"
            and made.source.op == "weight"
            and made.source["movable"]
            and not node.users
            and len(target.users) == 1
        ):
            return made  # A counter, such as BatchNorm's.
        if made.op == "detach_":
            return replace(made, op="detach", overload=torch.ops.aten.detach.default)
        pure = getattr(getattr(torch.ops.aten, made.op.removesuffix("_"), None), made.overload._overloadname, None)
        origin = self.origin(target)
        watchers = {user for other in self.sharing(origin, node) for user in other.users}
        seen_later = any(self.positions[user] > self.positions[node] for user in watchers)
        if pure is None or pure._schema.is_mutable or origin.op == "placeholder" or seen_later:
            raise visible
        if {argument.name for argument in pure._schema.arguments} != made.args.keys():
            raise visible
        if any(source.dtype not in (made.dtype, torch.bool) for source in made.inputs):
            raise visible  # The ordinary call would promote the result.
        return replace(made, op=pure._opname, overload=pure)

    def origin(self, node: torch.fx.Node) -> torch.fx.Node:
        """The first node that has this one's memory."""
        sources = [source for source in node.all_input_nodes if _storages(source) & _storages(node)]
        return self.origin(sources[0]) if sources else node

    def sharing(self, base: torch.fx.Node, before: torch.fx.Node) -> list[torch.fx.Node]:
        users = [u for u in base.users if _storages(u) & _storages(base) and self.positions[u] < self.positions[before]]
        return [base, *(other for user in users for other in self.sharing(user, before))]


def _storages(node: torch.fx.Node) -> set[int]:
    values = pytree.tree_leaves(node.meta.get("val"))
    return {value.untyped_storage()._cdata for value in values if isinstance(value, torch.Tensor)}


def _elsewhere(value: Any, device: str) -> bool:
    return isinstance(value, torch.Tensor) and value.dim() > 0 and value.device.type != torch.device(device).type


def _has(model: Any, path: str) -> bool:
    try:
        return isinstance(operator.attrgetter(path)(model), torch.Tensor)
    except AttributeError:
        return False


def _update(path: str, value: Node) -> Node:
    """Runs after everything else. A value that is other state is copied first, as that may be updated too."""
    value = replace(aten.clone(value), own=False) if base(value).op == "state" else value
    return Node("update", {"self": value, "path": path}, value.meta)


def _updated(effect: Node) -> list[Node]:
    if effect.op == "update":
        return []
    return [effect.source] if effect.op == "add_" else nodes_in([effect["running_mean"], effect["running_var"]])


def _is_random(node: Node) -> bool:
    if node.overload is None or torch.Tag.nondeterministic_seeded not in node.overload.tags:
        return False
    if node.op in recurrent.RECURRENT:
        return bool(node["train"] and node["dropout"])
    return node.args.get("dropout_p") != 0
