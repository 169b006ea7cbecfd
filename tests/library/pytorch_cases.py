"""Each PyTorch example, against the plain form that it replaces."""

import copy

import torch
import torch.nn.functional as F
from torch import nn


def _pair(model, draw):
    """The model and a float64 copy of it, with every parameter and statistic moved off its initial value."""
    for tensor in model.state_dict().values():
        if tensor.is_floating_point():
            tensor += torch.rand_like(tensor) / 20 - 0.025
    model.eval().to(draw.device)
    return model, copy.deepcopy(model).double()


def _twice(draw, *shape):
    """A second call shows whether anything cached depends on the first input."""
    return draw.input(*shape), draw.input(*shape)


def channels_last_throughout(example, draw):
    (model, exact), x = _pair(example.Stage(3, 5), draw), draw.input(2, 3, 11, 14)
    yield model(x), exact.to(memory_format=torch.contiguous_format).layers(x.double()).view(2, -1)


def pad_to_aligned_sizes(example, draw):
    for features, outputs in (13, 21), (16, 8):
        model, exact = _pair(example.AlignedLinear(features, outputs), draw)
        for x in _twice(draw, 2, 3, features):
            yield model(x), F.linear(x.double(), exact.weight, exact.bias)


def library_attention(example, draw):
    (model, exact), x = _pair(example.CausalAttention(24, 3), draw), draw.input(2, 7, 24)
    q, k, v = (part.view(2, 7, 3, 8).transpose(1, 2) for part in exact.qkv(x.double()).chunk(3, -1))
    scores = q @ k.mT / 8**0.5 + torch.full((7, 7), -torch.inf).triu(1)
    yield model(x), exact.project((scores.softmax(-1) @ v).transpose(1, 2).flatten(2))


def write_into_concatenation(example, draw):
    model, exact = _pair(example.Expand(3, 2, 5), draw)
    for x in _twice(draw, 2, 3, 7, 9):
        yield model(x), torch.cat([exact.narrow(x.double()), exact.wide(x.double())], 1).relu()


def rescaled_half_operands(example, draw):
    model, exact = _pair(example.HalfConv2d(16, 8, 3, padding=1), draw)
    exact.bias *= draw.scale  # A bias of ordinary size would hide the product at the smallest scale.
    model.bias *= draw.scale
    for x in _twice(draw, 2, 16, 7, 9):
        yield model(x), F.conv2d(x.double(), exact.weight, exact.bias, padding=1), 2e-3


def contraction_as_product(example, draw):
    x, weight, bias = draw.input(2, 3, 14, 9), draw.weight(5, 3, 4, 4), draw.input(5)
    exact = F.conv2d(x.double(), weight.double(), bias.double(), stride=4)
    yield example.embed_patches(x, weight, bias), exact.flatten(2).transpose(1, 2)
    weight = draw.weight(5, 9)
    yield example.mix(x, weight), (x.double()[..., None, :] * weight).sum(-1)


def chunked_recurrence_products(example, draw):
    q, k, v = draw.input(2, 131, 5), draw.input(2, 131, 5), draw.input(2, 131, 3)
    log_decay = -draw.weight(2, 131).square() * torch.tensor([[0.02], [5.0]])
    state, exact = 0, []
    for t in range(131):
        state = log_decay[:, t, None, None].double().exp() * state + k[:, t, :, None].double() * v[:, t, None]
        exact.append(q[:, t, None].double() @ state)
    yield example.decayed_attention(q, k, v, log_decay), torch.cat(exact, 1)


def sum_weights_first(example, draw):
    model, exact = _pair(example.SummedLinear(13, 21, 1.5), draw)
    for x in _twice(draw, 7, 13):
        yield model(x), (exact.linear(x.double()) * 1.5).sum(1, keepdim=True)


def affine_into_weights(example, draw):
    model, exact = _pair(example.ConvNorm(3, 5, -1.5), draw)
    for x in _twice(draw, 2, 3, 7, 9):
        yield model(x), exact.norm(exact.conv(x.double())) * -1.5


