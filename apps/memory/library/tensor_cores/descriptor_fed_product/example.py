import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor


@triton.jit
def product_kernel(a, b, c, K, TILE: tl.constexpr, STEP: tl.constexpr):
    m, n = tl.program_id(0) * TILE, tl.program_id(1) * TILE
    total = tl.zeros((TILE, TILE), tl.float32)
    for k in range(0, K, STEP):
        total = tl.dot(a.load([m, k]), b.load([n, k]).T, total)
    c.store([m, n], total.to(c.dtype))


def linear(a, b):
    """a[M, K] @ b[N, K].T for contiguous 16-bit operands, with K and N multiples of 8."""
    (M, K), N = a.shape, len(b)
    c = a.new_empty(M, N)
    left, right = (TensorDescriptor.from_tensor(x, [128, 64]) for x in (a, b))
    result = TensorDescriptor.from_tensor(c, [128, 128])
    grid = (triton.cdiv(M, 128), triton.cdiv(N, 128))
    product_kernel[grid](left, right, result, K, TILE=128, STEP=64, num_warps=8, num_stages=3)
    return c
