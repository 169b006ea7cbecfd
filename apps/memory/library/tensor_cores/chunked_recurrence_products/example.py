import torch


def decayed_attention(q, k, v, log_decay, chunk=64):
    """S = exp(log_decay[t]) * S + outer(k[t], v[t]) and out[t] = q[t] @ S, on [batch, length, size]."""
    state, outputs = q.new_zeros(len(q), k.shape[-1], v.shape[-1]), []
    future = torch.ones(chunk, chunk, dtype=torch.bool, device=q.device).triu(1)
    for qs, ks, vs, logs in zip(*(x.split(chunk, 1) for x in (q, k, v, log_decay)), strict=True):
        total, steps = logs.double().cumsum(1), logs.shape[1]
        gaps = (total[:, :, None] - total[:, None, :]).to(q.dtype)
        between = gaps.masked_fill(future[:steps, :steps], -torch.inf).exp()
        from_start = total.to(q.dtype).exp()[:, :, None]
        outputs.append((qs @ ks.mT * between) @ vs + (qs * from_start) @ state)
        state = from_start[:, -1:] * state + (ks * between[:, -1, :, None]).mT @ vs
    return torch.cat(outputs, 1)
