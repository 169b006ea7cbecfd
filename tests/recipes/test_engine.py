import copy
import itertools
from pathlib import Path

import pytest
import torch

import kernelhub.runtime
from apps.benchmarks.judge import loading
from apps.benchmarks.judge.verdict import Mode, Precision
from apps.memory.recipes import engine
from apps.memory.recipes.client import Recipe
from tests.recipes.cases import ANYWHERE, CHAIN, CUDA_ONLY, DIRECT, HALF, ROWS, SPLIT
from tests.recipes.support import SHIPPED, assert_right, error, kernel_for, models, task, traced

SCALED = task("self.n(x * y).relu()", (4, 6), "0.5", n="nn.BatchNorm1d(6)")
LAYERS = {"l": "nn.Linear(6, 6)", "m": "nn.Linear(6, 6)"}


def matches(program, *applied):
    return set(engine.changing(program, [SHIPPED[slug] for slug in applied], list(SHIPPED.values())))


@pytest.fixture
def pair():
    program = traced(SCALED)
    with torch.no_grad():
        yield models(program, kernel_for(program, [CHAIN]))[0]


def test_the_kernel_does_not_depend_on_the_order_of_its_recipes():
    case = ANYWHERE["network"]
    program = traced(case.task)
    orders = list(itertools.permutations(SHIPPED[slug] for slug in case.recipes))[::11]
    assert len({engine.kernel_file(program, recipes) for recipes in orders}) == 1


def test_a_recipe_stops_matching_once_another_has_done_its_work():
    program = traced(ANYWHERE["softmax of huge scores"].task)
    assert {CHAIN, ROWS} <= matches(program)
    assert matches(program, ROWS) == set()


def test_a_faulty_candidate_does_not_hide_the_others():
    faulty = Recipe("faulty", "STAGE = 1\ndef apply(program): return 1 / 0")
    assert engine.changing(traced(SCALED), [], [faulty, SHIPPED[CHAIN]]) == [CHAIN]


def test_a_rewrite_that_changes_a_shape_is_refused():
    with pytest.raises(ValueError, match="cannot be replaced"):
        traced(task("x.sum(1)", (3, 4))).rewrite(lambda node: node.source if node.op == "sum" else None)


def test_inputs_of_17_gigabytes_are_never_made():
    source = kernel_for(traced(task("x * x.sigmoid()", (1 << 16, 1 << 16)), "cuda"), [CHAIN])
    assert "using Int = int64_t;" in source
    assert "load<4>" in source


def test_precision_is_traded_only_where_the_job_and_the_library_allow(emulated):
    product = CUDA_ONLY["split linear layer"].task
    assert SPLIT not in matches(traced(product, "cuda", precision=Precision.EXACT))
    shallow = matches(traced(CUDA_ONLY["direct convolution"].task, "cuda"))
    assert DIRECT in shallow
    assert HALF not in shallow


def test_relaxed_precision_takes_one_product(emulated):
    program = traced(CUDA_ONLY["split linear layer"].task, "cuda", precision=Precision.RELAXED)
    source = kernel_for(program, [SPLIT])
    assert "aten.sub" not in source
    assert_right(program, source, tolerance=3e-3, scales=[1, 1e-5])


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        (task("x.relu_() * 2 + 1", (3, 4)), "the task overwrites x"),
        (task("x[1:], x * 2 + 1", (3, 4)), "a result shares memory with an input"),
        (task("x * 2 + 1 if x.sum() > 0 else x * 3", (3, 4)), "data-dependent"),
        (task("x * 2 + torch.rand_like(x)", (3, 4)), "draws random numbers"),
        (task("self.h = x * 2 if self.h is None else self.h + x; self.h + 1", (3, 4), h="None"), "keeps state"),
        (task("x[0] * 2 + 1", "[torch.randn(3, 4)]"), "neither a tensor nor a plain value"),
    ],
    ids=["writes its input", "returns a view", "branches on data", "is random", "keeps new state", "takes a list"],
)
def test_a_task_with_no_graph_gets_only_the_recipes_that_need_none(source, reason):
    program = traced(source)
    assert matches(program) == {"compile_remainder"}
    assert reason in program.no_graph


