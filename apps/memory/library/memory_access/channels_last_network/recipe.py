"""Keeps activations channels last from one convolution to the next, so that the library transposes nothing."""

from functools import partial

import torch

from apps.memory.recipes import linear_maps
from apps.memory.recipes.graph import Node, Program, Stage
from apps.memory.recipes.primitives import channels_last, order, tidy

STAGE = Stage.LAYOUT


def apply(program: Program) -> Program:
    layers = [node for node in program.nodes if linear_maps.is_layer(node, "convolution") and not node.constant]
    # In this layout cuDNN may choose TF32 where it did not before. That is no loss only if some layer had it already.
    single = [node for node in layers if node.dtype == torch.float32]
    coarse = len(single) < len(layers) or any(linear_maps.rounds_to_tf32(program, node) for node in single)
    if program.on_gpu and not coarse:
        return program
    return program.rewrite(partial(rule, program), only=layers)


def rule(program: Program, node: Node) -> Node | None:
    if node.source.op == "stored" or order(node) == tidy(channels_last(node.rank), node.shape) != tuple(
        range(node.rank)
    ):
        return None
    return linear_maps.with_bias(linear_maps.last_channels(program, node, node.source, node["weight"]), node)
