"""Residual add with RMSNorm as a serving stack would have it: one Triton program for each token. PyTorch on a CPU."""

import torch
from torch import nn

if torch.cuda.is_available():  # torch for a CPU comes without Triton.
    import triton
    import triton.language as tl

    @triton.jit
    def add_rms_norm(x, residual, weight, normed, total, eps, WIDTH: tl.constexpr):
        columns = tl.arange(0, WIDTH)
        at = tl.program_id(0).to(tl.int64) * WIDTH + columns
        added = (tl.load(x + at).to(tl.float32) + tl.load(residual + at).to(tl.float32)).to(tl.bfloat16)
        tl.store(total + at, added)
        wide = added.to(tl.float32)
        scaled = wide * tl.rsqrt(tl.sum(wide * wide, 0) / WIDTH + eps) * tl.load(weight + columns).to(tl.float32)
        tl.store(normed + at, scaled.to(tl.bfloat16))


class ModelNew(nn.Module):
    def __init__(self, width, eps):
        super().__init__()
        self.norm = nn.RMSNorm(width, eps=eps, dtype=torch.bfloat16)

    def forward(self, x, residual):
        if not x.is_cuda:
            total = x + residual
            return self.norm(total), total
        x, residual = x.contiguous(), residual.contiguous()
        normed, total = torch.empty_like(x), torch.empty_like(x)
        add_rms_norm[(len(x),)](x, residual, self.norm.weight, normed, total, self.norm.eps, x.shape[1], num_warps=8)
        return normed, total
