"""Tasks with several workloads, and the sizes between them."""

import pytest
import torch

from apps.benchmarks.judge import loading
from apps.memory.recipes import engine
from tests.recipes.cases import CHAIN, ROWS
from tests.recipes.support import SHIPPED, error, models, task, traced

FOLD = "fold_affine_into_weights"
ROTATED = (
    "n = x.shape[0]; h = self.l(self.n(x)).view(n, 2, 8).transpose(0, 1); a, b = h.chunk(2, -1); "
    "h = torch.cat([a * self.t[:n] - b, b * self.t[:n] + a], -1) * torch.arange(n, device=x.device)[:, None].cos(); "
    "F.scaled_dot_product_attention(h, h, h, is_causal=True).transpose(0, 1).reshape(n, 16).relu() + x"
)
LAYERS = {"n": "nn.RMSNorm(16)", "l": "nn.Linear(16, 16)", "t": "nn.Buffer(torch.randn(12, 4))"}


def sized(body, *inputs, sizes=(1, 4, 12), **layers):
    source = task(body, *(f"torch.randn({shape})" for shape in inputs), **layers)
    return source.replace("get_inputs()", "get_inputs(n=4)") + f"WORKLOADS = {[({'n': n}, 1) for n in sizes]}\n"


def built(source, *slugs, language="cpp"):
    program = traced(source, language)
    (model, new), module = models(program, text := engine.kernel_file(program, [SHIPPED[slug] for slug in slugs]))
    return model, new, module, text


@torch.no_grad()
def served(model, new, module, sizes):
    """The sizes that our code takes. It must be right at all of them."""
    taken = []
    for n in sizes:
        inputs = loading.inputs(module, "cpu", axes={"n": n})
        assert error(new(*inputs), model(*inputs)) < 1e-5, f"at {n}"
        forward = new.prepared_for(*inputs)
        taken += [n] * bool(forward and forward.func is not module.Model.forward)
    return taken


def test_our_kernels_serve_every_size_from_the_least_workload_to_the_greatest(emulated):
    model, new, module, _ = built(sized(ROTATED, "n, 16", **LAYERS), CHAIN, ROWS, language="cuda")
    assert served(model, new, module, range(1, 13)) == list(range(1, 13))


def test_workloads_share_their_packed_weights_and_ranges_their_kernels():
    source = sized("(self.l(x) * 3).softmax(1)", "n, 16", l="nn.Linear(16, 16)")
    model, new, module, text = built(source, FOLD, ROWS)
    assert served(model, new, module, range(1, 15)) == list(range(1, 13))
    assert (
        sum(getattr(x, "shape", ()) == (16, 16) for x in vars(new.prepared.packed[torch.device("cpu")]).values()) == 1
    )
    assert (len(module.VARIANTS), text.count("int64_t size")) == (5, 1)


@pytest.mark.parametrize(
    ("body", "taken"),
    [
        ("(x * 2 + 1).relu() if x.shape[0] != 7 else x * 3 - 1", [1, 2, 3, 4, 12]),
        ("(x * 2 + 1).relu() if x.shape[0] % 2 else x * 3 - 1", [1, 4, 12]),
        ("(x * 2 + 1).relu() / x.shape[0] ** 0.5", [1, 4, 12]),
        ("(torch.cat([x, x[:1]]).T * 2 + 1).relu()", [1, 4, 12]),
        ("(x.reshape(8, -1) * 2 + 1).reshape(-1, 8)[0].relu() * 2", [1, 4, 12]),
        ("(x * 2 + 1).relu() * min(x.shape[0], 7)", [1, 4, 12]),
        ("(x * 2 + 1).relu() + torch.ones(x.shape[0] % 2 + 1).sum()", [1, 4, 12]),
        ("(x.T * 2).softmax(1)", list(range(1, 13))),
    ],
    ids=[
        "one size differs",
        "odd sizes differ",
        "a float of the size",
        "size plus one",
        "first row",
        "a capped size",
        "a remainder",
        "along the size",
    ],
)
def test_a_range_is_taken_only_where_one_code_is_right_for_all_of_it(emulated, body, taken):
    assert served(*built(sized(body, "n, 8"), CHAIN, ROWS, language="cuda")[:3], range(1, 13)) == taken


def test_inputs_that_should_share_a_size_and_do_not_go_to_the_reference():
    model, new, module, _ = built(sized("(x + y).relu() * 2", "n, 8", "n, 8"), CHAIN)
    assert served(model, new, module, [7]) == [7]
    with torch.no_grad():
        inputs = torch.randn(7, 8), torch.randn(1, 8)
        torch.testing.assert_close(new(*inputs), model(*inputs))
