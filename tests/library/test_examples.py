"""What can be shown with no GPU: every example builds, and those that a CPU can run are right."""

import json
import os
import subprocess
import sys

import numpy
import pytest
import torch
import triton
from numpy.lib import NumpyVersion
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import JITFunction, mangle_type

from . import cpp_cases, cuda_cases, examples, pytorch_cases, triton_cases

NEEDS_A_GPU = {"replay_captured_graph"}
NOT_INTERPRETED = {"split_operands_in_kernel"}  # The interpreter multiplies bfloat16 values as their bits.
INTERPRETED = [slug for slug in examples.slugs("triton") if slug not in NOT_INTERPRETED]


@pytest.mark.parametrize("slug", examples.slugs("cpp"))
def test_cpp_example_agrees_with_pytorch(slug):
    examples.check(cpp_cases, slug, "cpu")


@pytest.mark.parametrize("slug", [slug for slug in examples.slugs("pytorch") if slug not in NEEDS_A_GPU])
def test_pytorch_example_agrees_with_the_plain_form(slug):
    examples.check(pytorch_cases, slug, "cpu")


@pytest.mark.parametrize("slug", examples.slugs("cuda"))
def test_cuda_example_builds_and_has_a_case_for_the_gpu(slug):
    assert vars(examples.build(slug))
    assert hasattr(cuda_cases, slug)


def is_aligned(value):
    """What a real launch tells the compiler, which then vectorizes and pipelines the loads."""
    number = value.data_ptr() if isinstance(value, torch.Tensor) else value
    return isinstance(number, int) and number % 16 == 0


@pytest.mark.parametrize("slug", examples.slugs("triton"))
def test_triton_example_builds_for_hopper(slug, monkeypatch):
    built = []

    def build_instead(kernel, *arguments, grid, warmup, **named):
        options = {name: named.pop(name) for name in ("num_warps", "num_stages") if name in named}
        values = dict(zip(kernel.arg_names, arguments, strict=False)) | named
        constants = {p.name: values[p.name] for p in kernel.params if p.is_constexpr}
        types = {name: "constexpr" if name in constants else mangle_type(values[name]) for name in kernel.arg_names}
        aligned = {(i,): [["tt.divisibility", 16]] for i, value in enumerate(arguments) if is_aligned(value)}
        built.append(triton.compile(ASTSource(kernel, types, constants, aligned), GPUTarget("cuda", 90, 32), options))

    monkeypatch.setattr(JITFunction, "run", build_instead)
    list(getattr(triton_cases, slug)(examples.build(slug), examples.Draw("cpu")))
    assert built
    assert all(kernel.asm["cubin"] and kernel.metadata.shared <= 227 << 10 for kernel in built)


@pytest.fixture(scope="module")
def interpreted():
    if triton.__version__.startswith("3.6.") and NumpyVersion(numpy.__version__) >= "2.4.0":
        pytest.skip("Triton 3.6's interpreter cannot run a loop under this NumPy")
    done = subprocess.run(
        [sys.executable, "-m", triton_cases.__name__, *INTERPRETED],
        env=os.environ | {"TRITON_INTERPRET": "1"},
        cwd=examples.LIBRARY.parents[2],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize("slug", INTERPRETED)
def test_triton_example_agrees_with_pytorch_when_interpreted(slug, interpreted):
    assert interpreted[slug] is None


@pytest.mark.parametrize("wrong", [torch.nan, torch.inf, 3e-7 * 1.001])
def test_the_comparison_notices_one_wrong_value_among_tiny_ones(wrong):
    exact = torch.tensor([1e-7, 0.0, 3e-7])
    assert examples.error(exact, exact) == 0
    assert not examples.error(torch.tensor([1e-7, 0.0, wrong]), exact) <= examples.ALLOWED[torch.float32]
