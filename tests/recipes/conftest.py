import pytest
import torch

from apps.memory.recipes import engine, linear_maps, warpgroups
from kernelhub import runtime
from tests.recipes import emulation
from tests.recipes.support import SHIPPED, deep_or_strided


@pytest.fixture(autouse=True)
def build_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp() / "recipes"))


@pytest.fixture
def any_size(monkeypatch):
    """Recipes that wait for large tensors take small ones."""
    monkeypatch.setattr(engine._module(SHIPPED["three_product_split"]), "worthwhile", lambda *sizes: True)
    monkeypatch.setattr(warpgroups, "worthwhile", lambda *sizes: True)
    monkeypatch.setattr(engine._module(SHIPPED["guarded_half_convolution"]), "LEAST_FLOPS", 0)


@pytest.fixture
def emulated(monkeypatch, any_size):
    """CUDA kernels are compiled by NVRTC, then run on the CPU, as are the library calls that only a GPU has."""
    compile_for_gpu = runtime.cuda

    def build(source, flags=()):
        compile_for_gpu(source, flags)
        return emulation.cuda(source)

    monkeypatch.setattr(runtime, "cuda", build)
    monkeypatch.setattr(linear_maps, "_drops_low_bits", deep_or_strided)
    with torch.library._scoped_library("aten", "IMPL") as library:
        for name in ("mm.dtype", "bmm.dtype"):
            library.impl(name, lambda a, b, dtype: a.to(dtype) @ b.to(dtype), "CPU")
        yield
