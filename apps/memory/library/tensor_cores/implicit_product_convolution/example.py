import triton
import triton.language as tl


@triton.jit
def conv_kernel(x, weight, out, pixels, H, W, IN: tl.constexpr, OUT: tl.constexpr, TILE: tl.constexpr):
    p = (tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE))[:, None]
    n = (tl.program_id(1) * TILE + tl.arange(0, TILE))[None, :]
    h, w = (p // W % H).to(tl.int32), (p % W).to(tl.int32)
    total = tl.zeros((TILE, TILE), tl.float32)
    for step in range(9 * tl.cdiv(IN, 32)):
        tap, c = step % 9, step // 9 * 32 + tl.arange(0, 32)
        dh, dw = tap // 3 - 1, tap % 3 - 1
        inside = (p < pixels) & (h + dh >= 0) & (h + dh < H) & (w + dw >= 0) & (w + dw < W)
        patch = tl.load(x + (p + dh * W + dw) * IN + c[None, :], mask=inside & (c[None, :] < IN), other=0.0)
        taps = tl.load(weight + (n * 9 + tap) * IN + c[:, None], mask=(n < OUT) & (c[:, None] < IN), other=0.0)
        total = tl.dot(patch, taps, total)
    tl.store(out + p * OUT + n, tl.where(total < 0, 0.0, total), mask=(p < pixels) & (n < OUT))


def conv_relu(x, weight):
    """3 x 3 with padding 1, for contiguous 16-bit x[N, H, W, IN] and weight[OUT, 3, 3, IN]."""
    (N, H, W, IN), OUT = x.shape, len(weight)
    out = x.new_empty(N, H, W, OUT)
    grid = (triton.cdiv(N * H * W, 64), triton.cdiv(OUT, 64))
    conv_kernel[grid](x, weight, out, N * H * W, H, W, IN=IN, OUT=OUT, TILE=64)
    return out
