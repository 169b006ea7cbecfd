import torch
import triton
import triton.language as tl


@triton.jit
def add_norm_kernel(x, residual, weight, summed, out, cols, eps, BLOCK: tl.constexpr):
    c = tl.arange(0, BLOCK)
    at, inside = tl.program_id(0).to(tl.int64) * cols + c, c < cols
    v = tl.load(x + at, mask=inside, other=0.0).to(tl.float32)
    v += tl.load(residual + at, mask=inside, other=0.0).to(tl.float32)
    tl.store(summed + at, v, mask=inside)
    scale = tl.rsqrt(tl.sum(v * v) / cols + eps)
    tl.store(out + at, v * scale * tl.load(weight + c, mask=inside), mask=inside)


def add_rms_norm(x, residual, weight, eps):
    x, residual, cols = x.contiguous(), residual.contiguous(), x.shape[-1]
    summed, out, block = torch.empty_like(x), torch.empty_like(x), triton.next_power_of_2(cols)
    warps = min(16, max(1, block // 512))
    add_norm_kernel[(x.numel() // cols,)](x, residual, weight, summed, out, cols, eps, BLOCK=block, num_warps=warps)
    return out, summed
