import copy
import io
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad

from apps.benchmarks.export.wheel import Refused
from kernelhub.runtime.shipped.interface import Span
from kernelhub.runtime.shipped.selftest import Checks
from kernelhub.runtime.shipped.sources import on_current_stream
from tests.export.support import LINEAR, LIVE, PACKS, close, kernel, pair
from tests.judge import files
from tests.recipes.support import task

SAME = "\n\nclass ModelNew(Model):\n    pass\n"
TWICE = """\
from kernelhub.runtime import cpp

ops = cpp("void twice(const float* x, float* y, long n) { for (long i = 0; i < n; ++i) y[i] = 2 * x[i]; }")
"""
UNKEPT, USES_ITS_COPY = "it = nn.Linear(8, 8)", "return 2 * (x @ self.linear.weight.t() + self.b[0])"
CALLS_TWICE = "y = self.linear(x); z = torch.empty_like(y); ops.twice(y, z, y.numel()); return z"


@pytest.fixture(scope="module")
def packing(export):
    return export(LINEAR, PACKS)


@pytest.fixture(autouse=True)
def without_gradients():
    torch._dynamo.reset()
    with torch.no_grad():
        yield


def compiled(model, **options):
    return torch.compile(model, fullgraph=True, backend="aot_eager", **options)


def tangent(model):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(model(forward_ad.make_dual(*torch.ones(2, 5, 8)))).tangent


class Dropout(nn.Tanh):
    """Another layer of the same name."""


def step(model):
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    torch.optim.Adam(model.parameters(), lr=0.5, fused=True).step()


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.linear.weight.mul_(3),
        lambda model: setattr(model.linear.weight, "data", torch.ones(8, 8)),
        lambda model: setattr(model.linear, "weight", nn.Parameter(torch.eye(8))),
        lambda model: model.load_state_dict({"linear.weight": torch.eye(8), "linear.bias": torch.ones(8)}, assign=True),
        lambda model: model.linear.half().float(),
        lambda model: (model.linear.weight.data.neg_(), getattr(model, "refresh", list)()),
        step,
    ],
)
@pytest.mark.parametrize("wrap", [lambda model: model, compiled])
def test_a_kernel_that_packs_in_its_constructor_follows_the_weights(packing, change, wrap):
    (model, reference), x = pair(packing, 8), torch.randn(5, 8)
    call = wrap(model)
    close(call(x), reference(x))
    change(model), change(reference)
    close(call(x), reference(x))


@pytest.mark.parametrize(
    ("reason", "call"),
    [
        ("inputs", lambda model: model(torch.ones(6, 8))),
        ("inputs", lambda model: model(torch.ones(8, 5).t())),
        ("inputs", lambda model: model(torch.ones(41)[1:].view(5, 8))),
        ("inputs", lambda model: torch.vmap(model)(torch.ones(2, 5, 8))),
        ("weights", lambda model: model.double()(torch.ones(5, 8).double())),
        ("device", lambda model: model.to("meta")(torch.ones(5, 8, device="meta")).shape),
        ("gradients", torch.enable_grad()(lambda model: model(torch.ones(5, 8)).grad_fn.name())),
        ("gradients", tangent),
        ("mode", lambda model: (model.drop.train(), torch.manual_seed(0), model(torch.ones(5, 8)))[-1]),
        ("attributes", lambda model: (setattr(model, "scale", 3.0), model(torch.ones(5, 8)))[-1]),
        ("submodules", lambda model: (setattr(model, "drop", nn.Tanh()), model(torch.ones(5, 8)))[-1]),
        ("submodules", lambda model: (setattr(model, "drop", Dropout()), model(torch.ones(5, 8)))[-1]),
        ("hooks", lambda model: (setattr(model.drop, "forward", torch.neg), model(torch.ones(5, 8)))[-1]),
        ("hooks", lambda model: (model.drop.register_forward_hook(lambda *x: -x[2]), model(torch.ones(5, 8)))[-1]),
        ("hooks", lambda model: (model.drop.register_forward_pre_hook(lambda _, x: -x[0]), model(torch.ones(5, 8)))[1]),
        ("autocast or jit tracing", torch.autocast("cpu")(lambda model: model(torch.ones(5, 8)))),
    ],
)
def test_any_other_call_is_counted_and_goes_to_the_reference_unless_strict(packing, reason, call):
    (model, reference), (strict, _) = pair(packing, 8), pair(packing, 8)
    model(torch.ones(5, 8)), strict(torch.ones(5, 8))
    model.strict = False
    packing.fallbacks.clear()
    got, expected = call(model), call(reference)
    assert torch.equal(got, expected) if isinstance(got, torch.Tensor) else got == expected
    assert packing.fallbacks == {reason: 1}
    with pytest.raises(packing.Unvalidated, match=reason):
        call(strict)


