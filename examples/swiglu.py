"""SwiGLU gated activation

Splits a projection in two and gates one half by the SiLU of the other.
"""

import torch
import torch.nn.functional as F
from torch import nn

TOKENS, HIDDEN = 1024, 2816


class Model(nn.Module):
    def forward(self, x):
        gate, value = x.chunk(2, dim=-1)
        return F.silu(gate) * value


def get_inputs():
    return [torch.randn(TOKENS, 2 * HIDDEN)]


def get_init_inputs():
    return []
