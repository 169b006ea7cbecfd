import triton
import triton.language as tl


@triton.jit
def product_kernel(a, b, c, M, N, K, TILE: tl.constexpr, STEP: tl.constexpr, BAND: tl.constexpr):
    per_band = BAND * tl.cdiv(N, TILE)
    top, within = tl.program_id(0) // per_band * BAND, tl.program_id(0) % per_band
    height = tl.minimum(tl.cdiv(M, TILE) - top, BAND)
    m = ((top + within % height).to(tl.int64) * TILE + tl.arange(0, TILE))[:, None]
    n = ((within // height).to(tl.int64) * TILE + tl.arange(0, TILE))[None, :]
    total = tl.zeros((TILE, TILE), tl.float32)
    for start in range(0, K, STEP):
        k = start + tl.arange(0, STEP)
        left = tl.load(a + m * K + k[None, :], mask=(m < M) & (k[None, :] < K), other=0.0)
        right = tl.load(b + n * K + k[:, None], mask=(n < N) & (k[:, None] < K), other=0.0)
        total = tl.dot(left, right, total)
    tl.store(c + m * N + n, total, mask=(m < M) & (n < N))


def linear(a, b):
    """a[M, K] @ b[N, K].T for contiguous 16-bit operands."""
    (M, K), N = a.shape, len(b)
    c = a.new_empty(M, N)
    grid = (triton.cdiv(M, 128) * triton.cdiv(N, 128),)
    product_kernel[grid](a, b, c, M, N, K, TILE=128, STEP=64, BAND=8, num_warps=8)
    return c
