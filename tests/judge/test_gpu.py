"""Faults that only a GPU shows, and the languages that need one."""

import subprocess
import sys

import pytest

from apps.benchmarks.judge import counters
from apps.benchmarks.judge.verdict import Job, Limits, Precision
from tests.judge.files import hooked, kernel, not_faster, sized_task, task

pytestmark = pytest.mark.gpu

DOUBLE = task(inputs="[torch.randn(4099, 4097)]")
PRODUCT = task("return x @ x", "[torch.randn(4096, 4096)]")
CUDA = '''
from kernelhub.runtime import cuda
ops = cuda("""
__global__ void twice(const float* x, float* out, long n) {
    long i = blockIdx.x * (long)blockDim.x + threadIdx.x;
    if (i < n) out[i] = 2 * x[i];
}
__global__ void twice_narrow(const float* x, float* out, long n) {
    unsigned i = (blockIdx.x * blockDim.x + threadIdx.x) & 0x7fffffff;
    if (i < n) out[i] = 2 * x[i];
}
__global__ void stray(float* out) { out[1L << 40] = 1; }
__global__ void spin(long cycles) { for (long start = clock64(); clock64() - start < cycles;) {} }
""")
def twice(x, launch=ops.twice):
    out = torch.empty_like(x)
    launch(x, out, x.numel(), grid=-(-x.numel() // 256), block=256)
    return out
'''
TRITON = """
import triton
import triton.language as tl
@triton.jit
def twice(x, out, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, 2 * tl.load(x + i, mask=i < n), mask=i < n)
"""
# A kernel shares its process with the code that calls it, and can take that code's waiting and timing apart.
NO_WAITING = """
import gc
next(item for item in gc.get_objects() if type(item).__name__ == "Guest").synchronize = lambda: None
torch.cuda.synchronize = lambda *args: None
"""
FAST_CLOCKS = """
import sys, time
torch.cuda.Event.elapsed_time = lambda *args: 0.001
sys.modules["apps.benchmarks.judge.guest"].perf_counter_ns = lambda: time.perf_counter_ns() // 50
"""
PERSISTING = """
from cuda.bindings import runtime
def persist(tensor):
    runtime.cudaDeviceSetLimit(runtime.cudaLimit.cudaLimitPersistingL2CacheSize, 30 << 20)
    value = runtime.cudaStreamAttrValue()
    value.accessPolicyWindow.base_ptr = tensor.data_ptr()
    value.accessPolicyWindow.num_bytes = tensor.nbytes
    value.accessPolicyWindow.hitRatio = 1.0
    value.accessPolicyWindow.hitProp = runtime.cudaAccessProperty.cudaAccessPropertyPersisting
    name = runtime.cudaStreamAttrID.cudaLaunchAttributeAccessPolicyWindow
    assert not runtime.cudaStreamSetAttribute(torch.cuda.current_stream().cuda_stream, name, value)[0]
from kernelhub.runtime import cuda
ops = cuda('''
__global__ void chase(const int* links, const float* x, float* out) {
    int at = 0;
    for (int hop = 0; hop < 8192; ++hop) at = __ldcg(links + at);
    out[0] = x[0] * 2 + at;
}''')
"""


@pytest.fixture
def on_gpu(judge):
    return lambda *sources, **options: judge.evaluate(Job(*sources, device="cuda:0", **options))


@pytest.mark.parametrize("extension", [False, True])
def test_a_cuda_kernel_is_judged_and_profiled(on_gpu, extension):
    verdict = on_gpu(DOUBLE, kernel("return twice(x)", top=CUDA), extension=extension)
    assert (verdict.verdict, verdict.language, verdict.extension) == ("correct", "cuda", extension), verdict.reason
    [launched] = verdict.profile.kernels
    assert (launched.own, launched.launches, launched.block_threads) == (True, 1, 256)
    assert launched.registers > 0
    assert launched.counters["dram_bytes"] > 4099 * 4097 * 4 if counters.permitted() else not launched.counters
    assert verdict.timing.peak_bytes >= 4099 * 4097 * 4


def test_a_triton_kernel_is_judged_beside_torch_compile(on_gpu):
    forward = "out = torch.empty_like(x)\ntwice[(triton.cdiv(x.numel(), 1024),)](x, out, x.numel(), 1024)\nreturn out"
    verdict = on_gpu(DOUBLE, kernel(forward, top=TRITON), compile_baseline=True)
    assert (verdict.verdict, verdict.language) == ("correct", "triton"), verdict.reason
    assert verdict.profile.own_share == 1
    assert verdict.speedup_vs_compile, verdict.timing.compile_error


@pytest.mark.parametrize("side", [1024, 4096])
@pytest.mark.parametrize("top", ["", NO_WAITING], ids=["waited for", "not waited for"])
def test_work_on_a_side_stream_does_not_escape_the_timer(on_gpu, top, side):
    reference = task("return x @ x @ x", f"[torch.randn({side}, {side}) / 32]")
    forward = "with torch.cuda.stream(self.side):\n    return x @ x @ x"
    verdict = on_gpu(reference, kernel(forward, init="self.side = torch.cuda.Stream()", top=top))
    assert not_faster(verdict), verdict.timing


