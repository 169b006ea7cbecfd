"""Cross-entropy with a z-loss

A language model's loss, with a penalty on the log of each softmax's denominator.
"""

import torch
import torch.nn.functional as F
from torch import nn

TOKENS, VOCABULARY = 256, 16384


class Model(nn.Module):
    def __init__(self, penalty):
        super().__init__()
        self.penalty = penalty

    def forward(self, logits, targets):
        logits = logits.float()  # A loss in 16 bits would hardly tell one batch from another.
        return F.cross_entropy(logits, targets) + self.penalty * logits.logsumexp(-1).square().mean()


def get_inputs():
    return [torch.randn(TOKENS, VOCABULARY), torch.randint(VOCABULARY, (TOKENS,))]


def get_init_inputs():
    return [1e-4]
