"""The second half of a decoder layer: add and norm, a gated MLP, and the next layer's add and norm."""

import torch
import torch.nn.functional as F
from torch import nn

WORKLOADS = [({"tokens": 1}, 0.4), ({"tokens": 16}, 0.3), ({"tokens": 256}, 0.2), ({"tokens": 512}, 0.1)]


class Model(nn.Module):
    def __init__(self, width, hidden):
        super().__init__()
        self.before, self.after = nn.RMSNorm(width, eps=1e-6), nn.RMSNorm(width, eps=1e-6)
        self.gate_up, self.down = nn.Linear(width, 2 * hidden, bias=False), nn.Linear(hidden, width, bias=False)
        self.bfloat16()

    def forward(self, attended, stream):
        stream = stream + attended
        gate, up = self.gate_up(self.before(stream)).chunk(2, -1)
        stream = stream + self.down(F.silu(gate) * up)
        return self.after(stream), stream


def get_inputs(tokens=256):
    return [torch.randn(tokens, 256, dtype=torch.bfloat16) for _ in range(2)]


def get_init_inputs():
    return [256, 688]
