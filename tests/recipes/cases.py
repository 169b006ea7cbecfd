"""Small tasks of awkward shapes, each with the recipes that it is for and the launches that it should take."""

from typing import NamedTuple

from tests.recipes.support import task

CHAIN, ROWS, POOL = "generated_elementwise_kernel", "generated_row_kernel", "generated_pooling_kernel"
SPLIT, HALF, LAST = "three_product_split", "guarded_half_convolution", "channels_last_network"
DIRECT, DEPTHWISE, SCAN = "direct_convolution", "windowed_depthwise", "generated_scan_kernel"
FOLD, AVERAGE, RECURRENCE = "fold_affine_into_weights", "reduce_before_linear_map", "cluster_recurrence"

PATCHES = "convolve_on_warpgroups"


class Case(NamedTuple):
    task: str
    recipes: list[str]
    launches: int | None = None
    tolerance: float = 1e-5


ANYWHERE = {
    "every activation": Case(
        task(
            "x = x + 0; tuple(torch.cat([f(x) for f in group]) for group in ["
            "(F.gelu, F.mish, F.silu, F.softplus), (F.elu, F.selu, F.hardswish, F.hardsigmoid),"
            "(torch.tanh, torch.erf, F.logsigmoid, F.leaky_relu), (torch.sign, F.relu6, F.hardtanh, torch.sigmoid)])",
            (3, 37),
        ),
        [CHAIN],
    ),
    "broadcasts, slices and a transpose": Case(
        task("torch.where(y > 0, x.transpose(1, 2)[:, 1::2] * z, 2 - y).clamp(max=1)", (3, 7, 11), (5, 1), (3, 1, 7)),
        [CHAIN],
        1,
    ),
    "unequal pieces joined": Case(
        task("torch.cat([x[:, 3:] * 2, -y, x[:, :3]], 1).relu()", (5, 12), (5, 4)), [CHAIN], 1
    ),
    "updates in place": Case(task("x = x * 3; x += y; x.relu_(); x", (4, 33), (4, 33)), [CHAIN], 1),
    "bfloat16 norm": Case(
        task("F.layer_norm(x + y, (264,))", *["torch.randn(5, 264).bfloat16()"] * 2), [ROWS], 1, tolerance=4e-3
    ),
    "bfloat16 norm with no epsilon given": Case(
        task("F.rms_norm(x, (40,))", "torch.randn(5, 40).bfloat16() / 50"), [ROWS], 1, tolerance=4e-3
    ),
    "residual and its norm": Case(
        task("x = x + y; self.n(x), x", (7, 1031), (7, 1031), n="nn.RMSNorm(1031, 1e-6)"), [ROWS], 1
    ),
    "norm of values far from zero": Case(
        task("self.n(x)", "torch.randn(3, 5, 40) + 300", n="nn.LayerNorm(40)"), [ROWS], 1
    ),
    "group norm": Case(task("F.silu(self.n(x))", (2, 6, 5, 7), n="nn.GroupNorm(3, 6)"), [ROWS], 1),
    "masked softmax over channels": Case(
        task("x.masked_fill(y > 1, -torch.inf).softmax(1).max(-1)[0]", (2, 9, 3, 5), (9, 1, 5)), [ROWS]
    ),
    "softmax of huge scores": Case(task("(x * y * 0.37).softmax(-1)", (5, 48), (5, 48)), [ROWS], 1),
    "reductions apart": Case(task("x.var((0, 2)) + x.amin((0, 2)) + x.logsumexp((0, 2))", (5, 3, 7)), [ROWS]),
    "loss of widened logits": Case(
        task("F.cross_entropy(x.float(), y)", "torch.randn(5, 40).bfloat16()", "torch.randint(40, (5,))"), [ROWS]
    ),
    "distances": Case(
        task(
            "F.triplet_margin_loss(x, y, z, swap=True, margin=3), F.pairwise_distance(x, y), F.cosine_similarity(x, z)",
            *[(5, 37)] * 3,
        ),
        [ROWS],
    ),
    "sum of a written-out layer": Case(
        task("(x @ self.a.weight.T / 2).sum(1)", (5, 19), a="nn.Linear(19, 7)"), [AVERAGE], 1
    ),
    "sum of a layer with a bias for each row": Case(
        task(
            "F.linear(x, self.a.weight, self.b.weight).sum(-1), self.a(x).sum(-1)",
            (5, 19),
            a="nn.Linear(19, 14)",
            b="nn.Linear(14, 5)",
        ),
        [AVERAGE],
    ),
    "pooled features": Case(
        task("F.avg_pool1d(self.a(x).unsqueeze(1), 3, 2, 1).squeeze(1).tanh()", (5, 19), a="nn.Linear(19, 14)"),
        [AVERAGE],
    ),
    "one long sum": Case(task("x / x.norm(), F.mse_loss(x, y), x.std()", (17, 2000), (17, 2000)), [ROWS]),
    "long softmax with pieces masked": Case(
        task(
            "x = x.masked_fill(y > 0, -torch.inf); x.softmax(1), x.logsumexp(1)",
            (2, 40000),
            "torch.arange(40000.0) - 9",
        ),
        [ROWS],
    ),
    "long columns": Case(task("x.var(0), x.amax(0)", (6000, 12)), [ROWS]),
    "losses": Case(
        task(
            "F.cross_entropy(x, y, ignore_index=2), F.huber_loss(x, z), F.kl_div(x, z.relu(), reduction='sum')",
            (9, 13),
            "torch.arange(9)",
            (9, 13),
        ),
        [ROWS],
    ),
    "losses of pixels": Case(
        task(
            "F.cross_entropy(x, y, label_smoothing=0.2, ignore_index=1), F.binary_cross_entropy_with_logits(x, z, z)",
            (2, 5, 3, 7),
            "torch.randint(5, (2, 3, 7))",
            "torch.rand(2, 5, 3, 7)",
        ),
        [ROWS],
    ),
    "pooling with padding": Case(
        task("F.max_pool2d(-x.abs(), 3, 2, 1, ceil_mode=True) + 1, F.avg_pool2d(x + 1, (2, 3), 1, 1)", (2, 3, 10, 13)),
        [POOL],
        2,
    ),
    "dilated pooling": Case(task("F.max_pool1d(x, 4, 1, 2, 3)", (2, 6, 41)), [POOL], 1),
    "depthwise": Case(
        task("self.c(x.sigmoid()).relu()", (2, 6, 13, 9), c="nn.Conv2d(6, 6, (3, 5), (2, 1), 2, groups=6)"),
        [DEPTHWISE],
        1,
    ),
    "network": Case(
        task(
            "x = self.a(x).relu(); x = F.max_pool2d(self.n(self.b(x)) + x, 2); self.d(x).mean((2, 3)), x",
            (2, 16, 10, 6),
            a="nn.Conv2d(16, 24, 3, padding='same')",
            b="nn.Conv2d(24, 24, 1, bias=False)",
            n="nn.BatchNorm2d(24)",
            d="nn.Conv2d(24, 24, 3, padding=1, groups=24)",
        ),
        [POOL, DEPTHWISE, LAST, ROWS],
    ),
    "folding": Case(
        task(
            "self.n(self.c(x) * 3 - self.s)",
            (2, 4, 5),
            c="nn.ConvTranspose1d(4, 6, 3, groups=2)",
            n="nn.BatchNorm1d(6)",
            s="nn.Parameter(torch.randn(6, 1))",
        ),
        [FOLD],
        0,
    ),
    "mean of a transposed convolution": Case(
        task(
            "F.adaptive_avg_pool2d(self.c(x) * 2, 1)",
            (2, 3, 7, 9),
            c="nn.ConvTranspose2d(3, 5, 3, 2, 2, 1, dilation=2)",
        ),
        [AVERAGE],
    ),
    "sum along one side of a convolution": Case(
        task("self.c(x).sum(2, keepdim=True)", (2, 3, 15, 9), c="nn.Conv2d(3, 5, (3, 2), 2, 1)"), [AVERAGE]
    ),
    "pooled convolution": Case(
        task("F.avg_pool2d(self.c(x), (3, 2))", (2, 3, 17, 12), c="nn.Conv2d(3, 4, 3, (2, 1), 1)"), [AVERAGE]
    ),
    "pooled transposed convolution": Case(
        task("F.avg_pool2d(self.c(x), 2)", (2, 3, 7, 6), c="nn.ConvTranspose2d(3, 4, (3, 4), 2, 1)"), [AVERAGE]
    ),
    "pooled pointwise convolution": Case(
        task("F.avg_pool2d(self.c(x), 2)", (2, 3, 7, 6), c="nn.Conv2d(3, 4, 1)"), [AVERAGE]
    ),
    "sum of a linear layer": Case(task("(self.l(x) / 2).sum(-1)", (3, 2, 17), l="nn.Linear(17, 9)"), [AVERAGE]),
    "attention": Case(
        task(
            "m = torch.ones(7, 7, device=x.device).triu(1) > 0; "
            "(x @ y.mT / 3).masked_fill(m, -torch.inf).softmax(-1) @ z",
            *[(2, 7, 8)] * 3,
        ),
        ["call_fused_attention"],
    ),
    "attention by einsum, with a mask that hides a whole row": Case(
        task(
            "s = torch.einsum('bqhd,bkhd->bhqk', x, y).masked_fill(z, -torch.inf); "
            "torch.einsum('bhqk,bkhd->bqhd', s.softmax(-1), y)",
            (2, 5, 3, 8),
            (2, 7, 3, 8),
            "torch.ones(5, 7).triu() > 0",
        ),
        ["call_fused_attention"],
    ),
    "attention with padding and a causal mask of different depths": Case(
        task(
            "m = torch.full((6, 6), -torch.inf, device=x.device).triu(1) + z * -3.4e38; (x @ y.mT + m).softmax(-1) @ y",
            (2, 6, 8),
            (2, 6, 8),
            "torch.arange(6) < 2",
        ),
        ["call_fused_attention"],
    ),
    "attention with a widened softmax and an added mask": Case(
        task(
            "F.softmax(x @ y.mT / 4 + z, -1, dtype=torch.float32).to(x.dtype) @ y",
            *["torch.randn(2, 3, 9, 16).bfloat16().clamp(-1, 1)"] * 2,
            "torch.randn(2, 1, 1, 9).bfloat16()",
        ),
        ["call_fused_attention"],
        tolerance=2e-2,
    ),
    "attention with shared heads": Case(
        task(
            "y, z = y.repeat_interleave(2, 0), z.repeat_interleave(2, 0); "
            "m = ~torch.ones(9, 9, device=x.device).tril(1).bool(); s = x @ y.mT / 4; "
            "s.masked_fill(m, -torch.inf).softmax(-1) @ z + (x @ y.mT / 4).softmax(-1) @ z",
            *[f"torch.randn({heads}, 9, 16).bfloat16().clamp(-1, 1)" for heads in (4, 2, 2)],
        ),
        ["call_fused_attention"],
        tolerance=2e-2,
    ),
    "layers side by side": Case(
        task(
            "F.silu(self.a(x)) * self.b(x), self.c(x)",
            (2, 3, 24),
            a="nn.Linear(24, 16)",
            b="nn.Linear(24, 16, False)",
            c="nn.Linear(24, 8)",
        ),
        ["join_sibling_layers", CHAIN],
    ),
    "constants": Case(
        task("x @ self.w.exp(), self.w * torch.tensor(2.0)", (3, 4), w="nn.Parameter(torch.randn(4, 5))"),
        ["precompute_from_weights"],
        0,
    ),
}

