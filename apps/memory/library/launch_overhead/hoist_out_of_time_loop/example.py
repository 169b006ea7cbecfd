import torch
import torch.nn.functional as F
from torch import nn


class Recurrence(nn.Module):
    """At each step, h = tanh(cell(cat([x[t], h], 1))) and y[t] = head(h).  x is [steps, batch, features]."""

    def __init__(self, features, hidden, outputs):
        super().__init__()
        self.cell, self.head = nn.Linear(features + hidden, hidden), nn.Linear(hidden, outputs)

    @torch.no_grad()
    def forward(self, x, h):
        from_input, from_state = self.cell.weight.split([x.shape[-1], h.shape[-1]], 1)
        states, recurrent = F.linear(x, from_input, self.cell.bias), from_state.T
        for step in states:
            h = step.addmm_(h, recurrent).tanh_()
        return self.head(states)
