"""Convolution block

A 3×3 convolution, BatchNorm, ReLU and max pooling, as in the stem of an image classifier.
"""

import torch
import torch.nn.functional as F
from torch import nn

BATCH, IN_CHANNELS, OUT_CHANNELS, SIDE = 8, 3, 32, 96


class Model(nn.Module):
    def __init__(self, in_channels, out_channels):
        super().__init__()
        self.conv = nn.Conv2d(in_channels, out_channels, 3, padding=1)
        self.norm = nn.BatchNorm2d(out_channels)

    def forward(self, x):
        return F.max_pool2d(F.relu(self.norm(self.conv(x))), 2)


def get_inputs():
    return [torch.randn(BATCH, IN_CHANNELS, SIDE, SIDE)]


def get_init_inputs():
    return [IN_CHANNELS, OUT_CHANNELS]