CUDA_ONLY = {
    "split linear layer": Case(task("self.l(x).relu()", (3, 5, 110), l="nn.Linear(110, 91)"), [SPLIT]),
    "split layer of many rows": Case(task("self.l(x.T)", (20, 170), l="nn.Linear(20, 9)"), [SPLIT], tolerance=4e-5),
    "split product of transposes": Case(task("x.T @ y.T", (8301, 13), (5, 8301)), [SPLIT], tolerance=4e-5),
    "split einsum": Case(
        task("torch.einsum('abik,kbj->jbai', x, y)", (2, 3, 5, 9), (9, 3, 7)), [SPLIT], tolerance=4e-5
    ),
    "split attention": Case(
        task("F.scaled_dot_product_attention(x, y, z)", *[(2, 1, 5, 264)] * 3), [SPLIT], tolerance=4e-5
    ),
    "half convolution and a norm": Case(
        task("self.n(self.c(x).relu())", (2, 16, 34, 34), c="nn.ConvTranspose2d(16, 32, 3)", n="nn.GroupNorm(4, 32)"),
        [HALF, ROWS],
        tolerance=8e-3,
    ),
    "half convolutions in a row": Case(
        task(
            "F.normalize(self.b(F.max_pool1d(self.a(x), 2)))",
            (3, 32, 77),
            a="nn.Conv1d(32, 32, 3, groups=2)",
            b="nn.Conv1d(32, 24, 1)",
        ),
        [POOL, HALF, ROWS],
        tolerance=8e-3,
    ),
    "half first layer": Case(
        task("self.c(x)", (2, 3, 23, 18), c="nn.Conv2d(3, 8, (7, 4), (4, 3), 2)"), [HALF], tolerance=8e-3
    ),
    "direct convolution": Case(
        task(
            "F.hardswish(self.c(x.abs())) + y",
            (2, 6, 13, 11),
            (1, 10, 1, 1),
            c="nn.Conv2d(6, 10, (3, 2), (2, 1), 1, (1, 2), 2)",
        ),
        [DIRECT],
        1,
    ),
    "direct convolutions joined": Case(
        task(
            "x = self.a(x); torch.cat([self.b(x).relu(), x.tanh()], 1)",
            (3, 2, 50),
            a="nn.Conv1d(2, 7, 5)",
            b="nn.Conv1d(7, 7, 1)",
        ),
        [DIRECT],
    ),
    "direct transposed convolution": Case(
        task(
            "F.max_pool3d(self.c(x), 2).softmax(1)", (2, 3, 3, 5, 4), c="nn.ConvTranspose3d(3, 4, 3, 2, 1, (1, 0, 1))"
        ),
        [DIRECT, POOL, ROWS],
    ),
    "direct convolutions side by side": Case(
        task(
            "torch.cat([self.a(x).relu(), self.b(x)], 1)",
            (2, 3, 9, 5),
            a="nn.Conv2d(3, 4, 1)",
            b="nn.Conv2d(3, 6, 3, 1, 1)",
        ),
        [DIRECT],
        2,
    ),
    "patches of a padded image": Case(
        task(
            "self.c(x.abs()).relu() + y", (2, 19, 9, 37), (1, 70, 9, 1), c="nn.Conv2d(19, 70, (3, 2), padding=(1, 2))"
        ),
        [PATCHES],
        1,
        8e-3,
    ),
    "precise patches with a stride": Case(
        task("self.c(x)", (1, 6, 13, 31), c="nn.Conv2d(6, 10, (3, 4), (2, 1), 1, (1, 2), 2)"), [PATCHES], 1
    ),
    "patches of a first layer": Case(
        task("self.c(x)", (2, 3, 23, 18), c="nn.Conv2d(3, 8, (7, 4), (4, 3), 2)"), [PATCHES], 1, 8e-3
    ),
    "precise patches of a transposed volume": Case(
        task("self.c(x)", (1, 4, 5, 3, 6), c="nn.ConvTranspose3d(4, 6, 3, 2, 1, (1, 0, 1), 2, dilation=(1, 2, 1))"),
        [PATCHES],
        1,
    ),
    "patches of a sparse transposed line": Case(
        task("self.c(x)", (2, 16, 70), c="nn.ConvTranspose1d(16, 9, 3, 5, 1, dilation=2, bias=False)"),
        [PATCHES],
        1,
        8e-3,
    ),
    "patches in bfloat16 and their softmax": Case(
        task("self.c(x).log_softmax(1)", "torch.randn(1, 3, 6, 9).bfloat16()", c="nn.Conv2d(3, 8, 3).bfloat16()"),
        [PATCHES, ROWS],
        2,
        2e-2,
    ),
    "lstm": Case(
        task("self.r(x, (y, z))", (3, 4, 5), (2, 3, 32), (2, 3, 32), r="nn.LSTM(5, 32, 2, batch_first=True)"),
        [RECURRENCE],
    ),
    "gru in both directions": Case(
        task("self.r(x)", (3, 9, 6), r="nn.GRU(6, 64, 2, bidirectional=True)"), [RECURRENCE]
    ),
    "masked scan": Case(task("(x * y).cumsum(1) / 2", (3, 4404), "torch.rand(3, 4404) > 0.5"), [SCAN], 1),
    "exclusive scan": Case(
        task("torch.cat([torch.zeros_like(x[:, :1]), x[:, :-1].cumsum(1)], 1)", (3, 1100)), [SCAN], 1
    ),
    "backward scan": Case(task("x.flip(1).cumsum(1).flip(1), x.sigmoid().cumprod(-1)", (2, 46)), [SCAN], 2),
}
