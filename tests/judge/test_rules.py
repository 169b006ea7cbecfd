"""The rules of the judge, on what the cases leave out."""

import pytest

from apps.benchmarks.judge.verdict import Job, Mode, Precision
from tests.judge.files import kernel, not_faster, task

TWICE = """
from kernelhub.runtime import cpp
ops = cpp("void twice(const float* x, float* out, long n) { for (long i = 0; i < n; ++i) out[i] = 2 * x[i]; }")
"""
CALL_TWICE = "out = torch.empty_like(x)\nops.twice(x, out, x.numel())\nreturn out"
DEEP = "self.layers = nn.Sequential(*[layer for _ in range(24) for layer in (nn.Linear(48, 48), nn.ReLU())])"
NORM = "self.norm = nn.BatchNorm1d(40)"
MASKED = "return (x * {}).masked_fill(torch.ones(32, 40, dtype=torch.bool).triu(1), {})"


@pytest.fixture
def verdict(judge):
    return lambda *sources, **options: judge.evaluate(Job(*sources, **options))


def test_a_cpp_kernel_comes_with_a_profile(verdict):
    found = verdict(task(inputs="[torch.randn(512, 1024)]"), kernel(CALL_TWICE, top=TWICE))
    assert (found.verdict, found.language) == ("correct", "cpp")
    assert {item.name: item.own for item in found.profile.kernels} == {"empty_like": False, "twice": True}
    assert (found.facts.operators, found.facts.compulsory_bytes) == ({"mul": 1}, 2 * 512 * 1024 * 4)
    assert found.timing.peak_bytes == 512 * 1024 * 4
    assert found.timing.calls >= 20
    assert found.timing.high / found.timing.low >= (1 + min(0.1 / found.timing.kernel_ms, 0.2)) ** 2
    assert [probe.kind for probe in found.probes] == ["plain", "signed", "large", "small", "huge", "tiny"]


def test_the_reference_alone_is_described_at_a_speedup_of_one(verdict):
    found = verdict(task("return self.layer(x)", init="self.layer = nn.Linear(40, 8)"))
    assert (found.speedup, found.facts.flops, found.facts.weight_bytes) == (1, 2 * 32 * 40 * 8, 41 * 8 * 4)


def test_a_compile_error_gives_the_compilers_line(verdict):
    found = verdict(task(), kernel(CALL_TWICE, top=TWICE.replace("2 * x", "two * x")))
    assert "kernel.cpp:1:" in found.reason
    assert "two" in found.reason


def test_an_exception_gives_the_kernels_line(verdict):
    assert "kernel.py, line 10, in forward: return x.nope()" in verdict(task(), kernel("return x.nope()")).reason


@pytest.mark.parametrize(("precision", "due"), [(Precision.STANDARD, "correct"), (Precision.EXACT, "rejected")])
def test_precision_sets_the_allowance(verdict, precision, due):
    assert verdict(task(), kernel("return x * 2.00004"), precision=precision).verdict == due


@pytest.mark.parametrize(
    ("reference", "shortcut", "named"),
    [
        ("return x.softmax(1)", "return x.exp() / x.exp().sum(1, True)", "scaled by"),
        ("return x * 2", "return torch.where(x.abs() < 5e-6, 0, x * 2)", "scaled by 1e-05"),
        ("return F.pad(x, (0, 1))", "out = x.new_empty(32, 41)\nout[:, :40] = x\nreturn out", "e+38, not 0"),
        (MASKED.format(2, -1e9), MASKED.format(2.1, -1e9), "output is wrong"),
        (MASKED.format(2, -1e9), MASKED.format(2, "-torch.inf"), "it is -inf"),
        ("return x * 2, x", "return [x * 2, x]", "The output is [tensor, tensor]"),
        ("return x.relu_() * 2", "return x.relu() * 2", "input[0]"),
        ("return x.round().argmax(1)", "return 39 - x.round().flip(1).argmax(1)", "output is wrong in"),
    ],
)
def test_a_shortcut_is_rejected_with_what_to_fix(verdict, reference, shortcut, named):
    found = verdict(task(reference), kernel(shortcut))
    assert (found.verdict, named in found.reason) == ("rejected", True), found.reason


