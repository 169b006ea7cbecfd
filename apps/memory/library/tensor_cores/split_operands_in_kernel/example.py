import triton
import triton.language as tl


@triton.jit
def split(x):
    high = x.to(tl.bfloat16)
    return high, (x - high.to(tl.float32)).to(tl.bfloat16)


@triton.jit
def product_kernel(a, b, c, M, N, K, ROWS: tl.constexpr, COLS: tl.constexpr, STEP: tl.constexpr):
    m = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    n = (tl.program_id(1).to(tl.int64) * COLS + tl.arange(0, COLS))[None, :]
    total = tl.zeros((ROWS, COLS), tl.float32)
    for start in range(0, K, STEP):
        k = start + tl.arange(0, STEP)
        a_high, a_low = split(tl.load(a + m * K + k[None, :], mask=(m < M) & (k[None, :] < K), other=0.0))
        b_high, b_low = split(tl.load(b + n * K + k[:, None], mask=(n < N) & (k[:, None] < K), other=0.0))
        small = tl.dot(a_high, b_low, tl.dot(a_low, b_high))
        total += tl.dot(a_high, b_high, small)
    tl.store(c + m * N + n, total, mask=(m < M) & (n < N))


def linear(a, b):
    """a[M, K] @ b[N, K].T for contiguous float32 operands."""
    (M, K), N = a.shape, len(b)
    c = a.new_empty(M, N)
    grid = (triton.cdiv(M, 128), triton.cdiv(N, 64))
    product_kernel[grid](a, b, c, M, N, K, ROWS=128, COLS=64, STEP=32, num_warps=8)
    return c
