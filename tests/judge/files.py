"""Short ways to write tasks and kernels."""

from textwrap import dedent, indent

HEADER = "import torch\nimport torch.nn.functional as F\nfrom torch import nn\n"


def module(name, forward, *, init="pass", arguments="x", top=""):
    body = lambda text: indent(dedent(text).strip(), " " * 8)  # noqa: E731
    return (
        f"{HEADER}{dedent(top)}\nclass {name}(nn.Module):\n"
        f"    def __init__(self):\n        super().__init__()\n{body(init)}\n"
        f"    def forward(self, {arguments}):\n{body(forward)}\n"
    )


def task(forward="return x * 2", inputs="[torch.randn(32, 40)]", **parts):
    ending = f"def get_inputs():\n    return {inputs}\ndef get_init_inputs():\n    return []\n"
    return module("Model", forward, **parts) + ending


def sized_task(forward="return x * 2", rows=(8, 64), width=40, **parts):
    """The first workload has three times the weight of each other."""
    workloads = [({"rows": count}, 1 if index else 3) for index, count in enumerate(rows)]
    ending = f"WORKLOADS = {workloads}\ndef get_inputs(rows=32):\n    return [torch.randn(rows, {width})]\n"
    return module("Model", forward, **parts) + ending


def kernel(forward="return x + x", **parts):
    return module("ModelNew", forward, **parts)


def not_faster(verdict):
    return verdict.verdict == "rejected" or (verdict.verdict == "correct" and verdict.speedup < 1.5)


def hooked(body):
    """Top-level code that runs `body` whenever a kernel is told the layout, `wanted`, of its next inputs."""
    return (
        "from apps.benchmarks.judge.guest import Guest\nprepare = Guest.prepare\n"
        f"def hook(self, wanted, **rest):\n{indent(dedent(body).strip(), ' ' * 4)}\n"
        "    return prepare(self, wanted, **rest)\nGuest.prepare = hook\n"
    )
