"""Softmax of soft-capped logits

Bounds the logits with tanh, divides by a temperature and turns them into probabilities.
"""

import torch
from torch import nn

TOKENS, VOCABULARY = 96, 32000


class Model(nn.Module):
    def __init__(self, cap, temperature):
        super().__init__()
        self.cap, self.temperature = cap, temperature

    def forward(self, logits):
        capped = self.cap * torch.tanh(logits / self.cap)
        return torch.softmax(capped / self.temperature, dim=-1)


def get_inputs():
    return [torch.randn(TOKENS, VOCABULARY)]


def get_init_inputs():
    return [30.0, 0.8]