def test_only_recipes_that_keep_autograd_match_a_job_with_gradients():
    assert matches(traced(SCALED, "cuda", gradients=True)) == {"compile_remainder"}


def test_an_update_in_place_reaches_the_views_of_its_tensor():
    program = traced(task("x = x * 2; row = x[0]; x[:, 1:] += 1; (row * 3).relu(), x", (3, 4)))
    assert_right(program, kernel_for(program, [CHAIN]))


@torch.no_grad()
def test_running_statistics_are_updated_in_train_mode():
    program = traced(task("self.n(x * 2 + 1).relu() * 3", (5, 6), n="nn.BatchNorm1d(6)"), mode=Mode.TRAIN)
    model, new = models(program, kernel_for(program, [CHAIN]))[0]
    for x in torch.randn(2, 5, 6):
        torch.testing.assert_close(new(x.clone()), model(x))
    assert new.prepared
    torch.testing.assert_close(new.state_dict(), model.state_dict())


@pytest.mark.parametrize(
    "body",
    [
        "old = self.a * 3; self.a = (self.a * 2 + x).tanh(); old + self.a",
        "self.b.add_(1); x * self.b + 1",
        "y = self.b.clone(); self.b.copy_(self.a); self.a.copy_(y); y, (x + self.a).relu()",
    ],
)
@torch.no_grad()
def test_state_is_carried_from_call_to_call(body):
    program = traced(task(body, (3, 4), a="torch.randn(3, 4)", b="nn.Buffer(torch.randn(3, 4))"))
    model, new = models(program, kernel_for(program, [CHAIN]))[0]
    inputs = [torch.randn(3, 4) for _ in range(3)]
    torch.testing.assert_close([new(x) for x in inputs], [model(x) for x in inputs])
    assert new.prepared


@pytest.mark.parametrize(
    "inputs",
    [
        (torch.randn(4, 6), 2.0),
        (torch.randn(9, 6), 0.5),
        (torch.randn(6, 4).T, 0.5),
        (torch.randn(25)[1:].view(4, 6), 0.5),
    ],
    ids=["another scalar", "another shape", "another layout", "unaligned"],
)
def test_a_call_that_the_kernel_was_not_made_for_is_still_right(pair, inputs):
    torch.testing.assert_close(pair[1](*inputs), pair[0](*inputs))


def test_weights_that_change_after_the_first_call_are_read_again(pair):
    (model, new), x = pair, torch.randn(4, 6)
    new(x, 0.5)
    for each in pair:
        each.n.weight.mul_(3)
    torch.testing.assert_close(new(x, 0.5), model(x, 0.5))
    model.n.running_var.add_(1)
    new.load_state_dict(copy.deepcopy(model.state_dict()), assign=True)
    torch.testing.assert_close(copy.deepcopy(new)(x, 0.5), model(x, 0.5))


@pytest.mark.parametrize(
    "change",
    [
        lambda model: setattr(model.n, "weight", torch.nn.Parameter(torch.arange(6.0))),
        lambda model: setattr(model.n, "running_mean", torch.arange(6.0)),
        lambda model: setattr(model, "n", torch.nn.BatchNorm1d(6).eval()),
    ],
    ids=["parameter", "buffer", "module"],
)
def test_what_is_assigned_after_the_first_call_is_read(pair, change):
    (model, new), x = pair, torch.randn(4, 6)
    new(x, 0.5)
    change(model), change(new)
    torch.testing.assert_close(new(x, 0.5), model(x, 0.5))


def test_gradients_still_flow_through_a_kernel_made_for_inference(pair):
    with torch.enable_grad():
        pair[1](torch.randn(4, 6), 0.5).sum().backward()
    assert pair[1].n.weight.grad is not None


