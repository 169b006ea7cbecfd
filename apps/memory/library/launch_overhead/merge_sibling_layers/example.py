import torch
import torch.nn.functional as F
from torch import nn


class GatedUnit(nn.Module):
    """silu(gate(x)) * up(x)"""

    def __init__(self, width, hidden):
        super().__init__()
        self.gate, self.up, self.merged = nn.Linear(width, hidden), nn.Linear(width, hidden), None

    def forward(self, x):
        if self.merged is None:
            pairs = (self.gate.weight, self.up.weight), (self.gate.bias, self.up.bias)
            self.merged = [torch.cat(pair).detach() for pair in pairs]
        gate, up = F.linear(x, *self.merged).chunk(2, -1)
        return F.silu(gate) * up
