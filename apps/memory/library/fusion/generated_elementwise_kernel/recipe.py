"""Claims each chain of elementwise operators for one generated kernel."""

from apps.memory.recipes import operators
from apps.memory.recipes.graph import Node, Program, Stage
from apps.memory.recipes.linear_maps import is_layer, with_bias
from apps.memory.recipes.lowering import absorb, claim
from apps.memory.recipes.primitives import base, is_elementwise

STAGE = Stage.ELEMENTWISE


def apply(program: Program) -> Program:
    def rule(node: Node) -> Node | None:
        if program.on_gpu and is_layer(node, "convolution") and node["bias"]:
            return with_bias(node.but(bias=None), node)  # cuDNN leaves the bias to a pass of its own.
        if node.own or not is_elementwise(node):
            return None
        chained = any(is_elementwise(base(source)) for source in node.inputs)
        slow_alone = node.op == "batch_norm" or (not program.on_gpu and operators.costly(node))
        return claim(node) if chained or slow_alone else None

    left = absorb(program)
    fused = left.rewrite(rule)
    return program if fused is left else fused
