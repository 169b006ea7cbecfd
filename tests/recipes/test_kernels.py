import pytest

from apps.memory.recipes import linear_maps
from tests.recipes.cases import ANYWHERE, CUDA_ONLY, DIRECT
from tests.recipes.support import assert_right, deep_or_strided, kernel_for, traced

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


@pytest.mark.gpu
@pytest.mark.parametrize("name", ON_A_GPU)
def test_a_cuda_kernel_agrees_with_float64(name, any_size, monkeypatch):
    monkeypatch.setattr(linear_maps, "_drops_low_bits", deep_or_strided)
    case = ON_A_GPU[name]
    coarse = "Conv" in case.task and DIRECT not in case.recipes  # cuDNN may round either side to TF32.
    check(case._replace(tolerance=8e-3) if coarse else case, traced(case.task, device="cuda:0"))