def pool_before_monotone_maps(example, draw):
    model, exact = _pair(example.PooledFirst(3, 8), draw)
    assert exact.scale.min() < 0 < exact.scale.max()
    for x in _twice(draw, 2, 3, 9, 12):
        yield model(x), F.max_pool2d(torch.tanh(exact.conv(x.double()) * exact.scale), 2)


def average_pool_into_filter(example, draw):
    for size, padding, pool in (3, 1, 2), (2, 0, 3):
        model, exact = _pair(example.ConvAverage(3, 5, size, padding, pool), draw)
        for x in _twice(draw, 2, 3, 11, 16):
            yield model(x), F.avg_pool2d(exact.conv(x.double()), pool)


def global_mean_through_filter(example, draw):
    x, weight, bias = draw.input(2, 3, 11, 14), draw.weight(5, 3, 3, 4), draw.input(5)
    exact = F.conv2d(x.double(), weight.double(), bias.double()).mean((2, 3))
    yield example.mean_of_convolution(x, weight, bias), exact


def reassociate_products(example, draw):
    q, k, v = draw.input(3, 13, 5)
    yield example.unnormalized_attention(q, k, v), q.double() @ k.double().T @ v.double()
    yield example.scale_rows(q[:, 0], k), q[:, 0].double().diag() @ k.double()
    yield example.product_diagonal(q, k), (q.double() @ k.double().T).diagonal()
    model, exact = _pair(nn.Sequential(nn.Linear(5, 21), nn.Linear(21, 3)), draw)
    yield F.linear(q, *example.compose(*model)), exact(q.double())


def compute_only_what_is_read(example, draw):
    (model, exact), x = _pair(example.LastToken(12, 5), draw), draw.input(2, 7, 12)
    q, k, v = (layer(x.double()) for layer in (exact.query, exact.key, exact.value))
    yield model(x), exact.head(x + F.scaled_dot_product_attention(q, k, v, is_causal=True))[:, -1]


def replay_captured_graph(example, draw):
    model, exact = _pair(nn.Sequential(nn.Linear(13, 21), nn.ReLU(), nn.Linear(21, 5)), draw)
    replayed = example.Replayed(model)
    for x in *_twice(draw, 7, 13), draw.input(3, 13):
        yield replayed(x), exact(x.double())


def no_host_round_trips(example, draw):
    x = draw.input(7, 13)
    norm = x.double().norm().item()
    yield example.clip_norm(x, 20.0), x.double() * (20 / norm if norm > 20 else 1)
    yield example.masked_mean(x, x > 0), x.double()[x > 0].mean()
    yield example.at_most(x, 0.5), torch.minimum(x, torch.tensor(0.5))
    x = x.to("meta")  # It has no values, so reading one on the host raises.
    assert example.masked_mean(example.clip_norm(x, 20.0), x > 0).shape == ()


def prepare_constants_once(example, draw):
    model = example.Rotary()
    for x in *_twice(draw, 2, 7, 10), draw.input(2, 13, 10):
        angles = torch.arange(x.shape[1])[:, None] / 10000 ** (torch.arange(5).double() / 5)
        turned = torch.complex(*x.double().chunk(2, -1)) * torch.exp(1j * angles)
        yield model(x), torch.cat([turned.real, turned.imag], -1)


def merge_sibling_layers(example, draw):
    model, exact = _pair(example.GatedUnit(13, 21), draw)
    for x in _twice(draw, 7, 13):
        yield model(x), F.silu(exact.gate(x.double())) * exact.up(x.double())


def hoist_out_of_time_loop(example, draw):
    (model, exact), x, h = _pair(example.Recurrence(5, 13, 3), draw), draw.input(9, 2, 5), draw.input(2, 13)
    got = model(x, h)
    states = [h := exact.cell(torch.cat([step, h.double()], 1)).tanh() for step in x.double()]
    yield got, exact.head(torch.stack(states))


def batch_python_loops(example, draw):
    (model, exact), gates = _pair(example.Mixture(3, 13, 5), draw), draw.weight(7, 3)
    for x in _twice(draw, 7, 13):
        yield model(x, gates), sum(gates[:, e, None] * exact.experts[e](x.double()).relu() for e in range(3))