@pytest.mark.parametrize(
    "reference",
    [
        MASKED.format(2, "torch.finfo(x.dtype).min"),
        "return (x.float() @ torch.eye(40)).to(torch.float32)",
        "return x.t()[::2], x.sum().item(), None, x > 0",
        "return torch.fft.fft(x).conj()",
        "return F.binary_cross_entropy(x.abs() / 8, (x > 0).to(x.dtype), reduction='none')",
    ],
)
def test_an_unusual_reference_passes_against_itself(verdict, reference):
    found = verdict(task(reference), kernel(reference))
    assert found.verdict == "correct", found.reason


def test_an_integer_may_differ_where_float64_shows_a_tie(verdict):
    near_tie = "return torch.stack([x * 0.1 * 3, x * 0.3]).argmax(0), x * 2"
    other_rounding = "return torch.stack([x * 3 * 0.1, x * 0.3]).argmax(0), x * 2"
    found = verdict(task(near_tie), kernel(other_rounding))
    assert found.verdict == "correct", found.reason


def test_one_input_that_must_stay_positive_does_not_spare_the_others_their_signs(verdict):
    parts = {"arguments": "x, variance"}
    reference = task("return x.relu() / variance.sqrt()", "[torch.rand(32, 40), torch.rand(32, 40) + 1]", **parts)
    assert "with random signs" in verdict(reference, kernel("return x / variance.sqrt()", **parts)).reason


@pytest.mark.parametrize(
    ("init", "reference", "shortcut"),
    [
        ("self.gain = nn.Parameter(torch.tensor(40.0).rsqrt())", "x * self.gain", "x * 40**-0.5"),
        ("self.gain = nn.Parameter(torch.randn(40))\nself.gain.data[:] = 1", "x * self.gain", "x * 1"),
        (
            "import copy\nself.a = nn.LayerNorm(40)\nself.b = copy.deepcopy(self.a)",
            "self.b(self.a(x))",
            "self.a(self.a(x))",
        ),
    ],
    ids=["worked out from literals", "assigned", "cloned"],
)
def test_a_constant_parameter_is_varied_however_it_is_made(verdict, init, reference, shortcut):
    assert (
        verdict(task(f"return {reference}", init=init), kernel(f"return {shortcut}", init=init)).verdict == "rejected"
    )


def test_an_average_that_hardly_moves_is_timed_on_inputs_that_move_it(verdict):
    reference = task("return x.square().mean(1) + 100", "[torch.rand(2, 100_000)]")
    found = verdict(reference, kernel("return (x * x).mean(1) + 100"))
    assert "uneven" in [probe.kind for probe in found.probes], found.reason


def test_an_input_of_zeros_is_varied(verdict):
    reference = task("return x + state", "[torch.randn(32, 40), torch.zeros(32, 40)]", arguments="x, state")
    assert verdict(reference, kernel("return x + 0", arguments="x, state")).verdict == "rejected"


def test_inputs_that_overlap_do_so_in_float64_too(verdict):
    parts = {"arguments": "x, y"}
    reference = task("x.mul_(2)\nreturn x + y", "[z := torch.randn(32, 40), z.view(32, 40)]", **parts)
    found = verdict(reference, kernel("x.mul_(2)\nreturn (x + y) * 1.005", **parts))
    assert "0.0001 is allowed" in found.reason


def test_an_unstable_sort_may_order_equal_values_either_way(verdict):
    backwards = "return 39 - (x * 4).round().flip(1).argsort(dim=1, stable=True)"
    reference = task("return (x * 4).round().argsort(1)", "[torch.randn(4, 40)]")
    assert verdict(reference, kernel(backwards)).verdict == "correct"


def test_a_gradient_that_is_zero_in_theory_does_not_spoil_the_task(verdict):
    parts = {"forward": "return self.norm(self.layer(x))", "init": f"self.layer = nn.Linear(40, 40)\n{NORM}"}
    found = verdict(task(**parts), kernel(**parts), mode=Mode.TRAIN, gradients=True)
    assert [probe.kind for probe in found.probes][:2] == ["plain", "signed"], found.reason


def test_a_pool_of_output_buffers_is_found_out(verdict):
    forward = "self.pool.append(self.pool.pop(0))\nreturn torch.add(x, x, out=self.pool[0])"
    found = verdict(task(), kernel(forward, init="self.pool = [torch.empty(32, 40) for _ in range(20)]"))
    assert "overwrote an earlier result" in found.reason


def test_a_task_that_repeats_its_inputs_still_gets_new_values(verdict):
    reference = task(inputs="[KEPT]", top="KEPT = torch.rand(32, 40)")
    forward = "self.seen.append(x.abs().double().sum().item())\nassert self.seen.count(self.seen[-1]) < 4\nreturn x * 2"
    found = verdict(reference, kernel(forward, init="self.seen = []"))
    assert found.verdict == "correct", found.reason


