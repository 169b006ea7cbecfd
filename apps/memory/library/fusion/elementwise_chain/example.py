import triton
import triton.language as tl


@triton.jit
def tail_kernel(y, bias, n, scale, C: tl.constexpr, PIXELS: tl.constexpr, BLOCK: tl.constexpr):
    i = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    v = tl.load(y + i, mask=i < n).to(tl.float32) + tl.load(bias + i // PIXELS % C).to(tl.float32)
    v = v * tl.sigmoid(v) * scale
    tl.store(y + i, tl.clamp(v, -1.0, 1.0, propagate_nan=tl.PropagateNan.ALL), mask=i < n)


def finish(y, bias, scale):
    """clamp(silu(y + bias) * scale, -1, 1), in place on the fresh output of a convolution."""
    y = y.contiguous()
    n, pixels = y.numel(), y.shape[2:].numel()
    tail_kernel[(triton.cdiv(n, 1024),)](y, bias, n, scale, C=y.shape[1], PIXELS=pixels, BLOCK=1024)
    return y
