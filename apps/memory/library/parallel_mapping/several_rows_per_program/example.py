import torch
import triton
import triton.language as tl


@triton.jit
def softmax_kernel(x, out, rows, cols, ROWS: tl.constexpr, WIDTH: tl.constexpr):
    r = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    c = tl.arange(0, WIDTH)[None, :]
    inside = (r < rows) & (c < cols)
    v = tl.load(x + r * cols + c, mask=inside, other=-float("inf")).to(tl.float32)
    e = tl.exp(v - tl.max(v, 1)[:, None])
    tl.store(out + r * cols + c, e / tl.sum(e, 1)[:, None], mask=inside)


def softmax(x):
    x = x.contiguous()
    out, cols = torch.empty_like(x), x.shape[-1]
    rows, width = x.numel() // cols, triton.next_power_of_2(cols)
    each = max(1, 2048 // width)
    softmax_kernel[(triton.cdiv(rows, each),)](x, out, rows, cols, ROWS=each, WIDTH=width)
    return out
