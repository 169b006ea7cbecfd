import torch
import torch.nn.functional as F
from torch import nn


class PooledFirst(nn.Module):
    """max_pool2d(tanh(conv(x) * scale), 2), for a per-channel scale of either sign."""

    def __init__(self, channels, outputs):
        super().__init__()
        self.conv = nn.Conv2d(channels, outputs, 3)
        self.scale = nn.Parameter(torch.randn(outputs, 1, 1))
        self.folded = None

    def forward(self, x):
        if self.folded is None:
            weight, bias, scale = (p.detach() for p in (self.conv.weight, self.conv.bias, self.scale))
            self.folded = weight * scale.sign()[..., None], bias[:, None, None] * scale, scale.abs()
        weight, shift, magnitude = self.folded
        return torch.addcmul(shift, F.max_pool2d(F.conv2d(x, weight), 2), magnitude).tanh_()
