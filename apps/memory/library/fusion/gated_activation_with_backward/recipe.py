"""Gives SwiGLU, GeGLU and their like a forward and a backward kernel."""

from apps.memory.recipes import training
from apps.memory.recipes.graph import Node, Program, Stage

STAGE = Stage.ELEMENTWISE
KEEPS_AUTOGRAD = True
GATES = ("silu", "gelu", "sigmoid", "relu", "tanh")


def apply(program: Program) -> Program:
    return training.claim(program, is_gated)


def is_gated(node: Node) -> bool:
    return node.op == "mul" and len(node.inputs) == 2 and any(factor.op in GATES for factor in node.inputs)