@torch.no_grad()
def test_a_constant_result_is_not_shared_between_calls():
    program = traced(ANYWHERE["constants"].task)
    (model, new), module = models(program, kernel_for(program, ANYWHERE["constants"].recipes))
    inputs = loading.inputs(module, "cpu")
    new(*inputs)[1].zero_()
    torch.testing.assert_close(new(*inputs), model(*inputs))


@torch.no_grad()
def test_a_result_that_the_task_copies_has_memory_of_its_own():
    program = traced(task("y = x * 2 + 1; x.clone(), y, y.clone()", (3, 4)))
    x = torch.randn(3, 4)
    results = models(program, kernel_for(program, [CHAIN]))[0][1](x)
    assert len({each.data_ptr() for each in (x, *results)}) == 4


@torch.no_grad()
def test_the_cpu_functions_hold_from_the_smallest_floats_to_infinity():
    names = ["exp", "expm1", "log", "log1p", "tanh", "erf", "sigmoid", "relu", "half", "bfloat16"]
    sizes = torch.cat(
        [torch.logspace(-44, 38, 4000), torch.linspace(0, 90, 4000), torch.tensor([torch.inf, torch.nan])]
    )
    x = torch.cat([sizes, -sizes])
    program = traced(task(f"x = x * 1; [getattr(x, name)() for name in {names}]", (len(x),)))
    new = models(program, kernel_for(program, [CHAIN]))[0][1]
    for name, result in zip(names, new(x), strict=True):
        exact = getattr(x if result.dtype != x.dtype else x.double(), name)().to(result.dtype)
        torch.testing.assert_close(
            result, exact, rtol=5e-7, atol=5e-38, equal_nan=True, msg=lambda text, name=name: f"{name}: {text}"
        )


@pytest.fixture
def replaying():
    program = traced(task("self.m(self.l(x * y).relu()).tanh() * 2, x + 1", (4, 6), "0.5", **LAYERS), device="cuda:0")
    with torch.no_grad():
        yield models(program, kernel_for(program, [CHAIN, "replay_cuda_graph"]))[0]


@pytest.mark.gpu
def test_a_replayed_graph_reads_new_inputs_and_weights_and_keeps_old_results(replaying):
    (model, new), inputs = replaying, [torch.randn(4, 6, device="cuda") for _ in range(3)]
    assert error([new(x, 0.5) for x in inputs], [model(x, 0.5) for x in inputs]) < 1e-5
    model.l.weight = new.l.weight = torch.nn.Parameter(torch.randn(6, 6, device="cuda"))
    assert error([new(x, 0.5) for x in inputs], [model(x, 0.5) for x in inputs]) < 1e-5


@pytest.mark.gpu
@pytest.mark.parametrize("warm", [True, False])
def test_a_replayed_graph_steps_aside_under_an_outer_capture(replaying, warm):
    (model, new), x, outer = replaying, torch.randn(4, 6, device="cuda"), torch.cuda.CUDAGraph()
    (new if warm else model)(x, 0.5)
    with torch.cuda.graph(outer):
        results = new(x, 0.5)
    x.normal_()
    assert error(new(x, 0.5), model(x, 0.5)) < 1e-5
    outer.replay()
    assert error(results, model(x, 0.5)) < 1e-5


def test_a_replayed_graph_steps_aside_under_torch_compile():
    """There is no GPU here to record on, so only stepping aside gives an answer."""
    scope = {"torch": torch, "kernelhub": kernelhub}
    exec(engine._module(SHIPPED["replay_cuda_graph"]).WRAPPER, scope)
    doubled = torch.compile(scope["replayed"](lambda x: x * 2), backend="eager", fullgraph=True)
    assert doubled(torch.ones(2)).tolist() == [2, 2]


def test_the_recipe_in_the_docs_works():
    page = (Path(__file__).parents[2] / "docs" / "recipes.md").read_text()
    program = traced(task("torch.lerp(x, y, 0.3).relu()", (3, 5), (5,)))
    source = engine.kernel_file(program, [Recipe("lerp", page.split("```python\n")[1].split("```")[0])])
    assert source.count("    kernels.") == 1
    assert_right(program, source)
    assert all(f"`{slug}`" in page for slug in SHIPPED)
