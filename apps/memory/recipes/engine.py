"""Applies recipes to a task, and writes the kernel file. This runs in the sandbox."""

import sys
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from string import Template
from types import ModuleType
from typing import Any

import msgspec
import torch

from apps.benchmarks.judge import loading
from apps.benchmarks.judge.verdict import Mode, Precision
from apps.memory.recipes import targets
from apps.memory.recipes.client import Recipe, Request
from apps.memory.recipes.graph import Program, Stage
from apps.memory.recipes.kernel import Target
from apps.memory.recipes.lowering import lower
from apps.memory.recipes.printing import Printer
from apps.memory.recipes.schedule import Schedule
from apps.memory.recipes.targets.cpp import Cpp
from apps.memory.recipes.targets.cuda import Cuda
from apps.memory.recipes.tracing import trace

DEPTH = 5000  # Expressions are followed recursively, through chains as long as a network is deep.


def matching(data: Any, device: str) -> list[str]:
    request = _read(data, device)
    return changing(trace(request.job), request.applied, request.candidates)


def write(data: Any, device: str) -> str:
    request = _read(data, device)
    return kernel_file(trace(request.job), request.applied)


def _read(data: Any, device: str) -> Request:
    sys.setrecursionlimit(DEPTH)
    request = msgspec.convert(data, Request)
    return msgspec.structs.replace(request, job=msgspec.structs.replace(request.job, device=device))


@cache
def _module(recipe: Recipe) -> ModuleType:
    return loading.load(recipe.source, f"recipe_{recipe.slug}")


def _rank(recipe: Recipe) -> tuple[Stage, str]:
    return Stage(_module(recipe).STAGE), recipe.slug


def in_order(recipes: Sequence[Recipe]) -> list[Recipe]:
    return sorted(recipes, key=_rank)


def _apply(program: Program, recipe: Recipe) -> Program:
    if program.job.gradients and not getattr(_module(recipe), "KEEPS_AUTOGRAD", False):
        return program
    return _module(recipe).apply(program)


def changing(program: Program, applied: Sequence[Recipe], candidates: Sequence[Recipe]) -> list[str]:
    """The candidates that find something to do when their turn comes."""
    applied, states, slugs = in_order(applied), [program], []
    for recipe in applied:
        states.append(_apply(states[-1], recipe))
    for recipe in (recipe for recipe in candidates if recipe not in applied):
        try:
            before = states[sum(_rank(other) < _rank(recipe) for other in applied)]
            if _apply(before, recipe) is not before:
                slugs.append(recipe.slug)
        except Exception as error:  # noqa: BLE001 - One faulty recipe must not hide the others.
            print(f"{recipe.slug} failed: {error!r}", file=sys.stderr)
    return slugs


def kernel_file(program: Program, recipes: Sequence[Recipe]) -> str:
    recipes = in_order(recipes)
    for recipe in recipes:
        program = _apply(program, recipe)
    imports, sections = ["import functools", "import operator", "import types", "", "import torch"], []
    forward = "functools.partial(Model.forward, model)"
    if program.specialized:
        target = Cuda(program.job.precision == Precision.EXACT) if program.on_gpu else Cpp()
        printer = Printer(lowered := lower(program), Schedule(lowered, target))
        if printer.definitions:
            imports += ["", "import kernelhub.runtime"]
            sections.append(_library(target, printer.source, lowered))
        sections += ["aten = torch.ops.aten", printer.pack, printer.run]
        forward = "functools.partial(run_graph, pack_weights(model, device))"
    sections += [wrapper.source for wrapper in program.wrappers]
    for wrapper in program.wrappers:
        forward = f"{wrapper.name}({forward})"
    sections += [f"def prepare_forward(model, device):\n    return {forward}", _harness(program)]
    heading = f"# The reference is above. Below, it is rewritten by: {', '.join(r.slug for r in recipes) or 'nothing'}."
    return "\n\n\n".join([program.job.task.strip("\n"), "\n".join([heading, *imports]), *sections])


def _library(target: Target, source: str, program: Program) -> str:
    # A softmax needs `x - max(x)` to be 0 at the maximum. Were a product in x fused with the subtraction, it would
    # be that product's rounding error, whose exponential overflows for large scores.
    shifts = {"exp", "amax"} <= {node.args.get("kind", node.op) for node in program.nodes}
    options = [*target.flags, *[target.unfused] * shifts]
    flags = f", flags={options}" if options else ""
    helpers = targets.helpers(target.language, source)
    return f'kernels = kernelhub.runtime.{target.language}(r"""\n{helpers}\n\n{source}\n"""{flags})'


def _harness(program: Program) -> str:
    job, training = program.job, program.job.mode == Mode.TRAIN
    text = Template(Path(__file__).with_name("harness.txt").read_text()).substitute(
        other_mode="not self.training" if training else "self.training",
        autograd="" if job.gradients else " or self.needs_autograd(inputs)",
        watched=_watched(program),
        device=repr(torch.device(job.device).type),
    )
    return f"MADE_FOR = {_described(program.samples, torch.device(job.device).type)}\n\n\n{text}"


def _watched(program: Program) -> str:
    """The tensors whose change calls for a new preparation. Buffers that each call updates cannot be among them."""
    if not program.specialized:
        return "()"
    return "self.parameters()" if program.effects else "(*self.parameters(), *self.buffers())"


def _described(value: Any, device: str) -> str:
    if isinstance(value, torch.Tensor):
        return f'({tuple(value.shape)}, {value.dtype}, "{device}", 0)'
    if isinstance(value, list | tuple):
        return f"[{', '.join(_described(item, device) for item in value)}]"
    return f'float("{value}")' if isinstance(value, float) and not abs(value) < float("inf") else repr(value)
