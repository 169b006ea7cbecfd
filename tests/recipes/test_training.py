import copy

import pytest
import torch

from apps.benchmarks.judge import loading
from apps.memory.recipes import engine
from tests.recipes.support import SHIPPED, error, floats, kernel_for, models, task, traced

NORM, GATE = "norm_with_backward", "gated_activation_with_backward"
HALF = "torch.randn(70, 3, 40).bfloat16()"
CASES = {
    "a block": (
        task(
            "s = x + y; h = self.up(self.n(s)); g, v = h.chunk(2, -1); s = s + self.down(F.silu(g) * v); self.m(s), s",
            *[(5, 3, 24)] * 2,
            n="nn.RMSNorm(24, 1e-6)",
            m="nn.LayerNorm(24)",
            up="nn.Linear(24, 22)",
            down="nn.Linear(11, 24)",
        ),
        [NORM, GATE],
    ),
    "written out in bfloat16": (
        task(
            "h = (x + y).float(); h = h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + 1e-6); "
            "(1 + self.w) * h.to(x.dtype), F.gelu(x) * y + F.gelu(y, approximate='tanh') * x",
            HALF,
            HALF,
            w="nn.Parameter(torch.randn(40).bfloat16())",
        ),
        [NORM],
    ),
    "the other rules": (
        task(
            "c = x - x.mean(-1, keepdim=True); n = c / ((c * c).mean(-1, keepdim=True) + 1e-5).sqrt(); "
            "F.gelu(n) * y + F.gelu(n, approximate='tanh') - n.tanh().exp() * n.sigmoid() - (-n).relu() ** 3",
            (7, 33),
            (7, 1),
        ),
        [NORM],
    ),
}
RANGED = task("s = x + y; self.n(s), s", "torch.randn(t, 24)", "torch.randn(t, 24)", n="nn.RMSNorm(24)").replace(
    "def get_inputs():", "WORKLOADS = [({'t': 1}, 1), ({'t': 16}, 1), ({'t': 600}, 1)]\n\n\ndef get_inputs(t=1):"
)


def gradients(model, inputs):
    inputs = floats(lambda x: x.detach().requires_grad_(), inputs)
    results = model(*inputs)
    results = results if isinstance(results, tuple) else (results,)
    generator = torch.Generator().manual_seed(0)  # The last gradient arrives expanded, as that of a sum does.
    incoming = [
        torch.randn(x.shape[x is results[-1] :], generator=generator).bfloat16().to(x).expand_as(x) for x in results
    ]
    return *results, *torch.autograd.grad(results, [*inputs, *model.parameters()], incoming)


def assert_trains(program, source, axes=({},), scales=(1, 1e-5, 1e5)):
    (model, new), module = models(program, source)
    for sizes in axes:
        for scale in scales:
            inputs = floats(lambda x, scale=scale: x * scale, loading.inputs(module, program.job.device, axes=sizes))
            got, exact = (
                gradients(new, inputs),
                gradients(copy.deepcopy(model).double(), floats(torch.Tensor.double, inputs)),
            )
            assert got[0].grad_fn.name() == "FusedBackward", sizes
            for ours, theirs, answer in zip(got, gradients(model, inputs), exact, strict=True):
                assert error(ours, answer) <= max(2e-5, 4 * error(theirs, answer)), (sizes, scale)
            with torch.no_grad():  # A step of training.
                for parameter in (*model.parameters(), *new.parameters()):
                    parameter.mul_(1.1)


@pytest.mark.parametrize(("name", "language"), [*((name, "cpp") for name in CASES), ("a block", "cuda")])
def test_gradients_agree_with_float64(name, language, emulated):
    program = traced(CASES[name][0], language, gradients=True)
    assert_trains(program, kernel_for(program, CASES[name][1]))


def test_sizes_between_the_workloads_get_kernels_too(emulated):
    program = traced(RANGED, "cuda", gradients=True)
    assert_trains(program, kernel_for(program, [NORM]), [{"t": t} for t in (1, 2, 13, 16, 333, 600)], [1])


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_gradients_on_a_gpu_agree_with_float64(name):
    program = traced(CASES[name][0], device="cuda:0", gradients=True)
    assert_trains(program, kernel_for(program, CASES[name][1]))


ROUNDS = """
class Rounds(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.round())
    backward = staticmethod(lambda ctx, gradient: gradient)
"""


def test_a_detached_value_passes_no_gradient_and_a_second_derivative_is_refused():
    body = "F.silu(x) * (y + (y.round() - y).detach()) * (x * 2).detach_()"
    program = traced(task(body, (4, 8), (4, 8)), gradients=True)
    assert_trains(program, source := kernel_for(program, [GATE]), scales=[1])
    (_, new), x = models(program, source)[0], torch.randn(4, 8, requires_grad=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(new(x, x + 1).sum(), x, create_graph=True)


@pytest.mark.parametrize("factor", ["Rounds.apply(y)", "torch.no_grad()(torch.exp)(y)"])
def test_a_task_that_steers_autograd_in_ways_that_a_graph_loses_is_left_alone(factor):
    source = task(f"F.silu(x) * {factor}", (4, 8), (4, 8)) + ROUNDS
    assert traced(source).result is not None
    assert engine.changing(traced(source, gradients=True), [], [SHIPPED[GATE]]) == []


def test_they_match_only_where_gradients_are_wanted_and_their_pattern_is():
    both, gated = [SHIPPED[NORM], SHIPPED[GATE]], task("F.gelu(x) * y", (4, 8), (4, 8))
    assert engine.changing(traced(gated, gradients=True), [], both) == [GATE]
    assert engine.changing(traced(gated), [], both) == []
    assert engine.changing(traced(task("F.gelu(x) + y", (4, 8), (4, 8)), gradients=True), [], both) == []
