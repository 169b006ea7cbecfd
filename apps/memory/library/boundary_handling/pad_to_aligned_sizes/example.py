import torch.nn.functional as F
from torch import nn


class AlignedLinear(nn.Linear):
    padded = None

    def forward(self, x):
        extra_in, extra_out = -self.in_features % 8, -self.out_features % 8
        if self.padded is None:
            weight = F.pad(self.weight.detach(), (0, extra_in, 0, extra_out))
            self.padded = weight, F.pad(self.bias.detach(), (0, extra_out))
        if extra_in:
            x = F.pad(x, (0, extra_in))
        return F.linear(x, *self.padded)[..., : self.out_features]
