"""Applies recipes to a task, and writes the kernel file. This runs in the sandbox."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, reduce
from itertools import accumulate
from types import ModuleType
from typing import Any

import msgspec
import torch

from apps.benchmarks.judge import loading
from apps.memory.recipes import ranges
from apps.memory.recipes.client import Choice, Recipe, Request
from apps.memory.recipes.graph import Program, Span, Stage
from apps.memory.recipes.linking import Linker, Variant
from apps.memory.recipes.tracing import trace

DEPTH = 5000  # Expressions are followed recursively, through chains as long as a network is deep.


def matching(data: Any, device: str) -> list[str]:
    request = _read(data, device)
    return changing(trace(request.job), request.applied, request.candidates)


def write(data: Any, device: str) -> str:
    request = _read(data, device)
    return kernel_file(trace(request.job), request.applied)


def combine(data: Any, device: str) -> str:
    request = _read(data, device)
    return combined_file(trace(request.job), request.choices)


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


def _applied(program: Program, recipes: Sequence[Recipe]) -> Program:
    return reduce(_apply, recipes, program)


def _workloads(program: Program) -> list[Program]:
    tracer = program.tracer
    others = [tracer.program(number) for number in range(1, len(tracer.workloads))] if tracer else []
    return [program, *(_like(program, other) for other in others)]


def _like(program: Program, other: Program) -> Program:
    return replace(other, device=program.device, capability=program.capability)


def changing(program: Program, applied: Sequence[Recipe], candidates: Sequence[Recipe]) -> list[str]:
    """The candidates that find something to do when their turn comes, at any workload."""
    applied, slugs = in_order(applied), []
    states = [list(accumulate(applied, _apply, initial=each)) for each in _workloads(program)]
    for recipe in (recipe for recipe in candidates if recipe not in applied):
        try:
            turn = sum(_rank(other) < _rank(recipe) for other in applied)
            if any(_apply(each[turn], recipe) is not each[turn] for each in states):
                slugs.append(recipe.slug)
        except torch.OutOfMemoryError:
            raise  # The host is crowded, and will ask again.
        except Exception as error:  # noqa: BLE001 - One faulty recipe must not hide the others.
            print(f"{recipe.slug} failed: {error!r}", file=sys.stderr)
    return slugs


def kernel_file(program: Program, recipes: Sequence[Recipe]) -> str:
    return combined_file(program, [list(recipes)] * len(_workloads(program)))


def combined_file(program: Program, choices: Sequence[Choice]) -> str:
    choices = [choice if isinstance(choice, str) else in_order(choice) for choice in choices]
    variants = [
        Variant.calling(choice, each) if isinstance(choice, str) else Variant.of([_applied(each, choice)])
        for each, choice in zip(_workloads(program), choices, strict=True)
    ]
    for line, gap in ranges.gaps(program.tracer) if program.tracer else ():
        for sizes, workload in line.shares(gap, choices):
            variants += filter(None, [_between(program, line, sizes, choices[workload])])
    names = (name for c in choices for name in (["another kernel"] if isinstance(c, str) else [r.slug for r in c]))
    heading = f"# The reference is above. Below, it is rewritten by: {', '.join(dict.fromkeys(names)) or 'nothing'}."
    return Linker(variants).text(heading)


def _between(program: Program, line: ranges.Line, sizes: range, choice: Choice) -> Variant | None:
    """With all the recipes, or else with as many as leave code that serves the whole range."""
    if isinstance(choice, str):
        return Variant.calling(choice, replace(line.greatest, span=Span(sizes, 0)), line.dims)
    # torch.compile would stall the first call at each new size.
    recipes = [recipe for recipe in choice if _rank(recipe)[0] != Stage.COMPILE]
    probes, variant = [], None
    for found in line.probes(sizes) if recipes else ():
        if variant := _general(probes := [_like(program, probe) for probe in found], recipes):
            return variant
    kept: list[Recipe] = []
    for recipe in recipes if probes else ():
        if more := _general(probes, [*kept, recipe]):
            kept, variant = [*kept, recipe], more
    return variant


def _general(probes: Sequence[Program], recipes: Sequence[Recipe]) -> Variant | None:
    try:
        return Variant.of([_applied(probe, recipes) for probe in probes])
    except Exception:  # noqa: BLE001 - A recipe may fail at a size that the task never has, such as past a table's end.
        return None
