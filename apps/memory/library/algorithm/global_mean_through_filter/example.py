import torch
import torch.nn.functional as F


def tap_sums(x, taps, axis):
    """Replace an axis by the sum that each tap of an unpadded window sees, reading x once."""
    total, size = x.sum(axis), x.shape[axis]
    before = [x.narrow(axis, 0, k).sum(axis) for k in range(taps)]
    after = [x.narrow(axis, size - k, k).sum(axis) for k in reversed(range(taps))]
    return torch.stack([total - a - b for a, b in zip(before, after, strict=True)], axis)


def mean_of_convolution(x, weight, bias):
    """conv2d(x, weight, bias).mean((2, 3))"""
    high, wide = weight.shape[2:]
    outputs = (x.shape[2] - high + 1) * (x.shape[3] - wide + 1)
    sums = tap_sums(tap_sums(x, high, 2), wide, 3)
    return F.linear(sums.flatten(1) / outputs, weight.flatten(1), bias)
