"""Rotary position embedding

Turns pairs of features of each attention head by an angle that depends on the token's position.
"""

import torch
from torch import nn

BATCH, HEADS, TOKENS, HEAD_WIDTH = 2, 16, 512, 128


class Model(nn.Module):
    def __init__(self, tokens, width):
        super().__init__()
        angles = torch.outer(torch.arange(tokens), 10000.0 ** -(torch.arange(0, width, 2) / width)).repeat(1, 2)
        self.register_buffer("cos", angles.cos())
        self.register_buffer("sin", angles.sin())

    def forward(self, x):
        first, second = x.chunk(2, dim=-1)
        return x * self.cos + torch.cat([-second, first], dim=-1) * self.sin


def get_inputs():
    return [torch.randn(BATCH, HEADS, TOKENS, HEAD_WIDTH)]


def get_init_inputs():
    return [TOKENS, HEAD_WIDTH]
