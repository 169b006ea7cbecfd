import torch
from torch import nn


class Replayed(nn.Module):
    """Wraps a model that takes one tensor, returns one, and changes no state."""

    def __init__(self, model):
        super().__init__()
        self.model, self.plans = model, {}

    def capture(self, x):
        static, side, graph = x.clone(), torch.cuda.Stream(), torch.cuda.CUDAGraph()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            for _ in range(3):
                self.model(static)
        torch.cuda.current_stream().wait_stream(side)
        with torch.cuda.graph(graph):
            out = self.model(static)
        return graph, static, out

    @torch.no_grad()
    def forward(self, x):
        key = x.shape, x.dtype
        if key not in self.plans:
            self.plans[key] = self.capture(x)
        graph, static, out = self.plans[key]
        static.copy_(x)
        graph.replay()
        return out.clone()
