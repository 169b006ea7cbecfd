import torch
import torch.nn.functional as F
from torch import nn


class ConvNorm(nn.Module):
    """norm(conv(x)) * factor, in eval mode."""

    def __init__(self, channels, outputs, factor):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(channels, outputs, 3, padding=1), nn.BatchNorm2d(outputs)
        self.factor, self.folded = factor, None

    @torch.no_grad()
    def fold(self):
        conv, norm = self.conv, self.norm
        scale = norm.weight.double() / (norm.running_var.double() + norm.eps).sqrt()
        weight = conv.weight * scale[:, None, None, None]
        bias = (conv.bias.double() - norm.running_mean) * scale + norm.bias
        return [(part * self.factor).to(conv.weight.dtype) for part in (weight, bias)]

    def forward(self, x):
        self.folded = self.folded or self.fold()
        return F.conv2d(x, *self.folded, padding=1)
