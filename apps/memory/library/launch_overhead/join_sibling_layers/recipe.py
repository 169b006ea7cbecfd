"""Linear layers that read the same few rows become one, whose result is cut up again."""

from collections import defaultdict
from functools import cache

from apps.memory.recipes.graph import Node, Program, Stage, aten
from apps.memory.recipes.linear_maps import is_layer

STAGE = Stage.ALGEBRA
MOST_ROWS = 512  # With more, each layer fills the device by itself.
ALIGNMENT = 8


def apply(program: Program) -> Program:
    readers = defaultdict(list)
    for node in program.nodes:
        if is_layer(node, "linear") and not node.constant and not node.shape[-1] % ALIGNMENT:
            readers[node.source].append(node)
    families = [tuple(layers) for x, layers in readers.items() if layers[1:] and x.numel <= MOST_ROWS * x.shape[-1]]
    places = iter([(family, family.index(node)) for node in program.nodes for family in families if node in family])
    join = cache(joined)

    def rule(node: Node) -> Node:
        family, index = next(places)
        start = sum(layer.shape[-1] for layer in family[:index])
        return aten.slice(join(node.source, family), -1, start, start + node.shape[-1])

    return program.rewrite(rule, only={layer for family in families for layer in family})


def joined(x: Node, layers: tuple[Node, ...]) -> Node:
    biases = [layer["bias"] or aten.new_zeros(layer["weight"], [layer.shape[-1]]) for layer in layers]
    bias = aten.cat(biases) if any(layer["bias"] for layer in layers) else None
    return aten.linear(x, aten.cat([layer["weight"] for layer in layers]), bias)
