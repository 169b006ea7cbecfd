"""Spells a depthwise convolution as a sum over each window, in whatever layout its input has."""

from apps.memory.recipes.graph import Node, Program, Stage
from apps.memory.recipes.linear_maps import is_layer, with_bias
from apps.memory.recipes.primitives import over_windows, reshape, stored, wide, window

STAGE = Stage.SPECIAL
MOST_TAPS = 128


def apply(program: Program) -> Program:
    return program.rewrite(rule)


def rule(node: Node) -> Node | None:
    if not is_layer(node, "convolution") or node["transposed"]:
        return None
    channels, taps = node.shape[1], node["weight"].shape[2:]
    if not 1 < channels == node["groups"] == node.source.shape[1] or node["weight"].numel > MOST_TAPS * channels:
        return None
    geometry = {name: node[name] for name in ("stride", "padding", "dilation")}
    windows = window(wide(node.source), node.shape[2:], taps, 0.0, **geometry)
    weight = reshape(wide(node["weight"]), [channels, *[1] * len(taps), *taps])
    return with_bias(over_windows("sum", windows * stored(weight, (*range(1, weight.rank), 0)), len(taps)), node)
