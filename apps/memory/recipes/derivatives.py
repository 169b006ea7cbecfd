"""The gradients of norms and elementwise work, as nodes for our kernels. All of them are float32."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import reduce

import torch

from apps.memory.recipes import operators
from apps.memory.recipes.graph import Node, Program, aten
from apps.memory.recipes.lowering import mean, moments, reduced_dims, total
from apps.memory.recipes.primitives import MAX_JOINED, cast, reshape, stored, wide

NORMS = ("rms_norm", "layer_norm")
LONGEST_UNSPLIT = 256  # Rows that one GPU thread may add up. Code for a range of sizes cannot cut them into pieces.
Rule = Callable[[Node, Node, Node], Node]  # From a node, its first argument and its gradient.


def _gelu(node: Node, x: Node, g: Node) -> Node:
    if node["approximate"] != "tanh":
        density = aten.exp(aten.square(x) * -0.5) / math.sqrt(2 * math.pi)
        return g * ((aten.erf(x * math.sqrt(0.5)) + 1.0) * 0.5 + x * density)
    slope, cubic = 2 * math.sqrt(2 / math.pi), aten.square(x) * 0.044715
    gate = aten.sigmoid(x * (cubic + 1.0) * slope)
    return g * gate * (x * aten.rsub(gate, 1.0) * (cubic * 3.0 + 1.0) * slope + 1.0)


def _silu(node: Node, x: Node, g: Node) -> Node:
    gate = aten.sigmoid(x)
    return g * gate * (x * aten.rsub(gate, 1.0) + 1.0)


UNARY: dict[str, Rule] = {
    "_to_copy": lambda node, x, g: g,
    "reshape": lambda node, x, g: reshape(g, x.shape),
    "sum": lambda node, x, g: aten.expand(g, x.shape),
    "mean": lambda node, x, g: aten.expand(g / (x.numel // g.numel), x.shape),
    "neg": lambda node, x, g: aten.neg(g),
    "square": lambda node, x, g: g * x * 2.0,
    "pow": lambda node, x, g: g * (x if node["exponent"] == 2 else aten.square(x)) * node["exponent"],
    "sqrt": lambda node, x, g: g * aten.rsqrt(x) * 0.5,
    "rsqrt": lambda node, x, g: g * wide(node) / x * -0.5,
    "exp": lambda node, x, g: g * wide(node),
    "relu": lambda node, x, g: aten.masked_fill(g, aten.le(x, 0.0), 0.0),
    "sigmoid": lambda node, x, g: g * wide(node) * aten.rsub(wide(node), 1.0),
    "tanh": lambda node, x, g: g * aten.rsub(aten.square(wide(node)), 1.0),
    "silu": _silu,
    "gelu": _gelu,
}
BINARY = ("add", "sub", "mul", "div")


def has_rule(node: Node) -> bool:
    if node.constant or not operators.representable(node) or any(x.dtype == torch.bool for x in (node, *node.inputs)):
        return False
    if node.op in ("sum", "mean"):
        return bool(node.args.get("keepdim")) and reduced_dims(node) == [node.rank - 1] and node.source.shape[-1] > 1
    if node.op in NORMS:
        return math.prod(node["normalized_shape"]) > 1 and (node["eps"] is not None or node.dtype == torch.float32)
    if node.op == "pow":
        return node["exponent"] in (2, 3)
    return node.op == "reshape" or (node.op in (*UNARY, *BINARY) and operators.pattern(node) is not None)


def tile(source: Node, readers: Sequence[Node]) -> bool:
    """Whether these are slices that cover the source once, so that their gradients side by side are its own."""
    if not 1 < len(readers) <= MAX_JOINED or any(node.op != "slice" or node["step"] != 1 for node in readers):
        return False
    dim, position = readers[0]["dim"] % source.rank, 0
    for piece in sorted(readers, key=_start):
        if piece["dim"] % source.rank != dim or _start(piece) != position or not operators.representable(piece):
            return False
        position += piece.shape[dim]
    return position == source.shape[dim] and source.dtype != torch.bool


def _start(piece: Node) -> int:
    return slice(piece["start"], None).indices(piece.source.shape[piece["dim"]])[0]


def standardized(program: Program, norm: Node) -> tuple[Node, Node, range]:
    """A norm before its weight and bias, the factor that made it so, and its dimensions."""
    x = wide(norm.source)
    dims = range(x.rank - len(norm["normalized_shape"]), x.rank)
    centre, power = moments(program, x, dims) if norm.op == "layer_norm" else (None, mean(program, x * x, dims))
    factor = aten.rsqrt(power + (torch.finfo(torch.float32).eps if norm["eps"] is None else norm["eps"]))
    return (x - centre if centre else x) * factor, factor, dims


def spelled_out(program: Program, node: Node) -> Node:
    if node.op not in NORMS:
        return node.owned()
    result = standardized(program, node)[0]
    result = result * wide(node["weight"]) if node["weight"] else result
    return cast(result + wide(node["bias"]) if node.args.get("bias") else result, node.dtype)


class Backward:
    """Reverse mode over some nodes. `values` gives what stands for each of them, and for their inputs."""

    def __init__(self, program: Program, values: dict[Node, Node]) -> None:
        self.program, self.values = program, values
        self.terms: dict[Node, list[Node]] = defaultdict(list)
        self.pieces: dict[Node, dict[Node, Node]] = defaultdict(dict)

    def gradient(self, node: Node) -> Node:
        if pieces := self.pieces.pop(node, None):
            ordered = sorted(pieces, key=_start)
            self.terms[node].append(aten.cat([pieces[piece] for piece in ordered], ordered[0]["dim"] % node.rank))
        return reduce(Node.__add__, self.terms[node])

    def propagate(self, node: Node) -> None:
        """Once every reader of the node has had its turn."""
        g = self.gradient(node)
        if node.op == "slice":
            self.pieces[node.source][node] = g
        elif node.op in UNARY:
            x = wide(self.values[node.source])
            self.terms[node.source].append(UNARY[node.op](self.values[node], x, g))
        else:
            for name, term in (self._of_norm(node, g) if node.op in NORMS else self._of_binary(node, g)).items():
                if isinstance(source := node.args.get(name), Node):
                    self.terms[source].append(self._summed(term, source.shape))

    def _of_binary(self, node: Node, g: Node) -> dict[str, Node]:
        first, second = (wide(self.values[x]) if isinstance(x, Node) else x for x in (node["self"], node["other"]))
        if node.op == "mul":
            return {"self": g * second, "other": g * first}
        if node.op == "div":
            return {"self": g / second, "other": aten.neg(g / second) * (first / second)}
        factor = node["alpha"] if node.op == "add" else -node["alpha"]
        return {"self": g, "other": g if factor == 1 else g * factor}

    def _of_norm(self, node: Node, g: Node) -> dict[str, Node]:
        """The statistics are worked out again, which costs nothing beside reading the row."""
        unit, factor, dims = standardized(
            self.program, replace(node, args=node.args | {"input": self.values[node.source]})
        )
        scaled = g * wide(self.values[node["weight"]]) if node["weight"] else g
        rest = scaled - unit * mean(self.program, scaled * unit, dims)
        rest = rest - mean(self.program, scaled, dims) if node.op == "layer_norm" else rest
        return {"input": rest * factor, "weight": g * unit, "bias": g}

    def _summed(self, term: Node, shape: tuple[int, ...]) -> Node:
        """The gradient of something that was broadcast."""
        padded = (1,) * (term.rank - len(shape)) + shape
        dims, span = [dim for dim, size in enumerate(term.shape) if size != padded[dim]], self.program.span
        if span and self.program.on_gpu and span.sizes.stop > LONGEST_UNSPLIT and dims and dims[-1] < term.rank - 1:
            return reshape(replace(aten.sum(stored(term), dims, True), own=False), shape)
        return reshape(total(self.program, "sum", term, dims), shape)
