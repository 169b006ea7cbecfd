"""Each Triton example, on one shape with partial tiles: every further shape would be another build.

Triton chooses its interpreter when it is imported, so the tests run this file as a program for that.
"""

import json
import sys

import torch
import torch.nn.functional as F

from . import examples


def read_through_strides(example, draw):
    a, b = draw.input(70, 37).T, draw.input(140)[::2]
    yield example.add(a, b), a.double() + b


def grouped_tile_order(example, draw):
    a, b = draw.weight(1161, 80).half(), draw.weight(131, 80).half()
    yield example.linear(a, b), a.double() @ b.double().T


def split_contraction(example, draw):
    a, b = draw.input(70, 301), draw.weight(37, 301)
    yield example.linear(a, b, 3), a.double() @ b.double().T


def several_rows_per_program(example, draw):
    x = draw.input(3, 23, 37)
    yield example.softmax(x), x.double().softmax(-1)


def sweep_launch_shape(example, draw):
    x = draw.input(5, 2501)
    yield example.row_sums(x), x.double().sum(1)


def skip_masked_tiles(example, draw):
    a, b = draw.input(131, 45), draw.input(131, 45)
    yield example.lower_product(a, b), (a.double() @ b.double().T).tril()


def mask_only_last_tile(example, draw):
    x = draw.input(3, 2512)[:, :2501]
    yield example.row_squares(x), x.double().square().sum(1)


def elementwise_chain(example, draw):
    y, bias = draw.input(2, 3, 13, 19), draw.input(3)
    exact = (F.silu(y.double() + bias[:, None, None]) * 1.5).clamp(-1, 1)
    yield example.finish(y, bias, 1.5), exact


def residual_into_norm(example, draw):
    x, residual, weight = draw.input(2, 3, 333), draw.input(2, 3, 333), draw.weight(333)
    out, summed = example.add_rms_norm(x, residual, weight, 1e-5)
    yield summed, x.double() + residual
    yield out, F.rms_norm(x.double() + residual, [333], weight.double(), 1e-5)


def product_epilogue(example, draw):
    x, weight, bias = draw.input(70, 45), draw.weight(131, 45), draw.input(131)
    yield example.linear_gelu(x, weight, bias), F.gelu(x.double() @ weight.double().T + bias)


def tiled_attention(example, draw):
    q, k, v = draw.weight(3, 1, 2, 131, 32).half()
    exact = F.scaled_dot_product_attention(*(x.double().cpu() for x in (q, k, v)), is_causal=True)
    yield example.causal_attention(q, k, v), exact, 4e-3  # The weights are rounded to 16 bits as well.


def loss_without_probabilities(example, draw):
    logits, targets = draw.input(7, 333), draw.indices(333, 7)
    targets[2] = -100
    yield example.cross_entropy(logits, targets), F.cross_entropy(logits.double(), targets)


def split_operands_in_kernel(example, draw):
    a, b = draw.input(131, 304), draw.weight(70, 304)
    yield example.linear(a, b), a.double() @ b.double().T


def descriptor_fed_product(example, draw):
    a, b = draw.weight(131, 200).half(), draw.weight(136, 200).half()
    yield example.linear(a, b), a.double() @ b.double().T


def implicit_product_convolution(example, draw):
    x, weight = draw.weight(2, 5, 9, 40).half(), draw.weight(70, 3, 3, 40).half()
    exact = F.conv2d(*(t.double().cpu().permute(0, 3, 1, 2) for t in (x, weight)), padding=1).relu()
    yield example.conv_relu(x, weight), exact.permute(0, 2, 3, 1)


def affine_recurrence_scan(example, draw):
    a, b = draw.weight(2, 531).tanh(), draw.input(2, 531)
    h = torch.zeros(2, dtype=torch.float64)
    exact = torch.stack([h := gain * h + step for gain, step in zip(a.cpu().T, b.cpu().T, strict=True)], 1)
    yield example.recurrence(a, b), exact


def _failure(slug):
    try:
        examples.check(sys.modules[__name__], slug, "cpu")
    except AssertionError as error:
        return repr(error)
    return None


if __name__ == "__main__":
    print(json.dumps({slug: _failure(slug) for slug in sys.argv[1:]}))
