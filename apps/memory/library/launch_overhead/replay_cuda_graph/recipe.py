"""Records the forward pass as a CUDA graph, so that a call costs one launch."""

import torch

from apps.memory.recipes.graph import Program, Stage
from apps.memory.recipes.primitives import is_view
from apps.memory.recipes.recurrent import RECURRENT

STAGE = Stage.REPLAY
COPIED_PER_LAUNCH = 4 << 20  # Copying this many bytes in or out takes about as long as a launch from Python.
WRAPPER = '''
def replayed(forward):
    """A graph reads and writes fixed addresses, so inputs are copied in and results are copied out."""
    recorded = []

    def call(*inputs):
        if not recorded:
            result = forward(*inputs)  # Libraries choose their kernels now, which they cannot do while recording.
            with torch.inference_mode(False):
                fixed = [x.detach().clone() if isinstance(x, torch.Tensor) else x for x in inputs]
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                outputs = forward(*fixed)
            recorded.extend([graph, fixed, outputs])
            return result
        graph, fixed, outputs = recorded
        for place, x in zip(fixed, inputs):
            if isinstance(x, torch.Tensor):
                place.copy_(x)
        graph.replay()
        if isinstance(outputs, torch.Tensor):
            return outputs.clone()
        return torch.utils._pytree.tree_map_only(torch.Tensor, torch.clone, outputs)

    return call
'''


def apply(program: Program) -> Program:
    nested = any(isinstance(value, list | tuple | dict) for value in program.samples)
    if not program.on_gpu or program.aliasing or nested:
        return program
    calls = [node for node in program.nodes if not (node.constant or is_view(node) or node.op == "input")]
    launches = sum(node.source.shape[0] * 100 if node.op in RECURRENT else 1 for node in calls)
    copied = sum(x.nbytes for x in program.samples if isinstance(x, torch.Tensor)) + sum(
        x.bytes for x in program.outputs
    )
    if program.result is not None and (launches < 3 or copied > launches * COPIED_PER_LAUNCH):
        return program
    return program.wrap("replayed", WRAPPER)
