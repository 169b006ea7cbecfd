import torch


def unnormalized_attention(q, k, v):
    """(q @ k.mT) @ v"""
    return q @ (k.mT @ v)


def scale_rows(d, m):
    """diag(d) @ m"""
    return d[:, None] * m


def product_diagonal(a, b):
    """(a @ b.T).diagonal()"""
    return torch.linalg.vecdot(a, b)


@torch.no_grad()
def compose(first, second):
    """The weight and bias of second(first(x)), to compute once."""
    outer = second.weight.double()
    weight, bias = outer @ first.weight.double(), outer @ first.bias.double() + second.bias
    return weight.to(first.weight.dtype), bias.to(first.weight.dtype)
