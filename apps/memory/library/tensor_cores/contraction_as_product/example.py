import torch.nn.functional as F


def mix(x, weight):
    """(x[..., None, :] * weight).sum(-1), without the [..., out, in] intermediate."""
    return F.linear(x, weight)


def embed_patches(x, weight, bias):
    """conv2d(x, weight, bias, stride=size).flatten(2).transpose(1, 2), for a square window."""
    batch, channels, height, width = x.shape
    size = weight.shape[-1]
    down, across = height // size, width // size
    x = x[:, :, : down * size, : across * size].reshape(batch, channels, down, size, across, size)
    patches = x.permute(0, 2, 4, 1, 3, 5).reshape(batch, down * across, -1)
    return F.linear(patches, weight.flatten(1), bias)
