import triton
import triton.language as tl


@triton.jit
def squares_kernel(x, out, cols, stride, BLOCK: tl.constexpr):
    row, c = x + tl.program_id(0).to(tl.int64) * stride, tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    full = cols // BLOCK * BLOCK
    for start in range(0, full, BLOCK):
        v = tl.load(row + start + c)
        total += v * v
    last = tl.load(row + full + c, mask=full + c < cols, other=0.0)
    tl.store(out + tl.program_id(0), tl.sum(total + last * last))


def row_squares(x):
    """Sums of squares for a float32 matrix with unit column stride, such as padded[:, :cols]."""
    out = x.new_empty(len(x))
    squares_kernel[(len(x),)](x, out, x.shape[1], x.stride(0), BLOCK=1024)
    return out
