"""What a wheel's checks add to a call: a recipe's add and RMSNorm on one short bfloat16 row, on the CPU.

python -m benchmarks.export_overhead
"""

import contextlib
import importlib
import os
import sys
import tempfile
import timeit
import zipfile
from functools import partial
from io import BytesIO
from pathlib import Path

import torch

from apps.benchmarks.export.wheel import Wheel
from apps.benchmarks.judge import loading
from apps.benchmarks.judge.client import Judge
from apps.benchmarks.judge.verdict import Job
from apps.memory.recipes import client as recipes

RECIPE = Path(recipes.__file__).parents[1] / "library/fusion/generated_row_kernel/recipe.py"
TASK = """\
import torch


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = torch.nn.RMSNorm(256, eps=1e-6, dtype=torch.bfloat16)

    def forward(self, x, residual):
        residual = x + residual
        return self.norm(residual), residual


def get_inputs():
    return [torch.randn(1, 256, dtype=torch.bfloat16) for _ in range(2)]
"""


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder), Judge(Path(folder, "home")) as judge:
        job = Job(TASK, recipes.write(judge, Job(TASK), [recipes.Recipe(RECIPE.parent.name, RECIPE.read_text())]))
        wheel = Wheel("overhead", 1, job, judge.evaluate(job), "")
        zipfile.ZipFile(BytesIO(wheel.pack(wheel.inspect(judge)))).extractall("site")
        sys.path.insert(0, str(Path(folder, "site")))
        os.environ["KERNELHUB_BUILD"] = "extension"
        package, bare = importlib.import_module(wheel.module), loading.load(job.kernel or "", "kernel")
        package.ModelNew.strict, inputs = True, bare.get_inputs()
        models = {"the wheel": package.ModelNew().eval(), "the kernel file": bare.ModelNew().eval()}
        with torch.no_grad():
            rounds = [[timeit.timeit(partial(m, *inputs), number=100) for m in models.values()] for _ in range(200)]
        for name, times in zip(models, zip(*rounds, strict=True), strict=True):
            print(f"{name}: {min(times) * 1e4:.1f} us a call, in the best of 200 rounds of 100")


if __name__ == "__main__":
    main()
