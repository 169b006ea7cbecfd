"""LayerNorm and GELU

Normalizes each token, then applies the activation, as at the head of a transformer's output layer.
"""

import torch
import torch.nn.functional as F
from torch import nn

TOKENS, WIDTH = 4096, 1024


class Model(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = nn.LayerNorm(width)

    def forward(self, x):
        return F.gelu(self.norm(x))


def get_inputs():
    return [torch.randn(TOKENS, WIDTH)]


def get_init_inputs():
    return [WIDTH]