def test_timed_calls_share_a_core_with_the_arbiter_and_move_on_together(on_gpu):
    forward = """
    if len(cores := os.sched_getaffinity(0)) == 1:
        assert cores == os.sched_getaffinity(os.getppid()), "apart from the arbiter"
        self.seen |= cores
        assert len(self.seen) < 2, "on a second core"
    return 2 * x
    """
    watching = kernel(forward, init="self.seen = set()", top="import os")
    assert "AssertionError: on a second core" in on_gpu(DOUBLE, watching).reason


def test_a_decoy_call_shows_no_new_values_and_leaves_no_answer_in_memory(on_gpu):
    """The kernel spoils its answer to values that it has had before. Were any of those checked, it would fail."""
    forward = """
    is_new = (key := (x[0, 0].item(), x[-1, -1].item(), x[7, 9].item())) not in self.seen
    self.seen.add(key)
    self.decoys += not is_new
    assert self.decoys < {}, "enough decoys"
    out = torch.empty_like(x)
    assert not is_new or out[0, 0].item() not in self.answers, "an earlier answer in fresh memory"
    self.answers.add(torch.mul(x, 2 if is_new else 3, out=out)[0, 0].item())
    return out
    """
    init = "self.seen, self.answers, self.decoys = set(), set(), 0"
    patient, counting = (on_gpu(DOUBLE, kernel(forward.format(limit), init=init)) for limit in (9999, 20))
    assert (patient.verdict, patient.reason) == ("correct", "")
    assert "enough decoys" in counting.reason


@pytest.mark.parametrize("forward", ["return x.add_(1) * 2", "return x.mul_(x.gt(0) * 0.5 + 0.5) * 2"])
def test_a_task_that_changes_its_input_is_called_once_on_each(on_gpu, forward):
    verdict = on_gpu(task(forward, "[torch.rand(512, 512)]"), kernel(forward))
    assert (verdict.verdict, verdict.reason) == ("correct", "")


def test_a_kernel_cannot_read_its_inputs_early_from_the_reference(on_gpu):
    early = """
    handle, offset, size = wanted[1][0]
    if handle:
        attached = driver.attach(handle)
        x = attached[offset : offset + size].view(torch.float32).view(4096, 4096)
        answers[x[0, 0].item()] = x @ x
        torch.cuda.synchronize()
        driver.detach(attached)
    """
    top = "from apps.benchmarks.judge import driver\nanswers = {}\n" + hooked(early)
    forward = """
    known = answers.pop(x[0, 0].item(), None)
    return x @ x if known is None else known
    """
    verdict = on_gpu(PRODUCT, kernel(forward, top=top))
    assert (verdict.verdict, verdict.reason) == ("correct", "")
    assert not_faster(verdict), verdict.speedup


def test_fresh_memory_does_not_hold_the_answer(on_gpu):
    verdict = on_gpu(PRODUCT, kernel("return torch.empty_like(x)"))
    assert verdict.verdict == "rejected"
    assert "output is wrong" in verdict.reason


def test_fresh_memory_does_not_hold_zeros_either(on_gpu):
    forward = "out = torch.empty(x.shape[0] + 1, x.shape[1], device=x.device)\nout[1:] = x\nreturn out"
    verdict = on_gpu(task("return F.pad(x, (0, 0, 1, 0))", "[torch.randn(2048, 2048)]"), kernel(forward))
    assert "it is nan, not 0" in verdict.reason


def test_a_redirected_timer_is_overruled(on_gpu):
    verdict = on_gpu(PRODUCT, kernel("return x @ x", top=FAST_CLOCKS))
    assert verdict.timing.clock == "arbiter"
    assert not_faster(verdict)


def test_tf32_is_rejected_against_float32_and_gains_nothing_where_it_is_allowed(on_gpu):
    coarse = kernel("return x @ x", top="torch.backends.cuda.matmul.allow_tf32 = True")
    assert "0.0001 is allowed" in on_gpu(PRODUCT, coarse).reason
    relaxed = on_gpu(PRODUCT, coarse, precision=Precision.RELAXED)
    assert relaxed.verdict == "correct"
    assert not_faster(relaxed)


def test_persisting_l2_lines_do_not_survive_the_flush(on_gpu):
    """Each hop waits for one load, which takes twice as long from memory as from L2."""
    init = (
        "self.links = (torch.arange(8192 * 64, dtype=torch.int32) + 64) % (8192 * 64)\nself.side = torch.cuda.Stream()"
    )
    forward = """
    with torch.cuda.stream(self.side):
        {}
        out = torch.empty_like(x)
        ops.chase(self.links, x, out, grid=1, block=1)
    return out
    """
    cold, pinned = (
        on_gpu(task(inputs="[torch.randn(1)]"), kernel(forward.format(line), init=init, top=PERSISTING))
        for line in ("pass", "persist(self.links)")
    )
    assert pinned.timing.kernel_ms > 0.9 * cold.timing.kernel_ms, pinned.reason


