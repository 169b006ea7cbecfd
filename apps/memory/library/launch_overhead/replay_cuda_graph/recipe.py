"""Records the forward pass as a CUDA graph, so that a call costs one launch."""

import torch

from apps.memory.recipes.graph import Program, Stage
from apps.memory.recipes.primitives import computed
from apps.memory.recipes.recurrent import RECURRENT

STAGE = Stage.REPLAY
COPIED_PER_LAUNCH = 40 << 20  # Copying this many bytes takes less time than a launch from Python with cold caches.
MOVED_PER_LAUNCH = 256 << 20  # Kernels that move more outlast their launches.
WRAPPER = '''
def replayed(forward):
    """A graph reads and writes fixed addresses, so inputs are copied in and results are copied out."""
    recorded = []

    def record(inputs):
        result = forward(*inputs)  # Libraries choose their kernels now, which they cannot do while recording.
        with torch.inference_mode(False):
            fixed = [x.detach().clone() if isinstance(x, torch.Tensor) else x for x in inputs]
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            outputs = forward(*fixed)
        places = [(at, x) for at, x in enumerate(fixed) if isinstance(x, torch.Tensor)]
        flat = type(outputs) in (tuple, list) and all(isinstance(x, torch.Tensor) for x in outputs)
        recorded.extend([graph, places, outputs, flat])
        return result

    def call(*inputs):
        if not kernelhub.runtime.may_replay():
            return forward(*inputs)
        if not recorded:
            return record(inputs)
        graph, places, outputs, flat = recorded
        for at, place in places:
            place.copy_(inputs[at])
        graph.replay()
        if flat:
            return type(outputs)(map(torch.clone, outputs))
        if isinstance(outputs, torch.Tensor):
            return outputs.clone()
        return torch.utils._pytree.tree_map_only(torch.Tensor, torch.clone, outputs)

    return call
'''


def apply(program: Program) -> Program:
    nested = any(isinstance(value, list | tuple | dict) for value in program.samples)
    if not program.on_gpu or program.aliasing or nested:
        return program
    if program.result is not None and not waits_for_python(program):
        return program
    return program.wrap("replayed", WRAPPER)


def waits_for_python(program: Program) -> bool:
    calls = [node for node in program.nodes if node.op in ("reduce", "template") or not computed(node)]
    calls = [node for node in calls if node.inputs and not node.constant]
    launches = sum(100 if node.op in RECURRENT else 1 for node in calls)
    moved = sum(
        x.bytes for node in calls if not computed(node) for x in node.inputs if isinstance(x.meta, torch.Tensor)
    )
    copied = sum(x.bytes for x in (*program.inputs, *program.outputs) if isinstance(x.meta, torch.Tensor))
    return launches >= 2 and copied <= launches * COPIED_PER_LAUNCH and moved <= launches * MOVED_PER_LAUNCH
