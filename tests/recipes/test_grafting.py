"""One task's winner inside another, and the best kernel of each range in one file."""

import ast

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from apps.benchmarks.judge import loading
from apps.benchmarks.judge.verdict import Job, Precision
from apps.memory.recipes import client, engine
from tests.export.conftest import export  # noqa: F401
from tests.recipes.cases import CHAIN
from tests.recipes.support import SHIPPED, error, models, task, traced
from tests.recipes.test_ranges import served, sized

NORM = "nn.RMSNorm(8, eps=1e-6)"
SMALL = sized("s = x + y; self.n(s), s", "n, 8", "n, 8", sizes=(1, 9), n=NORM) + "WIDTH = 8\n"
# It imports its task, has other names than that, and packs when it is built.
WINNER = """
import torch
from task import WIDTH

CALLS = []


class ModelNew(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.ones(WIDTH))
        self.packed = self.gain.detach() * 8**0.5

    def forward(self, a, b):
        assert a.is_contiguous() and b.is_contiguous()
        CALLS.append(len(a))
        s = a + b
        return s * self.packed * (s.square().sum(1, keepdim=True) + 8e-6).rsqrt(), s
"""
GRAFT = client.Recipe("winner", client.graft(Job(SMALL, WINNER)))
TWICE = "r = y + x.T; r2 = self.l(self.first(r)).relu() + r; (self.second(r2) * r2).tanh()"


def calls(module):
    (part,) = [value for name, value in vars(module).items() if name.startswith("PART_")]
    return part.kernel.CALLS


def test_a_winner_is_called_wherever_its_graph_is_on_the_weights_that_are_there():
    program = traced(sized(TWICE, "8, n", "n, 8", first=NORM, second=NORM, l="nn.Linear(8, 8)"))
    (model, new), module = models(program, engine.kernel_file(program, [GRAFT, SHIPPED[CHAIN]]))
    assert served(model, new, module, [1, 3, 4, 7, 12]) == [1, 3, 4, 7, 12]
    assert calls(module) == [1, 1, 3, 3, 4, 4], "it was judged up to 9 rows, and the next range goes beyond"
    with torch.no_grad():
        for each in (model, new):
            each.second.weight.mul_(-2)
    assert served(model, new, module, [4]) == [4]


@pytest.mark.parametrize(
    ("body", "shape", "norm", "options", "found"),
    [
        ("self.n(x * 2 + y)", (5, 8), NORM, {"precision": Precision.RELAXED}, True),
        ("self.n(x * 2 + y)", (5, 8), NORM, {"precision": Precision.EXACT}, False),
        ("self.n(x * 2 + y)", (10, 8), NORM, {}, False),
        ("self.n(x * 2 + y)", (5, 8), "nn.RMSNorm(8, eps=1e-5)", {}, False),
        ("self.n(x - y) + x", (5, 8), NORM, {}, False),
        ("self.n(x + y[0])", (5, 8), NORM, {}, False),
        ("self.n(x.half() + y.half())", (5, 8), NORM + ".half()", {}, False),
        ("F.rms_norm(x + y, [8], y[0], 1e-6)", (5, 8), NORM, {}, False),
    ],
    ids=["same", "stricter", "larger", "constant", "operator", "broadcast", "dtype", "weight from an input"],
)
def test_a_winner_matches_only_what_it_was_judged_on(body, shape, norm, options, found, capsys):
    assert bool(engine.changing(traced(task(body, shape, shape, n=norm), **options), [], [GRAFT])) == found
    assert "failed" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("small", "large"),
    [
        ("(x + y).relu() * 2", "s = (x + y).relu(); s * 2, s"),
        ("x.relu(), x * y", "x * x.relu().tanh()"),
    ],
    ids=["a value inside is needed", "an input needs a result"],
)
def test_a_graph_that_is_tangled_with_the_rest_is_left_alone(small, large, capsys):
    recipe = client.Recipe("tangled", client.graft(Job(task(small, (3,), (3,)), "")))
    assert engine.changing(traced(task(large, (3,), (3,))), [], [recipe]) == []
    assert engine.changing(traced(task(small, (3,), (3,))), [], [recipe]) == ["tangled"]
    assert "failed" not in capsys.readouterr().err


@torch.no_grad()
def test_a_combined_file_gives_each_size_to_the_choice_of_the_nearest_workload():
    program = traced(SMALL)
    (model, new), module = models(program, engine.combined_file(program, [[SHIPPED["generated_row_kernel"]], WINNER]))
    assert served(model, new, module, range(1, 11)) == list(range(1, 10))
    assert calls(module) == list(range(4, 10))
    model.n.weight = new.n.weight = torch.nn.Parameter(torch.randn(8))
    inputs = loading.inputs(module, "cpu", axes={"n": 9})
    assert error(new(*inputs), model(*inputs)) < 1e-5


@torch.no_grad()
def test_a_file_that_holds_a_winner_can_be_exported(export):  # noqa: F811
    source = task("self.n(x * 2 + y).tanh()", (9, 8), (9, 8), n=NORM)
    package, inputs = export(source, engine.kernel_file(traced(source), [GRAFT])), torch.randn(2, 9, 8)
    new = package.ModelNew().eval()
    new.n.weight.normal_()
    torch.testing.assert_close(new(*inputs), new.n(inputs[0] * 2 + inputs[1]).tanh())
    assert calls(package.kernel)[-1:] == [9]


@settings(derandomize=True, database=None, deadline=None)
@given(st.lists(st.sampled_from(["'''", '"""', "'", '"', "\\", "\n", "\r", "\f", "é", "{x}", "#"]), min_size=1))
def test_any_source_survives_being_quoted(pieces):
    assert ast.literal_eval(client.quoted("".join(pieces))) == "".join(pieces)
