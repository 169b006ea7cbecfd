"""A task as a graph of immutable nodes, and the means to rewrite it."""

from collections import Counter
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import torch

from apps.benchmarks.judge.verdict import Job

if TYPE_CHECKING:
    from apps.memory.recipes.tracing import Tracer

Order = tuple[int, ...]  # A dense layout: the dimensions from slowest to fastest.


class Stage(IntEnum):
    """Recipes run stage by stage, so the kernel does not depend on the order in which they were chosen."""

    GRAFT = 0  # Another task's winner, in place of that task's graph.
    ALGEBRA = 1  # Less work, in the same operators.
    SPECIAL = 2  # Kernels for particular shapes of a library's operator.
    PRECISION = 3
    LAYOUT = 4
    REDUCTION = 5
    ELEMENTWISE = 6  # Whatever has not joined another kernel by then.
    COMPILE = 7
    REPLAY = 8


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    op: str  # An ATen name, or one of ours from `tracing` or `primitives`.
    args: dict[str, Any]  # By the names in the operator's schema, defaults included.
    meta: Any  # A tensor on the meta device, or a tuple of them.
    overload: Any = None
    own: bool = False  # Computed by a kernel of ours, not by PyTorch.
    constant: bool = False  # Depends on the weights alone, so is computed once.

    def __repr__(self) -> str:
        return f"<{self.op} {list(getattr(self.meta, 'shape', ''))}>"

    def __getitem__(self, name: str) -> Any:
        return self.args[name]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.meta.shape)

    @property
    def rank(self) -> int:
        return self.meta.dim()

    @property
    def numel(self) -> int:
        return self.meta.numel()

    @property
    def dtype(self) -> torch.dtype:
        return self.meta.dtype

    @property
    def bytes(self) -> int:
        return self.numel * self.dtype.itemsize

    @cached_property
    def inputs(self) -> list["Node"]:
        return nodes_in(self.args)

    @property
    def source(self) -> "Node":
        return self.inputs[0]

    def but(self, /, **args: Any) -> "Node":
        """The same call with some arguments changed."""
        return build(self.overload, self.args | args)

    def owned(self) -> "Node":
        return replace(self, own=True)

    def __add__(self, other: "Node | float") -> "Node":
        return aten.add(self, other)

    def __sub__(self, other: "Node | float") -> "Node":
        return aten.sub(self, other)

    def __mul__(self, other: "Node | float") -> "Node":
        return aten.mul(self, other)

    def __truediv__(self, other: "Node | float") -> "Node":
        return aten.div(self, other)


