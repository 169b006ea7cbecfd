"""Runs the task's graph as it is, which works out once whatever depends on the weights alone."""

from dataclasses import replace

from apps.memory.recipes.graph import Program, Stage
from apps.memory.recipes.primitives import VIEWS

STAGE = Stage.ELEMENTWISE


def apply(program: Program) -> Program:
    repeated = any(node.constant and node.op not in ("weight", *VIEWS) for node in program.nodes)
    return replace(program, specialized=True) if repeated and not program.specialized else program
