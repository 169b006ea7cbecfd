import torch


def clip_norm(x, limit):
    """x * (limit / norm) if norm.item() > limit else x.clone()"""
    norm = torch.linalg.vector_norm(x)
    return x * (limit / norm).clamp_max(1.0)


def masked_mean(x, mask):
    """x[mask].mean()"""
    return torch.where(mask, x, 0.0).sum() / mask.sum()


def at_most(x, limit):
    """torch.minimum(x, torch.tensor(limit, device=x.device))"""
    return x.clamp_max(limit)
