"""Computes convolutions over few input channels directly, with what follows them in the same kernel."""

from apps.memory.recipes import direct
from apps.memory.recipes.graph import Program, Stage

STAGE = Stage.SPECIAL


def apply(program: Program) -> Program:
    if not program.on_gpu:
        return program
    return program.rewrite(lambda node: direct.convolve(node) if direct.suits(program, node) else None)
