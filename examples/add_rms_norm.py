"""Residual add with RMSNorm

Adds a block's output to the residual stream, and returns the normalized sum beside the sum itself. In bf16, at the
sizes of decoding and of prefill. A CPU gets smaller ones than a GPU.
"""

import torch
from torch import nn

WIDTH, PREFILL = (4096, 8192) if torch.cuda.is_available() else (256, 512)  # As in the decoder block.
WORKLOADS = [({"tokens": 1}, 0.4), ({"tokens": 16}, 0.3), ({"tokens": 256}, 0.2), ({"tokens": PREFILL}, 0.1)]


class Model(nn.Module):
    def __init__(self, width, eps):
        super().__init__()
        self.norm = nn.RMSNorm(width, eps=eps, dtype=torch.bfloat16)

    def forward(self, x, residual):
        residual = x + residual
        return self.norm(residual), residual


def get_inputs(tokens=256):
    return [torch.randn(tokens, WIDTH, dtype=torch.bfloat16) for _ in range(2)]


def get_init_inputs():
    return [WIDTH, 1e-6]
