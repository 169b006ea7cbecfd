import torch
import torch.nn.functional as F
from torch import nn


def power_above(value):
    return torch.exp2(torch.ceil(torch.log2(value.clamp_min(1e-30))))


def to_half(x, scale):
    return (x / scale).to(torch.float16, memory_format=torch.channels_last)


class HalfConv2d(nn.Conv2d):
    packed = None

    def forward(self, x):
        if self.packed is None:
            weight = self.weight.detach()
            scale = power_above(weight.abs().sum((1, 2, 3)).max()) / 2**14
            self.packed = to_half(weight, scale), scale
        weight, weight_scale = self.packed
        scale = power_above(torch.linalg.vector_norm(x, float("inf")))
        y = F.conv2d(to_half(x, scale), weight, None, self.stride, self.padding, self.dilation, self.groups)
        return torch.addcmul(self.bias[:, None, None], y, scale * weight_scale)  # Promotes to float32.
