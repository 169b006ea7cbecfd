"""Linear layer with a GELU and residual epilogue

An adapter's projection from a narrow rank, then the activation, a learned scale and the residual.
"""

import torch
import torch.nn.functional as F
from torch import nn

TOKENS, RANK, WIDTH = 2048, 64, 1024


class Model(nn.Module):
    def __init__(self, rank, width):
        super().__init__()
        self.linear = nn.Linear(rank, width)
        self.scale = nn.Parameter(torch.full((width,), 0.5))

    def forward(self, x, residual):
        return residual + self.scale * F.gelu(self.linear(x), approximate="tanh")


def get_inputs():
    return [torch.randn(TOKENS, RANK), torch.randn(TOKENS, WIDTH)]


def get_init_inputs():
    return [RANK, WIDTH]
