"""Asks a sandbox to apply recipes to a task. Tasks and recipes are both untrusted code."""

import ast
from collections.abc import Sequence
from contextlib import suppress
from typing import TypeVar

import msgspec
from msgspec import Struct

from apps.benchmarks.judge.client import Judge
from apps.benchmarks.judge.verdict import Job

T = TypeVar("T")
GRAFT = """\
\"""Calls the kernel below wherever another task contains the graph of the task below.\"""

from apps.memory.recipes.graph import Stage
from apps.memory.recipes.grafting import Winner

TASK = {task}

KERNEL = {kernel}

STAGE = Stage.GRAFT
apply = Winner(TASK, KERNEL, device="{device}", precision="{precision}", mode="{mode}").graft
"""


class Recipe(Struct, frozen=True):
    slug: str
    source: str


Choice = list[Recipe] | str  # The recipes to apply, or a kernel file to call.


class Request(Struct, frozen=True):
    job: Job
    applied: list[Recipe]
    candidates: list[Recipe] = []
    choices: list[Choice] = []  # One for each workload.


class Region(Struct, frozen=True):
    """A submodule of a task's model, as a task."""

    path: str
    source: str
    share: float  # Of the reference's time, with those that are like it.
    calls: int


def graft(job: Job) -> str:
    """The source of a recipe that puts a job's kernel wherever its task is found."""
    texts = {"task": quoted(job.task), "kernel": quoted(job.kernel or "")}
    return GRAFT.format(**texts, device=job.device.partition(":")[0], precision=job.precision, mode=job.mode)


def quoted(source: str) -> str:
    """A Python literal that leaves the text as readable as it can."""
    for literal in (f"r'''{source}'''", f'r"""{source}"""'):
        if literal.count(literal[-3:]) == 2:
            with suppress(SyntaxError, ValueError):
                if ast.literal_eval(literal) == source:
                    return literal
    return "\n".join(["(", *(f"    {line!r}" for line in source.splitlines(keepends=True)), ")"])


def matching(judge: Judge, job: Job, applied: Sequence[Recipe], candidates: Sequence[Recipe]) -> list[str]:
    """The slugs of the candidates that would change the kernel after `applied`. Raises ScriptError."""
    return _ask(judge, "matching", Request(job, list(applied), list(candidates)), list[str])


def write(judge: Judge, job: Job, applied: Sequence[Recipe]) -> str:
    """One kernel file: the task with these recipes applied. Raises ScriptError."""
    return _ask(judge, "write", Request(job, list(applied)), str)


def combine(judge: Judge, job: Job, choices: Sequence[Choice]) -> str:
    """One kernel file that serves each workload, and the sizes nearest to it, by its own choice. Raises ScriptError."""
    return _ask(judge, "combine", Request(job, [], choices=list(choices)), str)


def regions(judge: Judge, job: Job) -> list[Region]:
    """The parts of the model that are worth a run of their own, the costliest first. Raises ScriptError."""
    name, data = "apps.memory.recipes.cutting:cut", msgspec.to_builtins(job)
    return judge.execute(name, data, list[Region], device=job.device, timeout=job.build_timeout)


def _ask(judge: Judge, function: str, request: Request, answer: type[T]) -> T:
    name, job = f"apps.memory.recipes.engine:{function}", request.job
    return judge.execute(name, msgspec.to_builtins(request), answer, device=job.device, timeout=job.build_timeout)
