import triton
import triton.language as tl


@triton.jit
def linear_gelu_kernel(x, weight, bias, out, M, N, K, TILE: tl.constexpr, STEP: tl.constexpr):
    across, tile = tl.cdiv(N, TILE), tl.program_id(0).to(tl.int64)
    m = (tile // across * TILE + tl.arange(0, TILE))[:, None]
    n = (tile % across * TILE + tl.arange(0, TILE))[None, :]
    total = tl.zeros((TILE, TILE), tl.float32)
    for start in range(0, K, STEP):
        k = start + tl.arange(0, STEP)
        left = tl.load(x + m * K + k[None, :], mask=(m < M) & (k[None, :] < K), other=0.0)
        right = tl.load(weight + n * K + k[:, None], mask=(n < N) & (k[:, None] < K), other=0.0)
        total = tl.dot(left, right, total, input_precision="tf32x3")
    total += tl.load(bias + n, mask=n < N, other=0.0)
    tl.store(out + m * N + n, 0.5 * total * (1 + tl.erf(total * 0.70710678)), mask=(m < M) & (n < N))


def linear_gelu(x, weight, bias):
    (M, K), N = x.shape, len(weight)
    out = x.new_empty(M, N)
    grid = (triton.cdiv(M, 64) * triton.cdiv(N, 64),)
    linear_gelu_kernel[grid](x.contiguous(), weight, bias, out, M, N, K, TILE=64, STEP=32)
    return out
