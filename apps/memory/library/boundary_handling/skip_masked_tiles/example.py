import triton
import triton.language as tl


@triton.jit
def lower_kernel(a, b, c, N, K, TILE: tl.constexpr, STEP: tl.constexpr):
    down, across = tl.program_id(0), tl.program_id(1)
    m = (down.to(tl.int64) * TILE + tl.arange(0, TILE))[:, None]
    n = (across.to(tl.int64) * TILE + tl.arange(0, TILE))[None, :]
    total = tl.zeros((TILE, TILE), tl.float32)
    for start in range(0, tl.where(across <= down, K, 0), STEP):
        k = start + tl.arange(0, STEP)
        left = tl.load(a + m * K + k[None, :], mask=(m < N) & (k[None, :] < K), other=0.0)
        right = tl.load(b + n * K + k[:, None], mask=(n < N) & (k[:, None] < K), other=0.0)
        total = tl.dot(left, right, total, input_precision="tf32x3")
    tl.store(c + m * N + n, tl.where(n <= m, total, 0.0), mask=(m < N) & (n < N))


def lower_product(a, b):
    """tril(a @ b.T) for contiguous operands of shape [N, K]."""
    N, K = a.shape
    c = a.new_empty(N, N)
    lower_kernel[(triton.cdiv(N, 64), triton.cdiv(N, 64))](a, b, c, N, K, TILE=64, STEP=32)
    return c
