"""The statements of a kernel. A scope is one loop's body, run for a few neighbouring elements (lanes) at a time."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch

from apps.memory.recipes import operators
from apps.memory.recipes.graph import Node
from apps.memory.recipes.indexing import Atom, Index, Variable, flatten, unflatten
from apps.memory.recipes.lowering import extents

if TYPE_CHECKING:
    from apps.memory.recipes.kernel import Kernel

Position = tuple[Index, ...]
Bound = tuple[Index, int]  # Holds if 0 <= index < size.
Mask = tuple[Bound, ...]
# The C type of an element, and the expressions that turn it into a float and back.
STORAGE = {
    torch.float32: ("float", "{}", "{}"),
    torch.float16: ("uint16_t", "from_half({})", "to_half({})"),
    torch.bfloat16: ("uint16_t", "from_bfloat({})", "to_bfloat({})"),
    torch.bool: ("uint8_t", "float({})", "{} != 0"),
}


class Unfit(Exception):
    """This kernel cannot compute the node without waste: another must store it first."""

    def __init__(self, node: Node) -> None:
        self.node = node


@dataclass(frozen=True)
class Access:
    node: Node
    index: Index
    lanes: int
    count: int  # How many elements the kernel moves here.
    packed: bool


def block(head: str, lines: Iterable[str]) -> list[str]:
    return [f"{head} {{", *lines, "}"]


def within(index: Index, size: int) -> bool:
    return index.offset >= 0 and index.high < size


class Scope:
    def __init__(self, kernel: "Kernel", lanes: int, count: int, parent: "Scope | None" = None) -> None:
        self.kernel, self.lanes, self.count, self.parent = kernel, lanes, count, parent
        self.lane = Variable("k", lanes)
        self.loops: dict[tuple[float, int, bool], Loop] = {}
        self.before: list[str] = []  # Once for all lanes.
        self.body: list[str] = []
        self.after: list[str] = []
        self.known: dict[tuple[Node, Position, Mask], str] = {}
        self.named: dict[str, str] = {}

    def lines(self, clause: str = "") -> list[str]:
        loops = [line for key in sorted(self.loops) for line in self.loops[key].lines()]
        body = self.kernel.target.over_lanes(self.lanes, self.body, clause) if self.lanes > 1 else self.body
        return [*loops, *self.before, *(body if self.body else []), *self.after]

    def let(self, expression: str, varies: bool, kind: str = "float") -> str:
        if expression not in self.named:
            name = self.named[expression] = self.kernel.fresh({"float": "v", "bool": "m", "Int": "i"}.get(kind, "p"))
            (self.body if varies else self.before).append(f"const {kind} {name} = {expression};")
            if varies:
                self.kernel.varying.add(name)
        return self.named[expression]

    def text(self, index: Index) -> str:
        self.kernel.largest = max(self.kernel.largest, index.high - min(index.offset, 0))
        terms = [self._atom(atom) + f" * {factor}" * (factor != 1) for atom, factor in index.terms]
        return " + ".join([*terms, str(index.offset)] if index.offset or not terms else terms).replace("+ -", "- ")

    def _atom(self, atom: Atom) -> str:
        if isinstance(atom, Variable):
            return atom.name
        base = self.text(atom.base)
        text = (base if base.isidentifier() else f"({base})") + f" / {atom.divisor}" * (atom.divisor > 1)
        return self.let(text + f" % {atom.modulus}" * bool(atom.modulus), self.lane in atom.variables, "Int")

    def condition(self, mask: Mask) -> str:
        tests, varies = [], False
        for index, size in mask:
            if size % self.lanes == 0 and index.without(self.lane).multiple_of(self.lanes):
                index = index.without(self.lane) if index.stride(self.lane) == 1 else index
            varies |= self.lane in index.variables
            tests += [f"{self.text(index)} >= 0"] * (index.offset < 0)
            tests += [f"{self.text(index)} < {size}"] * (index.high >= size)
        return self.let(" && ".join(tests) or "true", varies, "bool")

    def select(self, mask: Mask, inside: str, outside: str) -> str:
        if not mask:
            return inside
        condition = self.condition(mask)
        return self.let(f"{condition} ? {inside} : {outside}", self.kernel.varies(condition, inside, outside))

    def value(self, node: Node, position: Position, mask: Mask = (), whole: bool = True) -> str:
        """A C expression for one element. `whole` says that the kernel gets here for every element of the node."""
        if mask and all(map(within, position, node.shape)):
            mask = ()
        key = node, position, mask
        if key not in self.known:
            if self.kernel.holds(node):
                self.known[key] = self._load(node, position, mask)
            else:
                self.known[key] = self._kept(key) or self._compute(node, position, mask, whole)
                if whole and node.numel == self.count:
                    self.kernel.offer(node, self, position, self.known[key])
        return self.known[key]

    def _compute(self, node: Node, position: Position, mask: Mask, whole: bool) -> str:
        source = node.source
        match node.op:
            case "reshape":
                return self.value(source, unflatten(flatten(position, node.shape), source.shape), mask, whole)
            case "permute":
                dims = [dim % node.rank for dim in node["dims"]]
                return self.value(source, tuple(position[dims.index(d)] for d in range(node.rank)), mask, whole)
            case "expand":
                return self.value(source, _broadcast(position, source), mask, whole)
            case "slice":
                dim = node["dim"] % node.rank
                start = slice(node["start"], None).indices(source.shape[dim])[0]
                return self.value(source, _moved(position, dim, position[dim] * node["step"] + start), mask, False)
            case "cat":
                return self._joined(node, position, mask)
            case "window":
                return self._tap(node, position, mask)
            case "reduce" if not mask:
                return self._reduced(node, position, whole)
            case "reduce" | "template":
                raise Unfit(node)
        operands = {x: self.value(x, _broadcast(position, x), mask, whole) for x in node.inputs}
        expression = operators.expression(node, operands)
        return (
            expression
            if expression in operands.values()
            else self.let(expression, self.kernel.varies(*operands.values()))
        )

    def _joined(self, node: Node, position: Position, mask: Mask) -> str:
        dim, start, result = node["dim"] % node.rank, 0, ""
        for piece in node["tensors"]:
            index, size = position[dim] + -start, piece.shape[dim]
            start += size
            if index.high >= 0 and index.offset < size:
                bound = () if within(index, size) else ((index, size),)
                value = self.value(piece, _moved(position, dim, index), mask + bound, False)
                result = self.select(bound, value, result) if result else value
        return result or "0.0f"

    def _tap(self, node: Node, position: Position, mask: Mask) -> str:
        source, rank = node.source, node.source.rank
        first = 2 * rank - node.rank
        geometry = zip(
            position[first:rank], position[rank:], node["stride"], node["dilation"], node["padding"], strict=True
        )
        moved = [at * stride + tap * dilation + -padding for at, tap, stride, dilation, padding in geometry]
        bounds = tuple(bound for bound in zip(moved, source.shape[first:], strict=True) if not within(*bound))
        value = self.value(source, (*position[:first], *moved), mask + bounds, False)
        return self.select(bounds, value, operators.number(node["fill"]))

    def _reduced(self, node: Node, position: Position, whole: bool) -> str:
        kernel, source, dims = self.kernel, node.source, node["dims"]
        home = self if node["serial"] else self.top
        if home is not self:
            if any(variable.name not in kernel.row_variables for index in position for variable in index.variables):
                raise Unfit(node)
            return home.value(node, position, (), whole)
        planned = node["serial"] or kernel.row == extents(source, dims)[1:]
        if not planned or node.numel < self.count or node in dict(kernel.reductions):
            raise Unfit(node)
        loop = self.loop(kernel.level(node), math.prod(source.shape[dim] for dim in dims), node["serial"])
        inner = unflatten(loop.position, source.shape, dims)
        value = loop.value(source, tuple(a + b for a, b in zip(position, inner, strict=True)), (), whole)
        kernel.reductions.append((node, position))
        return loop.accumulate(node["kind"], value)

    @property
    def top(self) -> "Scope":
        return self.parent.top if self.parent else self

    def loop(self, level: float, length: int, serial: bool = False) -> "Loop":
        """Loops of one level do not depend on each other, so they are one loop."""
        shared = self.kernel.shares_rows and not serial
        if (level, length, shared) not in self.loops:
            self.loops[level, length, shared] = Loop(self, level, length, shared)
        return self.loops[level, length, shared]

    def _kept(self, key: tuple[Node, Position, Mask]) -> str | None:
        return None

    def _load(self, node: Node, position: Position, mask: Mask) -> str:
        index = flatten(position, node.shape, self.kernel.memory.layout(node))
        pointer, convert = self.kernel.reading(node), STORAGE[node.dtype][1].format
        guard = self.condition(mask) if mask and not within(index, node.numel) else ""
        if self._packed(node, index, allowed=not self.kernel.varies(guard)):
            address = f"{pointer} + {self.text(index.without(self.lane))}".removesuffix(" + 0")
            pack = self.let(f"load<{self.lanes}>({address}{guard and ', '}{guard})", False, "auto")
            return self.let(convert(f"{pack}.at[k]"), True)
        element = convert(f"{pointer}[{self.text(index)}]")
        varies = self.lane in index.variables or self.kernel.varies(guard)
        return self.let(f"{guard} ? {element} : 0.0f" if guard else element, varies)

    def store(self, node: Node, position: Position, value: str) -> None:
        pointer, layout = self.kernel.writes[node]
        index, (kind, _, convert) = flatten(position, node.shape, layout), STORAGE[node.dtype]
        if self._packed(node, index, allowed=True):
            pack = self.kernel.fresh("p")
            self.before.append(f"Pack<{kind}, {self.lanes}> {pack};")
            self.body.append(f"{pack}.at[k] = {convert.format(value)};")
            self.after.append(f"store({pointer} + {self.text(index.without(self.lane))}, {pack});")
        else:
            self.body.append(f"{pointer}[{self.text(index)}] = {convert.format(value)};")

    def _packed(self, node: Node, index: Index, allowed: bool) -> bool:
        """Whether the lanes' elements move as one aligned access."""
        packed = allowed and self.kernel.target.packs and self.lanes in (2, 4, 8, 16) and index.stride(self.lane) == 1
        packed = packed and index.without(self.lane).multiple_of(min(self.lanes, 16 // node.dtype.itemsize))
        self.kernel.accesses.add(Access(node, index, self.lanes, self.count, packed))
        return packed


class Loop(Scope):
    """A `shared` loop is spread over lanes and threads. Otherwise each of the parent's lanes runs all of it."""

    def __init__(self, parent: Scope, level: float, length: int, shared: bool) -> None:
        lanes = math.gcd(parent.kernel.lanes, length) if shared else parent.lanes
        super().__init__(parent.kernel, lanes, parent.count * length, parent)
        self.outer, self.level, self.shared = parent, level, shared
        self.name: str = "chunk" if shared else f"{parent.name}_" if isinstance(parent, Loop) else "tap"
        self.steps = length // lanes if shared else length
        self.position = Index.over(self.name, self.steps)
        if shared:
            self.position = self.position * lanes + Index.over("k", lanes)
        self.totals: list[tuple[str, str]] = []
        self.declarations: list[str] = []

    def accumulate(self, kind: str, value: str) -> str:
        first, combine = operators.REDUCTIONS[kind]
        name, start = self.kernel.fresh(kind.removeprefix("a")), operators.number(first)
        self.totals.append((name, combine))
        if self.shared or self.lanes == 1:
            self.declarations.append(f"float {name} = {start};")
        else:
            self.declarations.append(f"float {name}[{self.lanes}];")
            self.declarations += self.kernel.target.over_lanes(self.lanes, [f"{name}[k] = {start};"], "")
            self.kernel.varying.add(name := f"{name}[k]")
        self.body.append(f"{name} += {value};" if kind == "sum" else f"{name} = {combine}({name}, {value});")
        return name

    def lines(self, clause: str = "") -> list[str]:
        target = self.kernel.target
        body = super().lines(target.reduction_clause(self.totals) if self.shared else "")
        return [*self.declarations, *target.loop(self, body)]

    def _kept(self, key: tuple[Node, Position, Mask]) -> str | None:
        """On a CPU, a costly value that an earlier pass over the row has worked out waits on the stack."""
        if not self.shared or not self.kernel.target.keeps(self.steps * self.lanes) or not self.kernel.costly(key[0]):
            return None
        for earlier in self.outer.loops.values():
            same = earlier.shared and earlier.position == self.position
            if same and earlier.level < self.level and self.kernel.varies(earlier.known.get(key, "")):
                name = self.kernel.fresh("kept")
                earlier.declarations.append(f"alignas(64) float {name}[{self.steps * self.lanes}];")
                earlier.body.append(f"{name}[{earlier.text(self.position)}] = {earlier.known[key]};")
                return self.let(f"{name}[{self.text(self.position)}]", True)
        return None


def _broadcast(position: Position, node: Node) -> Position:
    trailing = position[len(position) - node.rank :]
    return tuple(index if size > 1 else Index() for index, size in zip(trailing, node.shape, strict=True))


def _moved(position: Sequence[Index], dim: int, index: Index) -> Position:
    return (*position[:dim], index, *position[dim + 1 :])