def substitute(value: Any, function: Callable[[Node], Any]) -> Any:
    if isinstance(value, Node):
        return function(value)
    if isinstance(value, dict):
        return {key: substitute(item, function) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [substitute(item, function) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return value


def nodes_in(value: Any) -> list[Node]:
    found: list[Node] = []
    substitute(value, found.append)
    return found


def upstream(roots: Iterable[Node], stop: Callable[[Node], bool] = lambda node: False) -> list[Node]:
    """The roots and what they depend on, each after its inputs. The inputs of a `stop` node are not followed."""
    done: dict[Node, None] = {}
    stack = [(node, False) for node in reversed(list(roots))]
    while stack:
        node, expanded = stack.pop()
        if expanded or stop(node):
            done.setdefault(node)
        elif node not in done:
            stack += [(node, True), *((source, False) for source in reversed(node.inputs))]
    return list(done)


def bind(overload: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    declared = overload._schema.arguments
    given = dict(zip((argument.name for argument in declared), args, strict=False)) | kwargs
    return {argument.name: given.get(argument.name, argument.default_value) for argument in declared}


def unbind(overload: Any, args: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    """The shortest call that passes these arguments."""
    declared = overload._schema.arguments
    changed = [a for a in declared if not a.has_default_value() or _differs(args[a.name], a.default_value)]
    count = max((declared.index(a) + 1 for a in changed if not a.kwarg_only), default=0)
    return [args[a.name] for a in declared[:count]], {a.name: args[a.name] for a in changed if a.kwarg_only}


def _differs(value: Any, default: Any) -> bool:
    return type(value) is not type(default) or value != default


def build(overload: Any, args: dict[str, Any]) -> Node:
    positional, named = unbind(overload, substitute(args, lambda node: node.meta))
    constant = all(node.constant for node in nodes_in(args))
    return Node(overload._opname, args, overload(*positional, **named), overload, not constant, constant)


class Aten:
    """`aten.mul(x, 2)` makes a node. It joins a kernel of ours if it can, and is a call to PyTorch otherwise."""

    def __getattr__(self, name: str) -> Callable[..., Node]:
        return partial(self.call, name)

    def call(self, name: str, *args: Any, **kwargs: Any) -> Node:
        metas, named = substitute((args, kwargs), lambda node: node.meta)
        found = torch._C._jit_resolve_packet(f"aten::{name}", *metas, **named)
        overload = getattr(getattr(torch.ops.aten, name), found or "default")
        return build(overload, bind(overload, args, kwargs))


aten = Aten()


def foreign(overload: Any, meta: torch.Tensor, *args: Any, **kwargs: Any) -> Node:
    """A call to PyTorch whose result is described here, as it has no meta function or a layout of our choosing."""
    return Node(overload._opname, bind(overload, args, kwargs), meta, overload)


def blank(shape: Sequence[int], dtype: torch.dtype, order: Order | None = None) -> torch.Tensor:
    return torch.empty_permuted(shape, order or tuple(range(len(shape))), dtype=dtype, device="meta")


def literal(values: torch.Tensor) -> Node:
    """A small tensor that is written out in the kernel file."""
    return Node("literal", {"values": values.tolist()}, blank(values.shape, values.dtype), constant=True)


@dataclass(frozen=True)
class Wrapper:
    """A function in the kernel file that takes the forward pass and returns a faster one."""

    name: str
    source: str


@dataclass(frozen=True)
class Span:
    """The sizes between two workloads. A program at the size `probe`, a prime above them, stands for them all."""

    sizes: range
    probe: int


@dataclass(frozen=True)
class Program:
    """A task at one set of shapes."""

    job: Job
    device: str  # The kind that kernels are written for: "cpu" or "cuda".
    capability: int  # Such as 90; 0 on a CPU.
    samples: tuple[Any, ...]  # The task's inputs, with tensors on the meta device.
    inputs: tuple[Node, ...] = ()
    result: Any = None  # Nodes, nested as the task returns them. None if the task has no graph.
    no_graph: str = ""  # Why it has none, as in "the task draws random numbers".
    layouts: tuple[Order, ...] = ()  # Of the results, as the task returns them.
    effects: tuple[Node, ...] = ()  # Calls that update the model's buffers.
    wrappers: tuple[Wrapper, ...] = ()
    specialized: bool = False  # Whether the kernel file runs this graph rather than the task's own forward.
    aliasing: bool = False  # Whether the task keeps state, writes to its inputs or returns views of them.
    span: Span | None = None
    tracer: "Tracer | None" = None  # Knows the task's other workloads.
    uses: Counter[Node] = field(default_factory=Counter, init=False, compare=False)

    def __post_init__(self) -> None:
        self.uses.update([*(source for node in self.nodes for source in set(node.inputs)), *self.outputs])

    @property
    def on_gpu(self) -> bool:
        return self.device == "cuda"

    @property
    def outputs(self) -> list[Node]:
        return nodes_in(self.result)

    @cached_property
    def nodes(self) -> list[Node]:
        return upstream([*self.effects, *self.outputs])

    def private(self, node: Node) -> bool:
        """Whether a single node uses this one, so that rewriting the two together repeats no work."""
        return self.uses[node] <= 1

    def rewrite(self, rule: Callable[[Node], Node | None], only: Container[Node] | None = None) -> "Program":
        """Offer each node that depends on the inputs to `rule`, in order. Returns this program if none is replaced."""
        new: dict[Node, Node] = {}
        for node in self.nodes:
            current = node
            if any(new[source] is not source for source in node.inputs):
                current = replace(node, args=substitute(node.args, new.__getitem__))
            if not node.constant and node not in self.effects and (only is None or node in only):
                current = _checked(node, rule(current) or current)
            if current is not node:
                self.uses[current] = self.uses[node] + self.uses[current]
            new[node] = current
        if all(old is node for old, node in new.items()):
            return self
        result, effects = substitute((self.result, self.effects), new.__getitem__)
        return replace(self, result=result, effects=effects, specialized=True)

    def wrap(self, name: str, source: str) -> "Program":
        return replace(self, wrappers=(*self.wrappers, Wrapper(name, source.strip())))


def _checked(old: Node, new: Node) -> Node:
    if isinstance(old.meta, torch.Tensor) and (old.shape, old.dtype) != (new.shape, new.dtype):
        raise ValueError(f"{old} of {old.dtype} cannot be replaced by {new} of {new.dtype}")
    return new
