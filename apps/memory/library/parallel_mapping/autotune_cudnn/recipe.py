"""Has cuDNN time its kernels for each convolution, where it would otherwise guess."""

from apps.memory.recipes.graph import Program, Stage

STAGE = Stage.REPLAY
WRAPPER = """
def autotuned(forward):
    def call(*inputs):
        before, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, True
        try:
            return forward(*inputs)
        finally:
            torch.backends.cudnn.benchmark = before

    return call
"""


def apply(program: Program) -> Program:
    convolves = any(node.op == "convolution" and not node.constant for node in program.nodes)
    return program.wrap("autotuned", WRAPPER) if program.on_gpu and convolves else program
