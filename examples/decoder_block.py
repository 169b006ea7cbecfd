"""Llama decoder block

Attention with rotary embeddings and grouped keys, then a SwiGLU MLP, each after a residual add with RMSNorm. In bf16,
over one sequence, with no cache of keys. A GPU gets the dimensions of Llama 3 8B, and a CPU a small model.
"""

import torch
import torch.nn.functional as F
from torch import nn

if torch.cuda.is_available():
    WIDTH, HEADS, KEY_HEADS, HIDDEN, PREFILL = 4096, 32, 8, 14336, 8192
else:
    WIDTH, HEADS, KEY_HEADS, HIDDEN, PREFILL = 256, 4, 2, 896, 512
WORKLOADS = [({"tokens": 1}, 0.4), ({"tokens": 16}, 0.3), ({"tokens": 256}, 0.2), ({"tokens": PREFILL}, 0.1)]


class AddRMSNorm(nn.Module):
    def __init__(self, width, eps):
        super().__init__()
        self.norm = nn.RMSNorm(width, eps=eps, dtype=torch.bfloat16)

    def forward(self, x, residual):
        residual = x + residual
        return self.norm(residual), residual


class Attention(nn.Module):
    def __init__(self, width, heads, key_heads, positions):
        super().__init__()
        self.heads, self.key_heads, self.head_width = heads, key_heads, width // heads
        self.query = nn.Linear(width, width, bias=False, dtype=torch.bfloat16)
        self.key = nn.Linear(width, key_heads * self.head_width, bias=False, dtype=torch.bfloat16)
        self.value = nn.Linear(width, key_heads * self.head_width, bias=False, dtype=torch.bfloat16)
        self.out = nn.Linear(width, width, bias=False, dtype=torch.bfloat16)
        for layer in self.children():  # PyTorch's default is so small that attention would hardly show in the output.
            nn.init.normal_(layer.weight, std=width**-0.5)
        rates = 500000.0 ** -(torch.arange(0, self.head_width, 2) / self.head_width)
        angles = torch.outer(torch.arange(positions), rates).repeat(1, 2)
        self.register_buffer("cos", angles.cos().bfloat16())
        self.register_buffer("sin", angles.sin().bfloat16())

    def rotate(self, x):
        tokens = x.shape[-2]
        first, second = x.chunk(2, dim=-1)
        return x * self.cos[:tokens] + torch.cat([-second, first], dim=-1) * self.sin[:tokens]

    def forward(self, x):
        tokens, group = x.shape[0], self.heads // self.key_heads
        query = self.query(x).view(tokens, self.heads, self.head_width).transpose(0, 1)
        key = self.key(x).view(tokens, self.key_heads, self.head_width).transpose(0, 1)
        value = self.value(x).view(tokens, self.key_heads, self.head_width).transpose(0, 1)
        query, key = self.rotate(query), self.rotate(key)
        key, value = key.repeat_interleave(group, dim=0), value.repeat_interleave(group, dim=0)
        future = torch.ones(tokens, tokens, dtype=torch.bool, device=x.device).triu(1)
        scores = query @ key.transpose(-2, -1) / self.head_width**0.5
        scores = scores.masked_fill(future, float("-inf"))
        mixed = scores.softmax(-1) @ value
        return self.out(mixed.transpose(0, 1).reshape(tokens, -1))


class SwiGLU(nn.Module):
    def __init__(self, width, hidden):
        super().__init__()
        self.gate = nn.Linear(width, hidden, bias=False, dtype=torch.bfloat16)
        self.up = nn.Linear(width, hidden, bias=False, dtype=torch.bfloat16)
        self.down = nn.Linear(hidden, width, bias=False, dtype=torch.bfloat16)

    def forward(self, x):
        return self.down(F.silu(self.gate(x)) * self.up(x))


class Model(nn.Module):
    def __init__(self, width, heads, key_heads, hidden, positions, eps):
        super().__init__()
        self.attention_norm = AddRMSNorm(width, eps)
        self.attention = Attention(width, heads, key_heads, positions)
        self.mlp_norm = AddRMSNorm(width, eps)
        self.mlp = SwiGLU(width, hidden)

    def forward(self, x, residual):
        x, residual = self.attention_norm(x, residual)
        x, residual = self.mlp_norm(self.attention(x), residual)
        return residual + self.mlp(x)


def get_inputs(tokens=256):
    return [torch.randn(tokens, WIDTH, dtype=torch.bfloat16) for _ in range(2)]


def get_init_inputs():
    return [WIDTH, HEADS, KEY_HEADS, HIDDEN, PREFILL, 1e-6]
