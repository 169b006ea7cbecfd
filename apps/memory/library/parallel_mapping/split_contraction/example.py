import torch
import triton
import triton.language as tl


@triton.jit
def partial_kernel(a, b, partial, M, N, K, span, TILE: tl.constexpr, STEP: tl.constexpr):
    m = (tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE))[:, None]
    n = (tl.program_id(1).to(tl.int64) * TILE + tl.arange(0, TILE))[None, :]
    split = tl.program_id(2)
    total = tl.zeros((TILE, TILE), tl.float32)
    for start in range(0, span, STEP):
        k = split * span + start + tl.arange(0, STEP)
        left = tl.load(a + m * K + k[None, :], mask=(m < M) & (k[None, :] < K), other=0.0)
        right = tl.load(b + n * K + k[:, None], mask=(n < N) & (k[:, None] < K), other=0.0)
        total = tl.dot(left, right, total, input_precision="tf32x3")
    tl.store(partial + (split * M + m) * N + n, total, mask=(m < M) & (n < N))


def linear(a, b, splits):
    """a[M, K] @ b[N, K].T for contiguous operands."""
    (M, K), N = a.shape, len(b)
    span = triton.cdiv(K, splits * 32) * 32
    partial = a.new_empty(splits, M, N, dtype=torch.float32)
    grid = (triton.cdiv(M, 64), triton.cdiv(N, 64), splits)
    partial_kernel[grid](a, b, partial, M, N, K, span, TILE=64, STEP=32)
    return partial.sum(0).to(a.dtype)
