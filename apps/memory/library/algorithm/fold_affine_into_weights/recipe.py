"""Moves constant scales, shifts and eval-mode batch norms into the layer before them."""

from functools import partial

from apps.memory.recipes.graph import Program, Stage
from apps.memory.recipes.linear_maps import folded

STAGE = Stage.ALGEBRA


def apply(program: Program) -> Program:
    return program.rewrite(partial(folded, program))
