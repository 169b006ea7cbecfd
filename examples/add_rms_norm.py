"""Residual add with RMSNorm

Adds a block's output to the residual stream, and returns the normalized sum beside the sum itself.
"""

import torch
from torch import nn

TOKENS, WIDTH = 1024, 2048


class Model(nn.Module):
    def __init__(self, width, eps):
        super().__init__()
        self.norm = nn.RMSNorm(width, eps=eps)

    def forward(self, x, residual):
        residual = x + residual
        return self.norm(residual), residual


def get_inputs():
    return [torch.randn(TOKENS, WIDTH), torch.randn(TOKENS, WIDTH)]


def get_init_inputs():
    return [WIDTH, 1e-6]
