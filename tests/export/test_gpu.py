"""Hand-written kernels of each GPU language, tried as packages in the sandbox."""

import pytest

from apps.benchmarks.export.wheel import Refused
from kernelhub.runtime.shipped.interface import Interface
from tests.export.support import LINEAR, kernel, wheel_of

pytestmark = pytest.mark.gpu
CALL = "y = self.linear(x); z = torch.empty_like(y); {}; return z"
BODY = "__global__ void twice(const float* x, float* y) { y[threadIdx.x] = 2 * x[threadIdx.x]; }"
HOST = "void run(at::Tensor x, at::Tensor y)"
LAUNCH = "{ twice<<<1, x.numel()>>>(x.data_ptr<float>(), y.data_ptr<float>()); }"
TRITON = """\
import triton
import triton.language as tl


@triton.jit
def twice(x, y):
    at = tl.arange(0, 64)
    tl.store(y + at, 2 * tl.load(x + at, at < 40), at < 40)
"""
KERNELS = {
    "cuda": f"from kernelhub.runtime import cuda\nops = cuda({BODY!r})\n"
    + kernel("", CALL.format("ops.twice(y, z, grid=1, block=40)")),
    "triton": TRITON + kernel("", CALL.format("twice[(1,)](y, z)")),
    "extension": "from torch.utils.cpp_extension import load_inline\n"
    f"ops = load_inline('twice', '{HOST};', '{BODY} {HOST} {LAUNCH}', functions=['run'])\n"
    + kernel("", CALL.format("ops.run(y, z)")),
}


def inspected(judge, source):
    return Interface.loads(wheel_of(LINEAR, source, device="cuda:0").inspect(judge))


@pytest.mark.parametrize("language", KERNELS)
def test_a_kernel_takes_the_current_stream_and_can_be_captured(judge, language):
    assert inspected(judge, KERNELS[language]).capturable


def test_a_kernel_that_waits_for_the_host_is_not_captured(judge):
    assert not inspected(judge, kernel("", "x.sum().item(); return 2 * self.linear(x)")).capturable


def test_a_kernel_on_the_default_stream_is_refused(judge):
    with pytest.raises(Refused, match="current stream"):
        inspected(judge, kernel("", "with torch.cuda.stream(torch.cuda.default_stream()): return 2 * self.linear(x)"))
