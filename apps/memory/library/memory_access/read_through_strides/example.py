import torch
import triton
import triton.language as tl


@triton.jit
def add_kernel(a, b, out, rows, cols, a_row, a_col, b_row, b_col, TILE: tl.constexpr):
    across, tile = tl.cdiv(cols, TILE), tl.program_id(0).to(tl.int64)
    r = (tile // across * TILE + tl.arange(0, TILE))[:, None]
    c = (tile % across * TILE + tl.arange(0, TILE))[None, :]
    inside = (r < rows) & (c < cols)
    total = tl.load(a + r * a_row + c * a_col, mask=inside) + tl.load(b + r * b_row + c * b_col, mask=inside)
    tl.store(out + r * cols + c, total, mask=inside)


def add(a, b):
    """a + b for matrices that may be transposed, sliced or broadcast."""
    a, b = torch.broadcast_tensors(a, b)
    rows, cols = a.shape
    out = a.new_empty(rows, cols)
    grid = (triton.cdiv(rows, 32) * triton.cdiv(cols, 32),)
    add_kernel[grid](a, b, out, rows, cols, *a.stride(), *b.stride(), TILE=32)
    return out
