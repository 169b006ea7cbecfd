import torch
import triton
import triton.language as tl


@triton.jit
def attention_kernel(q, k, v, out, length, scale, D: tl.constexpr, TILE: tl.constexpr):
    first = tl.program_id(0) * TILE
    m = first + tl.arange(0, TILE)[:, None]
    base = tl.program_id(1).to(tl.int64) * length * D + tl.arange(0, D)[None, :]
    queries = tl.load(q + base + m * D, mask=m < length, other=0.0)
    top = tl.full((TILE,), -float("inf"), tl.float32)
    mass, total = tl.zeros((TILE,), tl.float32), tl.zeros((TILE, D), tl.float32)
    for start in range(0, first + TILE, TILE):
        n = start + tl.arange(0, TILE)
        keys = tl.load(k + base + n[:, None] * D, mask=n[:, None] < length, other=0.0)
        values = tl.load(v + base + n[:, None] * D, mask=n[:, None] < length, other=0.0)
        # The causal mask also hides keys past the end from every real query.
        scores = tl.where(n[None, :] <= m, tl.dot(queries, tl.trans(keys)) * scale, -float("inf"))
        higher = tl.maximum(top, tl.max(scores, 1))
        weights, decay = tl.exp(scores - higher[:, None]), tl.exp(top - higher)
        mass = mass * decay + tl.sum(weights, 1)
        total = tl.dot(weights.to(values.dtype), values, total * decay[:, None])
        top = higher
    tl.store(out + base + m * D, total / mass[:, None], mask=m < length)


def causal_attention(q, k, v):
    """For contiguous 16-bit [batch, heads, length, D], where D is 16, 32, 64 or 128."""
    batch, heads, length, D = q.shape
    out = torch.empty_like(q)
    attention_kernel[(triton.cdiv(length, 64), batch * heads)](q, k, v, out, length, D**-0.5, D=D, TILE=64)
    return out
