"""Builds small tasks, applies recipes in this process, and compares kernels with float64."""

import copy
import textwrap
from dataclasses import replace
from pathlib import Path

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from apps.benchmarks.judge import loading
from apps.benchmarks.judge.verdict import Job
from apps.memory.recipes import engine, tracing
from apps.memory.recipes.client import Recipe

LIBRARY = Path(engine.__file__).parents[1] / "library"
SHIPPED = {file.parent.name: Recipe(file.parent.name, file.read_text()) for file in LIBRARY.glob("*/*/recipe.py")}
TASK = """\
import torch
import torch.nn.functional as F
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
{layers}

    def forward(self, {names}):
{body}


def get_inputs():
    return [{inputs}]
"""


def task(body, *inputs, **layers):
    """An input is a shape or an expression. They are named x, y and z. The last line of `body` is returned."""
    *lines, last = body.split("; ")
    return TASK.format(
        layers=textwrap.indent("\n".join(f"self.{name} = {layer}" for name, layer in layers.items()), " " * 8),
        names=", ".join("xyz"[: len(inputs)]),
        body=textwrap.indent("\n".join([*lines, f"return {last}"]), " " * 8),
        inputs=", ".join(x if isinstance(x, str) else f"torch.randn({x})" for x in inputs),
    )


def traced(source, language="cpp", **options):
    """With "cuda" and no device, CUDA kernels are written for tensors on the CPU."""
    program = tracing.trace(Job(source, **options))
    return replace(program, device="cuda", capability=90) if language == "cuda" and not program.on_gpu else program


def deep_or_strided(device, shape, filters, geometry):
    """Stands for cuDNN's choice of TF32, which small shapes do not get."""
    return shape[1] >= 16 or max(geometry[0]) > 2


def kernel_for(program, slugs):
    recipes = [SHIPPED[slug] for slug in slugs]
    for recipe in engine.in_order(recipes):
        earlier = engine.in_order(recipes)[: engine.in_order(recipes).index(recipe)]
        assert engine.changing(program, earlier, [recipe]), f"{recipe.slug} does not match"
    return engine.kernel_file(program, recipes)


def models(program, source):
    module, job = loading.load(source, "kernel"), program.job
    return [loading.instantiate(module, kind, job.device, job.mode) for kind in (module.Model, module.ModelNew)], module


def floats(change, values):
    return tree_map_only(torch.Tensor, lambda x: change(x) if x.is_floating_point() else x, values)


def error(result, exact):
    worst = 0.0
    for got, wanted in zip(tree_leaves(result), tree_leaves(exact), strict=True):
        finite, got, wanted = wanted.isfinite(), got.double(), wanted.double()
        torch.testing.assert_close(got[~finite], wanted[~finite], equal_nan=True)
        got, wanted = got[finite], wanted[finite]
        relative = (got - wanted).abs() / (wanted.abs() + wanted.square().mean().sqrt() + 1e-300)
        worst = max(worst, relative.nan_to_num(nan=torch.inf).max().item())
    return worst


@torch.no_grad()
def assert_right(program, source, tolerance=1e-5, scales=(1, 1e-5, 1e5)):
    (model, new), module = models(program, source)
    exact = copy.deepcopy(model).double()
    for scale in scales:
        inputs = floats(lambda x, scale=scale: x * scale, loading.inputs(module, program.job.device))
        result, reference, answer = new(*inputs), model(*inputs), exact(*floats(torch.Tensor.double, inputs))
        assert new.prepared, "the call went to the reference"
        kinds = [[(x.shape, x.dtype, x.is_contiguous()) for x in tree_leaves(y)] for y in (result, reference)]
        assert kinds[0] == kinds[1]
        found = error(result, answer)
        assert found <= max(tolerance, 4 * error(reference, answer)), f"an error of {found} at scale {scale}"
