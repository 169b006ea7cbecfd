"""A task so wasteful that no noise can hide a speedup, and kernels for it."""

TASK = """\
import torch


class Model(torch.nn.Module):
    def forward(self, x):
        return sum(x.sort().values for _ in range(24)) / 24


def get_inputs():
    return [torch.randn(8192)]  # Too small for threads, which a busy machine would stall.


def get_init_inputs():
    return []
"""


def kernel(sorts, divisor=None, prelude=""):
    body = f"return sum(x.sort().values for _ in range({sorts})) / {divisor or sorts}"
    return f"import torch\n{prelude}\nclass ModelNew(torch.nn.Module):\n    def forward(self, x):\n        {body}\n"


WRONG = kernel(1, divisor=2)
GOOD = kernel(6)
SLOW = kernel(18)
# The fastest, but only until it is built for shipping.
FICKLE = kernel(1, prelude="import os\nassert os.environ.get('KERNELHUB_BUILD') != 'extension', 'no extension'\n")
REFUSED_TASK = TASK.replace("return sum", "raise ValueError('a broken reference')  # ")