@pytest.fixture(scope="module")
def configured(export):
    layers = {"act": "F.relu", "top": "3", "_low": "-1", "order": "[1, 0]", "a": "nn.Linear(4, 4)", "b": "self.a"}
    layers["config"] = "__import__('types').SimpleNamespace(gain=2.0)"
    body = "self.act(self.b(self.a(x))).clamp(self._low, self.top)[self.order] * self.config.gain + self.shift"
    source = task(body, (2, 4), **layers).replace("    def __init__", "    shift = 1\n\n    def __init__")
    return export(source, source + SAME)


@pytest.mark.parametrize(
    ("name", "value"),
    [("act", torch.tanh), ("top", 0), ("_low", 2), ("order", [0, 1]), ("config.gain", 3.0), ("shift", 2)],
)
@pytest.mark.parametrize("wrap", [lambda model: model, compiled])
def test_an_attribute_of_any_kind_that_is_edited_after_a_call_is_noticed(configured, name, value, wrap):
    (model, reference), x = pair(configured), torch.randn(2, 4)
    close((call := wrap(model))(x), reference(x))
    model.strict = False
    configured.fallbacks.clear()
    for each in (model, reference):
        setattr(each.config if "." in name else each, name.rpartition(".")[2], value)
    close(call(x), reference(x))
    assert configured.fallbacks == {"attributes": 1}


def test_parameters_that_the_reference_ties_must_stay_tied(export):
    source = task("self.b(self.a(x))", (2, 4), a="nn.Linear(4, 4)", b="nn.Linear(4, 4); self.b.weight = self.a.weight")
    relies = "\nclass ModelNew(Model):\n    def forward(self, x): return self.a(x) @ self.a.weight.T + self.b.bias\n"
    (model, reference), x = pair(package := export(source, source + relies)), torch.randn(2, 4)
    close(model(x), reference(x))
    model.b.weight = nn.Parameter(model.a.weight.clone())
    close(model(x), reference(x))
    model.b.weight.neg_()
    with pytest.raises(package.Unvalidated, match=r"b\.weight is no longer tied to a\.weight"):
        model(x)


def test_threads_take_turns_with_a_kernel_that_keeps_a_buffer(export):
    keeps = "ROOM.copy_(self.linear(x)); time.sleep(0.001); return ROOM * 2"
    package = export(LINEAR, "import time, torch\nROOM = torch.empty(5, 8)\n" + kernel("", keeps))
    calls = [(*both, torch.randn(5, 8)) for both in [pair(package, 8), pair(package, 8)] * 6]
    with ThreadPoolExecutor(4) as pool:
        got = list(pool.map(torch.no_grad()(lambda call: call[0](call[2])), calls))
    close(got, [reference(x) for _, reference, x in calls])


def test_torch_export_sees_the_operator(packing):
    (model, reference), x = pair(packing, 8), torch.randn(5, 8)
    program = torch.export.export(model, (x,))
    assert packing.operator in [node.target for node in program.graph.nodes]
    close(program.module()(x), reference(x))


def test_other_constructor_arguments_go_to_the_reference(packing):
    x = torch.randn(5, 8)
    assert packing.ModelNew(width=8, scale=2.0)._is_as_judged
    model, reference = pair(packing, 8, 5.0)
    with pytest.raises(packing.Unvalidated, match="constructor arguments"):
        model(x)
    model.strict = False
    close(model(x=x), reference(x))


def test_a_compiled_model_counts_each_call_that_falls_back(packing):
    model, reference = pair(packing, 8)
    model.strict, call = False, compiled(model, dynamic=True)
    packing.fallbacks.clear()
    for rows in (5, 6, 7, 5):
        close(call(x := torch.randn(rows, 8)), reference(x))
    with torch.enable_grad():
        for _ in range(3):
            call(x).sum().backward()
    assert packing.fallbacks == {"inputs": 2, "gradients": 3}
    close(model.linear.bias.grad, torch.full([8], 30.0))


def test_copies_and_pickles_have_weights_of_their_own(packing):
    (model, reference), x, file = pair(packing, 8), torch.randn(5, 8), io.BytesIO()
    model(x)
    torch.save(model, file)
    twins = [copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)]
    twins.append(copy.copy(model))
    twins[-1]._modules = copy.deepcopy(model._modules)
    model.linear.weight.zero_()
    model(x)
    for twin in reversed(twins):
        close(twin(x), reference(x))
    assert model.state_dict().keys() == reference.state_dict().keys()


def test_binding_draws_none_of_the_callers_random_numbers_and_works_in_inference_mode(packing):
    with torch.inference_mode():
        (model, reference), x, state = pair(packing, 8), torch.ones(5, 8), torch.get_rng_state()
        close(model(x), reference(x))
        assert torch.equal(state, torch.get_rng_state())
        reference.linear.weight.neg_()
        model.load_state_dict(reference.state_dict())
        close(model(x), reference(x))


@pytest.mark.parametrize(
    ("source", "packs"),
    [
        (LIVE, False),
        (kernel("", "return 2 * self.other(x)", "self.other = nn.Linear(width, width)"), False),
        (kernel("self.w, self.b = 2 * it.weight, 2 * it.bias", "return x @ self.w.t() + self.b", UNKEPT), True),
        (kernel("self.b = []", "self.b = self.b or [self.linear.bias + 0]; " + USES_ITS_COPY), True),
    ],
)
def test_weights_are_found_under_any_name_and_packing_is_noticed(export, source, packs):
    package = export(LINEAR, source)
    (model, reference), x = pair(package, 8), torch.randn(5, 8)
    close(model(x), reference(x))
    assert package.ModelNew._package.interface.packs == packs


