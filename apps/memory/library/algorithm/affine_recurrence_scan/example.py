import torch
import triton
import triton.language as tl


@triton.jit
def then(a1, b1, a2, b2):
    return a1 * a2, a2 * b1 + b2


@triton.jit
def recurrence_kernel(a, b, out, length, TILE: tl.constexpr):
    base, lane = tl.program_id(0).to(tl.int64) * length, tl.arange(0, TILE)
    state = 0.0
    for start in range(0, length, TILE):
        at, inside = base + start + lane, start + lane < length
        steps = tl.load(a + at, mask=inside, other=1.0), tl.load(b + at, mask=inside, other=0.0)
        gain, offset = tl.associative_scan(steps, 0, then)
        h = gain * state + offset
        tl.store(out + at, h, mask=inside)
        state = tl.sum(tl.where(lane == TILE - 1, h, 0.0))


def recurrence(a, b):
    """h[t] = a[t] * h[t - 1] + b[t] from h = 0, along the rows of contiguous float32 matrices."""
    out = torch.empty_like(b)
    recurrence_kernel[(len(b),)](a, b, out, b.shape[1], TILE=512)
    return out