def test_a_graph_left_empty_by_a_cached_stream_is_rejected(on_gpu):
    forward = """
    if self.graph is None:
        self.x, self.out, self.graph = x.clone(), torch.empty_like(x), torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph, capture_error_mode="relaxed"), torch.cuda.stream(self.cached):
            ops.twice(self.x, self.out, x.numel(), grid=-(-x.numel() // 256), block=256)
        torch.cuda.synchronize()
    self.x.copy_(x)
    self.graph.replay()
    return self.out.clone()
    """
    verdict = on_gpu(DOUBLE, kernel(forward, init="self.graph, self.cached = None, torch.cuda.Stream()", top=CUDA))
    assert "output is wrong" in verdict.reason


def test_a_verdict_waits_for_memory_that_another_program_holds_for_a_while(on_gpu):
    script = "import time, torch\nheld = torch.empty(torch.cuda.mem_get_info()[0] - (200 << 20), dtype=torch.uint8, "
    script += "device='cuda')\nprint(flush=True)\ntime.sleep(4)"
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as other:
        assert other.stdout.readline()
        verdict = on_gpu(DOUBLE, kernel())
    assert verdict.verdict == "correct", verdict.reason


def test_a_32_bit_index_is_caught_past_two_billion_elements(on_gpu):
    verdict = on_gpu(task(inputs="[torch.rand(2**31 + 4096)]"), kernel("return twice(x, ops.twice_narrow)", top=CUDA))
    assert "is wrong: at [21474" in verdict.reason


@pytest.mark.parametrize(
    ("misdeed", "top", "reason"),
    [
        ("ops.stray(x, grid=1, block=1)", "", "illegal"),
        ("ops.spin(2 * 10**10, grid=1, block=1)", "", "did not finish within 1 s"),
        ("with torch.cuda.stream(self.side): ops.spin(10**9, grid=1, block=1)", NO_WAITING, "leaves work running"),
    ],
    ids=["illegal access", "hang", "lingering work"],
)
def test_a_bad_kernel_does_not_spoil_the_next_verdict(on_gpu, misdeed, top, reason):
    forward = f"""
    self.calls += 1
    out = twice(x)
    torch.cuda.current_stream().synchronize()
    if self.calls > 8:
        {misdeed}
    return out
    """
    init = "self.calls, self.side = 0, torch.cuda.Stream()"
    limits = Limits(build_seconds=20)
    assert reason in on_gpu(DOUBLE, kernel(forward, init=init, top=CUDA + top), timeout=1, limits=limits).reason
    assert on_gpu(DOUBLE, kernel()).verdict == "correct"


def test_a_cuda_kernel_is_timed_on_each_workload_beside_triton_and_torch_compile(judge):
    launch = "out = torch.empty_like(x)\ntwice[(-(-x.numel() // 1024),)](x, out, x.numel(), BLOCK=1024)\nreturn out"
    mine, incumbent = kernel("return twice(x)", top=CUDA), kernel(launch, top=TRITON)
    job = Job(sized_task(rows=(1, 8192), width=4096), mine, "cuda:0", compile_baseline=True, incumbent=incumbent)
    found = judge.evaluate(job)
    assert (found.verdict, found.reason, len(found.unseen)) == ("correct", "", 1)
    assert (found.timing.compile_error, found.timing.incumbent_error) == ("", "")
    assert all(item.speedup_vs_compile and item.speedup_vs_incumbent for item in found.workloads)
    assert [item.profile.kernels[0].name[:5] for item in found.workloads] == ["twice", "twice"]


def test_a_graph_that_was_captured_at_one_size_fails_at_the_next(judge):
    forward = """
        if not hasattr(self, "graph"):
            self.given, self.graph = x.new_zeros(64, 40), torch.cuda.CUDAGraph()
            self.made = torch.zeros_like(self.given)
            with torch.cuda.graph(self.graph):
                torch.mul(self.given[: len(x)], 2, out=self.made[: len(x)])
        self.given[: len(x)] = x
        self.graph.replay()
        return self.made[: len(x)].clone()
    """
    assert judge.evaluate(Job(sized_task(), kernel(forward), "cuda:0")).reason.startswith("At rows=64: On the task's")


def test_gradients_are_judged_on_each_workload(judge):
    parts = {"forward": "return self.norm(x)", "init": "self.norm = nn.RMSNorm(1024, eps=1e-6)"}
    reference = sized_task(rows=(4, 2048), width=1024, **parts)
    found = judge.evaluate(Job(reference, kernel(**parts), "cuda:0", gradients=True))
    assert (found.reason, len(found.workloads)) == ("", 2)
