import torch
from torch import nn


class Rotary(nn.Module):
    """Rotates the two halves of [..., length, size] by an angle that depends on the position."""

    def __init__(self):
        super().__init__()
        self.tables = {}

    def build(self, x):
        length, size = x.shape[-2:]
        rates = 10000.0 ** (-torch.arange(0, size, 2, device=x.device, dtype=torch.float64) / size)
        angles = torch.arange(length, device=x.device)[:, None] * rates
        cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
        return torch.cat([cos, cos], 1), torch.cat([-sin, sin], 1)

    def forward(self, x):
        key = x.shape[-2:], x.dtype, x.device
        if key not in self.tables:
            self.tables[key] = self.build(x)
        cos, sin = self.tables[key]
        return torch.addcmul(x * cos, x.roll(x.shape[-1] // 2, -1), sin)
