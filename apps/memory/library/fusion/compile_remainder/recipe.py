"""Hands what no other recipe has fused to torch.compile."""

from apps.memory.recipes.graph import Program, Stage
from apps.memory.recipes.lowering import absorb
from apps.memory.recipes.primitives import VIEWS, computed

STAGE = Stage.COMPILE
KEEPS_AUTOGRAD = True
BEYOND_INDUCTOR = (
    *("input", "item", "stored", "linear", "matmul", "mm", "bmm", "addmm", "convolution"),
    *("scaled_dot_product_attention", "lstm", "gru", "graft", "contiguous", *VIEWS),
)
WRAPPER = """
def compiled(forward):
    return torch.compile(forward, dynamic=False)
"""


def apply(program: Program) -> Program:
    nodes = absorb(program).nodes
    left = [node for node in nodes if not (node.constant or node.own or computed(node) or node.op in BEYOND_INDUCTOR)]
    return program.wrap("compiled", WRAPPER) if len(left) > 1 or program.result is None else program
