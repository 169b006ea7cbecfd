"""GroupNorm and SiLU

The pair that opens each residual block of a diffusion model's U-Net.
"""

import torch
import torch.nn.functional as F
from torch import nn

BATCH, CHANNELS, SIDE, GROUPS = 8, 128, 64, 32


class Model(nn.Module):
    def __init__(self, groups, channels):
        super().__init__()
        self.norm = nn.GroupNorm(groups, channels)

    def forward(self, x):
        return F.silu(self.norm(x))


def get_inputs():
    return [torch.randn(BATCH, CHANNELS, SIDE, SIDE)]


def get_init_inputs():
    return [GROUPS, CHANNELS]
