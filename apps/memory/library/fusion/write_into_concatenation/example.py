import torch
from torch import nn


class Expand(nn.Module):
    """cat([relu(narrow(x)), relu(wide(x))], 1), for inference."""

    def __init__(self, channels, first, second):
        super().__init__()
        self.narrow = nn.Conv2d(channels, first, 1)
        self.wide = nn.Conv2d(channels, second, 3, padding=1)

    @torch.no_grad()
    def forward(self, x):
        split = self.narrow.out_channels
        out = x.new_empty(len(x), split + self.wide.out_channels, *x.shape[2:])
        torch.clamp_min(self.narrow(x), 0, out=out[:, :split])
        torch.clamp_min(self.wide(x), 0, out=out[:, split:])
        return out