def test_a_kernel_that_cannot_be_rebound_is_refused(export):
    folds = kernel("self.linear.weight.data *= 2; self.linear.bias.data *= 2", "return self.linear(x)")
    with pytest.raises(Refused, match="cannot be rebound"):
        export(LINEAR, folds)


@pytest.mark.parametrize("change", ["x.pop()", "x.append(x[0])", "x[0] = x[0] * 2", "x.reverse()"])
def test_a_reference_that_changes_a_list_among_its_inputs_is_refused(export, change):
    forward = f"{change}\nreturn x[0] * 2"
    with pytest.raises(Refused, match="changes a list or dict"):
        export(files.task(forward, "[[torch.randn(4), torch.randn(4)]]"), files.kernel(forward))


def test_a_reference_that_replaces_a_buffer_is_refused(export):
    source = task("self.m = 0.9 * self.m + x; x * 2", (4,), m="nn.Buffer(torch.zeros(4))")
    with pytest.raises(Refused, match="assigns a new tensor to `m`"):
        export(source, source + SAME)


def test_a_buffer_that_the_kernel_takes_for_granted_is_guarded(export):
    source = task("x * self.s", (4,)).replace(
        "__init__()\n", "__init__()\n        self.s = nn.Buffer(torch.full([1], 3.0))"
    )
    package = export(source, "import torch\nclass ModelNew(torch.nn.Module):\n    def forward(self, x): return 3 * x")
    model, _ = pair(package)
    close(model(torch.ones(4)), torch.full([4], 3.0))
    model.s.fill_(4)
    with pytest.raises(package.Unvalidated, match="s no longer has the values"):
        model(torch.ones(4))


def test_a_number_that_the_task_draws_is_valid_within_its_range(export):
    source = task("x * y", (4,), "1 + torch.rand(()).item()")
    model, _ = pair(package := export(source, source + SAME))
    close(model(torch.ones(4), 1.5), torch.full([4], 1.5))
    with pytest.raises(package.Unvalidated, match="inputs"):
        model(torch.ones(4), 2.5)


def test_two_packages_with_the_same_source_live_side_by_side(export):
    first, second = (export(LINEAR, TWICE + kernel(note, CALLS_TWICE)) for note in ("# One", "# Another"))
    assert first.operator.namespace != second.operator.namespace
    for model, reference in (pair(first, 8), pair(second, 8)):
        close(compiled(model)(x := torch.randn(5, 8)), reference(x))


def test_the_operator_declares_exactly_what_the_reference_writes(export):
    source = task("y.add_(x); {'sum': y, 'normed': self.n(y) * z}", (6, 4), (6, 4), "3", n="nn.BatchNorm1d(4)")
    package = export(source, source + SAME, mode="train")
    assert [item.name for item in package.operator._schema.arguments if item.is_write] == ["a1", "state"]
    checks = Checks(package)
    checks.opcheck()
    checks.compile("aot_eager")
    with pytest.raises(package.Unvalidated, match="shares memory"):
        checks.model(x := torch.ones(6, 4), x, 3)


def test_a_kernel_with_a_backward_pass_trains_eagerly_and_compiled_in_either_mode(export):
    source = task("self.l(x).tanh(), x + y", (5, 8), (5, 8), l="nn.Linear(8, 8)")
    with torch.enable_grad():
        package = export(source, source + SAME, gradients=True)
        checks = Checks(package)
        checks.model.train()
        checks.numerics(), checks.opcheck(), checks.compile("aot_eager")
    assert not package.fallbacks


@pytest.mark.parametrize(
    ("numbers", "axes"),
    [([4, 9], {"b": 4, "n": 8}), ([16, 129], {"b": 16, "n": 128}), ([8, 33], {"b": 8, "n": 32})]
    + [(numbers, None) for numbers in ([4, 129], [17, 137], [8, 34], [8])],
)
def test_sizes_between_two_workloads_are_those_that_the_judge_could_draw(numbers, axes):
    span = Span({"b": 4, "n": 8}, {"b": 16, "n": 128}, {}, {"b": 1, "n": 8}, {"b": (0, 1, 0), "n": (1, 1, 1)})
    assert span.locate(numbers) == axes


@pytest.mark.parametrize(
    ("launch", "expected"),
    [
        ("dim3(a, b), 256", "dim3(a, b), 256, 0, c10::cuda::getCurrentCUDAStream()"),
        ("g, b, n * 4, 0", "g, b, n * 4, c10::cuda::getCurrentCUDAStream()"),
        ("g, b, 0, mine", "g, b, 0, mine"),
    ],
)
def test_an_extensions_launches_move_to_the_current_stream(launch, expected):
    assert on_current_stream(f"k<float><<<{launch}>>>(x);") == f"k<float><<<{expected}>>>(x);"
