"""Causal attention

Scaled dot-product attention written out, with each token seeing only those before it.
"""

import torch
from torch import nn

BATCH, HEADS, TOKENS, HEAD_WIDTH = 2, 8, 384, 32


class Model(nn.Module):
    def forward(self, query, key, value):
        tokens, width = query.shape[-2:]
        future = torch.ones(tokens, tokens, dtype=torch.bool, device=query.device).triu(1)
        scores = query @ key.transpose(-2, -1) / width**0.5
        return scores.masked_fill(future, float("-inf")).softmax(-1) @ value


def get_inputs():
    return [torch.randn(BATCH, HEADS, TOKENS, HEAD_WIDTH) for _ in range(3)]


def get_init_inputs():
    return []