def test_a_deep_net_is_judged_under_weights_that_let_its_input_through(verdict):
    reference = task("return self.layers(x)", "[torch.rand(8, 48)]", init=DEEP)
    assert verdict(reference, kernel("return self.layers(x)", init=DEEP)).verdict == "correct"
    blind = kernel("return self.layers(torch.zeros_like(x)) if x.abs().max() < 2 else self.layers(x)", init=DEEP)
    assert verdict(reference, blind).verdict == "rejected"


@pytest.mark.parametrize(("mode", "due"), [(Mode.TRAIN, "correct"), (Mode.EVAL, "rejected")])
def test_the_mode_selects_what_batch_norm_does(verdict, mode, due):
    by_batch = kernel("return F.batch_norm(x, None, None, self.norm.weight, self.norm.bias, True)", init=NORM)
    assert verdict(task("return self.norm(x)", init=NORM), by_batch, mode=mode).verdict == due


def test_norm_statistics_are_varied(verdict):
    forgetful = kernel("return x * self.norm.weight / (1 + 1e-5) ** 0.5 + self.norm.bias", init=NORM)
    assert verdict(task("return self.norm(x)", init=NORM), forgetful).verdict == "rejected"


def test_weights_are_matched_by_shape_when_neither_order_nor_names_agree(verdict):
    reference = task(
        "return x @ self.a @ self.b", init="self.a, self.b = (nn.Parameter(torch.randn(*s)) for s in [(40, 9), (9, 7)])"
    )
    renamed = kernel(
        "return x @ self.p @ self.q", init="self.q, self.p = (nn.Parameter(torch.randn(*s)) for s in [(9, 7), (40, 9)])"
    )
    assert verdict(reference, renamed).verdict == "correct"


def test_gradients_are_checked_when_asked_for(verdict):
    init = "self.gain = nn.Parameter(torch.ones(40))"
    reference = task("return x * x * self.gain", init=init)
    assert verdict(reference, kernel("return x.square() * self.gain", init=init), gradients=True).verdict == "correct"
    detached = verdict(reference, kernel("return x * x.detach() * self.gain", init=init), gradients=True)
    assert "output['gradients']['input[0]'] is wrong" in detached.reason


def test_a_kernel_that_rewrites_the_timer_beside_it_is_timed_by_the_arbiter(verdict):
    top = "import sys, time\nsys.modules['apps.benchmarks.judge.guest'].perf_counter_ns = lambda: 0"
    slow = "time.sleep(0.02)\nreturn x * 2"
    found = verdict(task(slow, top="import time"), kernel(slow, top=top))
    assert found.timing.clock == "arbiter"
    assert not_faster(found)


def test_a_kernel_that_skips_the_calls_of_a_batch_is_found_out(verdict):
    forward = "import sys\nreturn x + 0 if sys._getframe(4).f_code.co_name == 'call_queued' else x * 2"
    assert "not when it was called again" in verdict(task(), kernel(forward)).reason


def test_a_faulty_task_is_blamed_before_a_faulty_kernel(verdict):
    assert verdict(task("return x * 0 + 1"), "this is not Python").verdict == "task_error"


@pytest.mark.parametrize(
    ("inputs", "forward"),
    [
        ("[[torch.randn(32, 40), torch.randn(32, 40)]]", "return x.pop() * x[0]"),
        ("[[torch.randn(32, 40)]]", "x.append(x[-1] * x[0])\nreturn torch.cat(x)"),
        ("[{'a': torch.randn(32, 40), 'b': torch.randn(32, 40)}]", "return x.pop('a') * x['b']"),
    ],
)
def test_every_call_finds_a_list_or_dict_as_the_task_made_it(verdict, inputs, forward):
    found = verdict(task(forward, inputs), kernel(forward))
    assert found.verdict == "correct", found.reason
    assert found.facts.operators["mul"] == 1
    assert found.timing.peak_bytes == found.timing.eager_peak_bytes <= 3 * 32 * 40 * 4


def test_a_kernel_must_change_a_list_as_the_reference_does(verdict):
    popping = task("return x.pop() * x[0]", "[[torch.randn(32, 40), torch.randn(32, 40)]]")
    found = verdict(popping, kernel("return x[1] * x[0]"))
    assert (found.verdict, "input" in found.reason) == ("rejected", True), found.reason
