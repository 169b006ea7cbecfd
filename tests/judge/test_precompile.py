"""Compiling ahead from fake tensors, which spares a GPU's memory lock the wait for a compiler."""

import os
import subprocess
import sys

import pytest

from apps.benchmarks.judge import client
from apps.benchmarks.judge.verdict import Job
from tests.judge.files import kernel, sized_task, task

LAYER = {"forward": "return self.layer(x).relu() + 1", "init": "self.layer = nn.Linear(40, 40)"}
# The real calls go through a guest, so that their inputs lie in memory as they do in a verdict.
SCRIPT = """
import sys, msgspec
from torch._dynamo.utils import counters
from apps.benchmarks.judge.guest import Guest

guest = Guest(sys.argv[2])
guest.load({"task": sys.argv[1]}, "compiled", rehearse=True)
print(counters["inductor"]["fxgraph_cache_miss"], counters["inductor"]["fxgraph_cache_hit"])
guest.build(1, 1.0)
for workload in guest.workloads():
    guest.forget_compiled()
    guest.prepare(msgspec.to_builtins(guest.draw(1, False, workload.axes), builtin_types=[bytes]), True, 0, None)
    guest.call()
print(counters["inductor"]["fxgraph_cache_miss"], counters["inductor"]["fxgraph_cache_hit"])
"""


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_real_call_finds_what_was_compiled_from_fake_tensors(tmp_path, device):
    env = os.environ | client.SETTINGS | {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-c", SCRIPT, sized_task(rows=[8], **LAYER), device]
    done = subprocess.run(command, env=env, cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout.splitlines() == ["1 0", "1 1"], done.stderr


@pytest.mark.gpu
def test_a_large_product_is_confirmed_beside_torch_compile_and_tf32(judge):
    large = task("return (x @ x).relu()", "[torch.randn(8192, 8192)]")
    found = judge.evaluate(Job(large, kernel("return (x @ x).relu_()"), "cuda:0", compile_baseline=True))
    assert (found.reason, found.timing.compile_error) == ("", "")
    assert found.speedup_vs_tf32 == found.timing.tf32_ms / found.timing.kernel_ms
    assert found.timing.tf32_ms != found.timing.eager_ms
