"""Each CUDA example, launched as its first comment says, on shapes that leave partial tiles."""

import torch
import torch.nn.functional as F


def up(size, step):
    return -(-size // step)


def lanes_across_columns(ops, draw):
    for outer, rows, cols in (3, 37, 45), (2, 3, 1):
        x, out = draw.input(outer, rows, cols), draw.poisoned(outer, cols)
        ops.sum_middle(x, out, rows, cols, grid=outer * up(cols, 32), block=(32, 8))
        yield out, x.double().sum(1)


def vector_accesses(ops, draw):
    for n in 3, 1024, 2051:
        x, out = draw.input(n), draw.poisoned(n)
        ops.leaky_relu(x, out, n, 0.1, grid=up(n, 1024), block=256)
        yield out, F.leaky_relu(x.double(), 0.1)


def loads_in_flight(ops, draw):
    x, y, out = draw.input(4501), draw.input(4501), draw.poisoned(4501)
    ops.gate(x, y, out, 4501, grid=up(4501, 2048), block=256)
    yield out, x.double() * y + x


def padded_tile_transpose(ops, draw):
    x, out = draw.input(2, 37, 70), draw.poisoned(2, 70, 37)
    ops.transpose(x, out, 37, 70, grid=2 * 2 * 3, block=(32, 8))
    yield out, x.mT


def swizzled_shared_rows(ops, draw):
    x, out = draw.input(261, 32), draw.poisoned(261, 32)
    ops.short_cumsum(x, out, 261, grid=3, block=128)
    yield out, x.double().cumsum(1)


def async_copy_pipeline(ops, draw):
    for m, n, k in (37, 44, 164), (3, 4, 4):
        a, b, c = draw.input(m, k), draw.input(k, n), draw.poisoned(m, n)
        ops.product(a, b, c, m, n, k, grid=(up(m, 32), up(n, 32)), block=256)
        yield c, a.double() @ b.double()


def bulk_copy_ring(ops, draw):
    for cols in 4, 7 * 2048 + 12:
        x, out = draw.input(3, cols), draw.poisoned(3)
        ops.row_squares(x, out, cols, grid=3, block=256)
        yield out, x.double().square().sum(1)


def gather_whole_rows(ops, draw):
    ids, table, position, out = draw.indices(11, 3, 7), draw.input(11, 148), draw.input(7, 148), draw.poisoned(21, 148)
    ops.embed(ids, table, position, out, 21, 7, 37, grid=3, block=256)
    yield out, (table.double()[ids] + position).flatten(0, 1)


def row_in_registers(ops, draw):
    for cols in 5, 333, 512:
        x, weight, bias, out = draw.input(7, cols), draw.weight(cols), draw.input(cols), draw.poisoned(7, cols)
        ops.layer_norm(x, weight, bias, out, 7, cols, 1e-5, grid=2, block=128)
        yield out, F.layer_norm(x.double(), [cols], weight.double(), bias.double())


def register_outer_product(ops, draw):
    a, b, out = draw.input(70, 37), draw.input(131, 37), draw.poisoned(70, 131)
    ops.l1_distances(a, b, out, 70, 131, 37, grid=(2, 3), block=256)
    yield out, (a.double()[:, None] - b).abs().sum(2)


def shared_halo_tile(ops, draw):
    x, weight, out = draw.input(2, 3, 35, 67), draw.weight(3, 1, 5, 5), draw.poisoned(2, 3, 35, 67)
    ops.depthwise(x, weight, out, 3, 35, 67, grid=(6, 2, 3), block=(32, 8))
    yield out, F.conv2d(x.double().cpu(), weight.double().cpu(), padding=2, groups=3)


def sliding_register_window(ops, draw):
    x, weight, out = draw.input(2, 3, 19, 45), draw.weight(3, 1, 3, 3), draw.poisoned(2, 3, 19, 45)
    ops.depthwise(x, weight, out, 3, 19, 45, grid=(6, up(3 * 45, 128)), block=128)
    yield out, F.conv2d(x.double().cpu(), weight.double().cpu(), padding=1, groups=3)


def output_channel_blocking(ops, draw):
    x, weight, bias = draw.input(2, 3, 13, 19), draw.weight(21, 3, 3, 3), draw.input(21)
    out = draw.poisoned(2, 21, 11, 17)
    ops.stem(x, weight, bias, out, 21, 13, 19, grid=(2, 2, 2), block=128)
    yield out, F.conv2d(*(t.double().cpu() for t in (x, weight, bias)))


def resident_recurrent_weights(ops, draw):
    projected, weight, h = draw.input(9, 3, 64), draw.weight(64, 64) / 12, draw.input(3, 64)
    out = draw.poisoned(9, 3, 64)
    ops.rnn(projected, weight, h, out, 9, grid=3, block=64)
    yield out, torch.stack([h := torch.tanh(step + h.double() @ weight.double().T) for step in projected])


def warp_per_row(ops, draw):
    for cols in 5, 333:
        x, out = draw.input(11, cols), draw.poisoned(11, cols)
        x[3] = 0
        ops.normalize(x, out, 11, cols, 1e-12, grid=2, block=256)
        yield out, F.normalize(x.double())


def two_stage_reduction(ops, draw):
    for n in 5, 10007:
        x, y, partial, out = draw.input(n), draw.input(n), draw.poisoned(7, dtype=torch.float64), draw.poisoned()
        ops.partial_sums(x, y, partial, n, grid=7, block=256)
        ops.finish(partial, out, 7, n, grid=1, block=256)
        yield out, F.mse_loss(x.double(), y.double())


def block_scan_with_carry(ops, draw):
    for cols in 3, 2501:
        x, out = draw.input(3, cols), draw.poisoned(3, cols)
        ops.cumsum(x, out, cols, grid=3, block=256)
        yield out, x.double().cumsum(1)


def fewer_registers_more_warps(ops, draw):
    x, out = draw.input(2, 21, 301), draw.poisoned(2, 21, 301)
    ops.channel_rms(x, out, 21, 301, 1e-5, grid=(2, 2), block=256)
    yield out, x / (x.double().square().mean(1, keepdim=True) + 1e-5).sqrt()


def paired_argmax(ops, draw):
    for cols in 5, 333:
        x, out = draw.input(11, cols).clamp_max(draw.scale), draw.poisoned(11, dtype=torch.int64)
        x[0], x[1, 2:4] = -torch.inf, torch.nan
        ops.argmax(x, out, 11, cols, grid=2, block=256)
        yield out, x.cpu().argmax(1)


def private_histogram(ops, draw):
    ids, counts = draw.indices(301, 5003), torch.zeros(301, dtype=torch.int64, device=draw.device)
    ops.bincount(ids, counts, 5003, 301, grid=3, block=256, shared=4 * 301)
    yield counts, ids.cpu().bincount(minlength=301)


def skinny_product_by_warps(ops, draw):
    x, weight, bias, out = draw.input(4, 148), draw.weight(13, 148), draw.input(13), draw.poisoned(4, 13)
    ops.skinny_linear(x, weight, bias, out, 13, 37, grid=4, block=128)
    yield out, x.double() @ weight.double().T + bias


def peel_to_alignment(ops, draw):
    for cols in 1, 6, 333:
        x, out = draw.input(12, cols)[1:], draw.poisoned(11)
        ops.row_l1(x, out, 11, cols, grid=2, block=256)
        yield out, x.double().abs().sum(1)


def interior_fast_path(ops, draw):
    x, out = draw.input(2, 3, 35, 44), draw.poisoned(2, 3, 18, 22)
    ops.average_pool(x, out, 35, 44, 18, 22, grid=(6, 2), block=256)
    yield out, F.avg_pool2d(x.double(), 3, 2, 1, count_include_pad=False)


def wide_base_narrow_offsets(ops, draw):
    x, out = draw.input(3, 23, 37), draw.poisoned(3, 29, 43)
    ops.reflection_pad(x, out, 23, 37, 3, grid=(3, 2), block=256)
    yield out, F.pad(x, [3] * 4, "reflect")


def transposed_valid_taps(ops, draw):
    x, weight, bias, out = draw.input(2, 3, 131), draw.weight(3, 5, 5), draw.input(5), draw.poisoned(2, 5, 264)
    ops.upsample(x, weight, bias, out, 3, 5, 131, 264, grid=(10, 2), block=256)
    yield out, F.conv_transpose1d(*(t.double().cpu() for t in (x, weight, bias)), 2, 1, 1)


def compile_time_shapes(ops, draw):
    x, out = draw.input(3, 37, 45), draw.poisoned(3, 18, 22)
    ops.max_pool(x, out, grid=(3, 2), block=256)
    yield out, F.max_pool2d(x, 3, 2)


def one_exponential_activations(ops, draw):
    x, out = draw.input(2051), draw.poisoned(2051)
    ops.activate(x, out, 2051, grid=3, block=256)
    yield out, F.mish(F.gelu(x.double(), approximate="tanh"))


def paired_half_conversions(ops, draw):
    gate, lift = draw.input(2061).bfloat16(), draw.input(2061).bfloat16()
    out = draw.poisoned(2061, dtype=torch.bfloat16)
    ops.gated(gate, lift, out, 2061, grid=2, block=256)
    yield out, F.silu(gate.double()) * lift


def hoist_channel_constants(ops, draw):
    x, out = draw.input(2, 3, 2101), draw.poisoned(2, 3, 2101)
    parameters = draw.input(3), draw.weight(3).exp(), draw.weight(3), draw.input(3)
    ops.norm_relu(x, *parameters, out, 3, 2101, 1e-5, grid=(6, 2), block=256)
    yield out, F.batch_norm(*(t.double().cpu() for t in (x, *parameters))).relu()


def multiply_shift_division(ops, draw):
    def constants(divisor):
        shift = (divisor - 1).bit_length()
        return 2**32 * (2**shift - divisor) // divisor + 1, shift

    for channels, pixels in (7, 333), (1, 64), (5, 1):
        x, bias, out = draw.input(2, channels, pixels), draw.input(channels), draw.poisoned(2, channels, pixels)
        n = x.numel()
        ops.add_bias(x, bias, out, n, channels, *constants(pixels), *constants(channels), grid=up(n, 1024), block=256)
        yield out, x.double() + bias[:, None]


def static_register_indexing(ops, draw):
    x, out = draw.input(2, 13, 131), draw.poisoned(2, 4, 131)
    ops.top_values(x, out, 13, 131, grid=(2, 2), block=128)
    yield out, x.cpu().topk(4, 1).values


def activation_into_pool(ops, draw):
    y, bias, out = draw.input(2, 3, 35, 45), draw.input(3), draw.poisoned(2, 3, 17, 22)
    ops.activate_and_pool(y, bias, out, 3, 35, 45, grid=(6, 2), block=256)
    yield out, F.max_pool2d(F.hardswish(y.double() + bias[:, None, None]), 2)


def channel_softmax_per_pixel(ops, draw):
    y, bias, out = draw.input(2, 24, 301), draw.weight(24), draw.poisoned(2, 24, 301)
    ops.channel_tail(y, bias, out, 301, 2.0, grid=(2, 2), block=256)
    yield out, torch.tanh(2 * (y.double() + bias[:, None]).softmax(1))


def group_norm_with_neighbours(ops, draw):
    for pixels in 5, 401:
        x, weight, bias = draw.input(2, 6, pixels) + 100 * draw.scale, draw.weight(6), draw.input(6)
        out = draw.poisoned(2, 6, pixels)
        ops.group_norm_silu(x, weight, bias, out, 2, 3, pixels, 1e-5, grid=4, block=512)
        yield out, F.silu(F.group_norm(x.double(), 2, weight.double(), bias.double()))


def _half_product(ops, draw, columns):
    for m, n, k in (70, 75, 136), (1, 3, 8):
        a, b, c = draw.weight(m, k).half(), draw.weight(n, k).half(), draw.poisoned(m, n)
        ops.product(a, b, c, m, n, k, grid=(up(m, 64), up(n, columns)), block=128)
        yield c, a.double() @ b.double().T


def warp_mma_fragments(ops, draw):
    return _half_product(ops, draw, 64)


def warpgroup_mma(ops, draw):
    return _half_product(ops, draw, 32)


def online_softmax(ops, draw):
    for cols in 5, 4501:
        x, out = draw.input(3, cols), draw.poisoned(3, cols)
        x[1, : cols // 2] = -torch.inf
        ops.softmax(x, out, cols, grid=3, block=512)
        yield out, x.double().softmax(1)


def welford_statistics(ops, draw):
    for cols in 5, 4501:
        x, mean, variance = draw.input(3, cols) + 100 * draw.scale, draw.poisoned(3), draw.poisoned(3)
        ops.moments(x, mean, variance, cols, grid=3, block=256)
        yield mean, x.double().mean(1)
        yield variance, x.double().var(1, correction=0)


def last_block_finishes(ops, draw):
    tickets, partial = torch.zeros(1, dtype=torch.int32, device=draw.device), draw.poisoned(7)
    for n in 10007, 5:
        x, out = draw.input(n) + draw.scale, draw.poisoned()
        ops.total(x, partial, tickets, out, n, grid=7, block=256)
        yield out, x.double().sum()


def norm_across_resident_blocks(ops, draw):
    x, out = draw.input(5, 1001), draw.poisoned(5, 1001)
    sums, counts = torch.zeros(5, device=draw.device), torch.zeros(5, dtype=torch.int32, device=draw.device)
    ops.normalize(x, out, sums, counts, 5, 1001, grid=4, block=256)
    yield out, x.double() * x.double().square().mean(1, keepdim=True).rsqrt()


def channels_across_accumulators(ops, draw):
    x, w, out = draw.weight(77, 16).half(), draw.weight(24, 16).half(), draw.poisoned(77)
    ops.least(x, w, out, 77, 24, grid=2, block=128)
    yield out, (x.double() @ w.double().T).amin(1)


def layers_through_a_tile(ops, draw):
    x, out = draw.input(4, 301), draw.poisoned(4, 301)
    expand, taps, project = draw.weight(9, 4), draw.weight(9, 1, 3), draw.weight(4, 9)
    ops.bottleneck(x, expand, taps, project, out, 301, 9, grid=3, block=128)
    hidden = (expand.double() @ x.double()).relu()
    yield out, project.double() @ F.conv1d(hidden, taps.double(), padding=1, groups=9)
