"""Gives RMSNorm and LayerNorm, called or written out, a forward and a backward kernel."""

from apps.memory.recipes import training
from apps.memory.recipes.derivatives import NORMS
from apps.memory.recipes.graph import Node, Program, Stage

STAGE = Stage.REDUCTION
KEEPS_AUTOGRAD = True


def apply(program: Program) -> Program:
    return training.claim(program, lambda node: node.op in NORMS or is_mean_square(node))


def is_mean_square(node: Node) -> bool:
    if node.op != "mean":
        return False
    return node.source.op in ("square", "pow") or (
        node.source.op == "mul" and node.source["self"] is node.source["other"]
    )
