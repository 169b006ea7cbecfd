from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from apps.benchmarks.judge import profiler
from kernelhub.runtime import cpp, cuda, signature, tunable
from kernelhub.runtime.toolchain import BuildError

AXPY = """
static float twice(float x) { return 2 * x; }
void axpy(const float* __restrict__ x, const float* bias, float* out, float a, int n) {
    #pragma omp parallel for
    for (int i = 0; i < n; ++i) out[i] = twice(a * x[i]) + (bias ? bias[i] : 0);
}
"""
AXPY_CUDA = """
#include <cuda_fp16.h>
__global__ void __launch_bounds__((2 * 64)) axpy(const float* x, const float* bias, float* out, float a, int64_t n) {
    extern __shared__ float staged[];
    int64_t i = blockIdx.x * (int64_t)blockDim.x + threadIdx.x;
    if (i >= n) return;
    staged[threadIdx.x] = fmaxf(x[i], -INFINITY) * (float)(__half(1.0f) + __half(1.0f));
    out[i] = a * staged[threadIdx.x] + (bias ? bias[i] : 0);
}
"""


@pytest.fixture(scope="module", autouse=True)
def cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


def test_cpp_takes_tensors_numbers_and_none():
    x, bias, out = torch.randn(1001), torch.randn(1001), torch.empty(1001)
    cpp(AXPY).axpy(x, bias, out, 1.5, 1001)
    torch.testing.assert_close(out, 3 * x + bias)
    cpp(AXPY).axpy(x, None, out, 2, 1001)
    torch.testing.assert_close(out, 4 * x)


def test_a_profile_sees_a_direct_call_in_a_file_that_also_compiles(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ops, (x, out) = cpp(AXPY), torch.ones(2, 8)
    found = profiler.kernels(lambda: ops.axpy(x, None, out, 2, 8), "cpu", "torch.compile", count=False)
    assert [(item.name, item.own) for item in found] == [("axpy", True)]


def test_a_call_is_traced_without_a_graph_break():
    ops = cpp(AXPY)

    def forward(x):
        out = torch.empty_like(x)
        ops.axpy(x + 1, None, out, 0.5, x.numel())
        return out * 2

    x = torch.randn(33)
    torch.testing.assert_close(torch.compile(forward, fullgraph=True, backend="aot_eager")(x), 2 * (x + 1))


@pytest.mark.parametrize(
    ("position", "value", "message"),
    [
        (0, torch.zeros(4, dtype=torch.float64), "`float. x` was given a torch.float64 tensor"),
        (0, torch.zeros(4, device="meta"), "was given a tensor on meta"),
        (0, 1.0, "needs a tensor or None"),
        (3, torch.tensor(1.0), "needs a number, not a tensor"),
        (4, 4.0, "`int n` needs an integer"),
        (4, 2**31, "`int n` cannot hold 2147483648"),
    ],
)
def test_a_wrong_argument_is_named(position, value, message):
    arguments = [torch.zeros(4), None, torch.zeros(4), 1.0, 4]
    arguments[position] = value
    with pytest.raises(TypeError, match=message):
        cpp(AXPY).axpy(*arguments)


@pytest.mark.parametrize(
    ("build", "source", "place"),
    [
        (cpp, "void f(float* x) {\n x[0] = missing;\n}", "kernel.cpp:2"),
        (cuda, "__global__ void f(float* x) {\n x[0] = missing;\n}", r"kernel.cu\(2\)"),
    ],
)
def test_a_compile_error_gives_the_line_of_the_source(build, source, place):
    with pytest.raises(BuildError, match=f"{place}.*missing"):
        build(source)


def test_cuda_compiles_without_a_gpu():
    assert cuda(AXPY_CUDA).axpy.__self__.launcher.image.startswith(b"\x7fELF")


def test_only_plain_top_level_functions_are_entry_points():
    source = """
    // void commented(int a) {}
    #define HIDDEN void macro(int a) {}
    struct Tile { void method(int a) {} };
    template <int N> void generic(float* x) {}
    static void helper(float* x) {}
    inline void small(float* x) {}
    extern "C" { void first(const std::int64_t *ids, float * const out) { if (ids) { } } }
    __attribute__((target("avx2"))) void second(void) {}
    """
    assert [found.schema for found in signature.read(source, "cpu")] == [
        "first(Tensor? a0, Tensor(w1!)? a1) -> ()",
        "second() -> ()",
    ]


def test_a_parameter_that_cannot_be_passed_is_named():
    with pytest.raises(ValueError, match="f: cannot pass `Tile tile`"):
        signature.read("__global__ void f(Tile tile) {}", "cuda")


def test_a_tunable_is_its_first_value():
    assert tunable("BLOCK", 256, 128) == 256


@pytest.mark.gpu
@pytest.mark.parametrize("build", ["quick", "extension"])
def test_cuda_launches_on_the_current_stream_so_that_a_graph_captures_it(build, monkeypatch):
    monkeypatch.setenv("KERNELHUB_BUILD", build)
    ops = cuda(AXPY_CUDA)
    x, out = torch.randn(1001, device="cuda"), torch.zeros(1001, device="cuda")
    ops.axpy(x, None, out, 1.0, 1001, grid=8, block=128, shared=100_000)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        ops.axpy(x, x, out, 1.5, 1001, grid=8, block=128, shared=512)
    x.normal_()
    graph.replay()
    torch.testing.assert_close(out, 4 * x)


@pytest.mark.gpu
def test_every_type_of_parameter_arrives_from_any_thread():
    ops = cuda("""
    __global__ void echo(bool a, double b, int c, double* out, float d, bool e, unsigned f, long g, size_t h, float i) {
        double all[] = {double(a), b, double(c), d, double(e), double(f), double(g), double(h), i};
        for (int n = 0; n < 9; ++n) out[n] = all[n];
    }
    __global__ void nothing() {}""")
    outs = torch.zeros(64, 9, dtype=torch.float64, device="cuda")
    values = [[True, 0.1, -n, 0.5, False, 2**32 - 1, -(2**40), 2**63, n] for n in range(64)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda given, out: ops.echo(*given[:3], out, *given[3:], grid=1, block=1), values, outs))
    ops.nothing(grid=(1, 2, 3), block=1)
    assert outs.tolist() == values


@pytest.mark.gpu
@pytest.mark.parametrize(("grid", "block", "cause"), [(1, 2048, "INVALID_VALUE"), (-1, 1, ""), (1.5, 1, "integer")])
def test_a_launch_that_cannot_be_made_is_named(grid, block, cause):
    with pytest.raises(RuntimeError, match=rf"nothing failed to launch with grid=\[{grid}, 1, 1\].*{cause}"):
        cuda("__global__ void nothing() {}").nothing(grid=grid, block=block)


@pytest.mark.parametrize("header", ["cuda_pipeline.h", "cooperative_groups.h", "cub/warp/warp_reduce.cuh", "cfloat"])
def test_cuda_headers_and_the_sized_integers_get_along(header):
    source = f"#include <{header}>\n__global__ void f(float* x, long a, int64_t b) {{ x[min(a, b)] = -INFINITY; }}"
    assert cuda(source).f.__self__.launcher.image.startswith(b"\x7fELF")
