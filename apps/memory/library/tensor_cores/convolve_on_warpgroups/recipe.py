"""Computes a convolution with wgmma, straight from the task's layout and with what follows it in the same kernel."""

from functools import partial

from apps.memory.recipes import warpgroups
from apps.memory.recipes.graph import Program, Stage

STAGE = Stage.SPECIAL
WEIGHS_RIVALS = True


def apply(program: Program) -> Program:
    return program.rewrite(partial(warpgroups.convolve, program))
