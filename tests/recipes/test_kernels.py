import pytest
import torch

from apps.memory.recipes import linear_maps
from tests.recipes.cases import ANYWHERE, CUDA_ONLY, DIRECT, ROWS
from tests.recipes.support import assert_right, deep_or_strided, kernel_for, models, task, traced

ON_A_GPU = ANYWHERE | CUDA_ONLY


def check(case, program):
    source = kernel_for(program, case.recipes)
    assert case.launches in (None, source.count("    kernels."))
    assert_right(program, source, case.tolerance)


@pytest.mark.parametrize("name", ANYWHERE)
def test_a_cpp_kernel_agrees_with_float64(name):
    check(ANYWHERE[name], traced(ANYWHERE[name].task))


@pytest.mark.parametrize("name", ON_A_GPU)
def test_an_emulated_cuda_kernel_agrees_with_float64(name, emulated):
    check(ON_A_GPU[name], traced(ON_A_GPU[name].task, "cuda"))


@pytest.mark.parametrize("length", [40, 40000], ids=["whole", "in pieces"])
@pytest.mark.parametrize("language", ["cpp", "cuda"])
@torch.no_grad()
def test_a_row_that_has_overflowed_shows_it_as_in_pytorch(language, length, request):
    if language == "cuda":
        request.getfixturevalue("emulated")
    body = "x.softmax(1), x.log_softmax(1), x.logsumexp(1), F.cross_entropy(x, y, reduction='none')"
    program = traced(task(body, (6, length), "torch.arange(6)"), language)
    (model, new), _ = models(program, kernel_for(program, [ROWS]))
    x = torch.randn(6, length)
    x[0, 9], x[1, 1], x[2, 9], x[3], x[4, -1] = torch.inf, torch.inf, torch.nan, -torch.inf, torch.nan
    x[4, 0] = torch.inf
    torch.testing.assert_close(new(x, torch.arange(6)), model(x, torch.arange(6)), equal_nan=True)
    assert new.prepared


@pytest.mark.gpu
@pytest.mark.parametrize("name", ON_A_GPU)
def test_a_cuda_kernel_agrees_with_float64(name, any_size, monkeypatch):
    monkeypatch.setattr(linear_maps, "_drops_low_bits", deep_or_strided)
    case = ON_A_GPU[name]
    coarse = "Conv" in case.task and DIRECT not in case.recipes  # cuDNN may round either side to TF32.
    check(case._replace(tolerance=8e-3) if coarse else case, traced(case.task, device="cuda:0"))
