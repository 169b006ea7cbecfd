"""Each C++ example, on shapes that leave partial vectors and cross its threshold for using threads."""

import torch
import torch.nn.functional as F


def unit_stride_inner_loop(ops, draw):
    x, out = draw.input(3, 7, 531), draw.poisoned(3, 7, 531)
    ops.cumsum_middle(x, out, *x.shape)
    yield out, x.double().cumsum(1)


def blocked_cpu_transpose(ops, draw):
    x, out = draw.input(2, 37, 70), draw.poisoned(2, 70, 37)
    ops.transpose(x, out, *x.shape)
    yield out, x.mT


def cache_resident_rows(ops, draw):
    x, weight, out = draw.input(7, 333) + 20 * draw.scale, draw.weight(333), draw.poisoned(7, 333)
    ops.standardize(x, weight, out, 7, 333, 1e-5)
    yield out, F.layer_norm(x.double(), [333], weight.double())


def cpu_register_tile(ops, draw):
    for m, n, k in (7, 37, 45), (1, 1, 1):
        a, b, c = draw.input(m, k), draw.weight(k, n), draw.poisoned(m, n)
        ops.product(a, F.pad(b, (0, -n % 16)).view(k, -1, 16).transpose(0, 1).contiguous(), c, m, n, k)
        yield c, a.double() @ b.double()


def openmp_outer_loops(ops, draw):
    x, out = draw.input(3, 101, 131), draw.poisoned(3, 50, 65)
    ops.average_pool(x, out, *x.shape)
    yield out, F.avg_pool2d(x.double(), 2)


def chunked_cpu_reduction(ops, draw):
    for n in 5, 40009:
        x, y, out = draw.input(n), draw.input(n), draw.poisoned()
        ops.smooth_l1(x, y, out, n)
        yield out, F.smooth_l1_loss(x.double(), y.double())


def clip_loop_ranges(ops, draw):
    for length, pad, dilation in (45, 2, 1), (3, 9, 4):
        x, weight, bias = draw.input(2, 3, length), draw.weight(3, 1, 5), draw.input(3)
        exact = F.conv1d(x.double(), weight.double(), bias.double(), 1, pad, dilation, 3)
        out = draw.poisoned(*exact.shape)
        ops.depthwise(x, weight, bias, out, 6, 3, length, 5, pad, dilation)
        yield out, exact


def independent_accumulators(ops, draw):
    for cols in 5, 333:
        a, b, out = draw.input(7, cols), draw.input(7, cols), draw.poisoned(7)
        ops.row_dots(a, b, out, 7, cols)
        yield out, (a.double() * b).sum(1)


def vector_exponential(ops, draw):
    for x in draw.input(20011), torch.linspace(-100, 100, 2001):
        out = draw.poisoned(len(x))
        ops.silu(x, out, len(x))
        yield out, F.silu(x.double()), 1e-6


def bfloat16_by_bits(ops, draw):
    x, y, out = draw.input(40009).bfloat16(), draw.input(40009).bfloat16(), draw.poisoned(40009, dtype=torch.bfloat16)
    ops.scaled_add(x, y, out, 40009, 0.5)
    yield out, (x.float() + 0.5 * y.float()).bfloat16(), 0.0


def cpu_single_pass(ops, draw):
    y, bias, residual = draw.input(2, 3, 6007), draw.input(3), draw.input(2, 3, 6007)
    exact = F.hardswish(y.double() + bias[:, None]) * 1.5 + residual
    ops.finish(y, bias, residual, 6, 3, 6007, 1.5)
    yield y, exact


def separable_windows(ops, draw):
    x, out = draw.input(3, 13, 45), draw.poisoned(3, 9, 41)
    ops.box_filter(x, out, *x.shape, 5)
    yield out, F.avg_pool2d(x.double(), 5, 1)


def whole_loop_in_cpp(ops, draw):
    x, gate, h, out = draw.input(67, 531), draw.weight(67, 531).sigmoid(), draw.input(531), draw.poisoned(67, 531)
    ops.gated_average(x, gate, h, out, 67, 531)
    yield out, torch.stack([h := g * h + (1 - g) * step for step, g in zip(x, gate.double(), strict=True)])
