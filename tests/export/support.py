"""Small tasks and kernels, and their packages in this process."""

import importlib
import sys
import zipfile
from io import BytesIO

import torch
from msgspec.structs import replace

from apps.benchmarks.export import inspection
from apps.benchmarks.export.wheel import Refused, Wheel
from apps.benchmarks.judge.verdict import Job
from tests.memory.verdicts import passed

LINEAR = """\
import torch
from torch import nn


class Model(nn.Module):
    def __init__(self, width, scale=2.0):
        super().__init__()
        self.linear, self.drop, self.scale = nn.Linear(width, width), nn.Dropout(0.5), scale

    def forward(self, x):
        return self.drop(self.linear(x)) * self.scale


def get_inputs():
    return [torch.randn(5, 8)]


def get_init_inputs():
    return [8]
"""


def kernel(init, forward, layer="self.linear = nn.Linear(width, width)"):
    return f"""\
import torch
from torch import nn


class ModelNew(nn.Module):
    def __init__(self, width, scale=2.0):
        super().__init__()
        {layer}
        {init}

    def forward(self, x):
        {forward}
"""


LIVE = kernel("", "return self.linear(x) * 2")
PACKS = kernel("self.packed = 2 * self.linear.weight.detach().t()", "return x @ self.packed + 2 * self.linear.bias")


def wheel_of(task, source, verdict=None, **options):
    return Wheel("A task", 1, Job(task, source, **options), verdict or passed(2.0), "")


def imported(wheel, folder):
    """The package, inspected as in a sandbox and then unpacked from its wheel. Raises Refused."""
    found = inspection.inspect(replace(wheel, task="On trial"), "cpu")
    if found.refusal:
        raise Refused(found.refusal)
    zipfile.ZipFile(BytesIO(wheel.pack(found.interface))).extractall(folder / "installed")
    sys.path.insert(0, str(folder / "installed"))
    return importlib.import_module(wheel.module)


def pair(package, *arguments):
    """A strict exported model, and a reference with the same weights."""
    reference, model = package.Model(*arguments).eval(), package.ModelNew(*arguments).eval()
    model.load_state_dict(reference.state_dict())
    model.strict = True
    return model, reference


def close(got, expected):
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-4)
