"""Asks a sandbox to apply recipes to a task. Tasks and recipes are both untrusted code."""

from collections.abc import Sequence
from typing import TypeVar

import msgspec
from msgspec import Struct

from apps.benchmarks.judge.client import Judge
from apps.benchmarks.judge.verdict import Job

T = TypeVar("T")


class Recipe(Struct, frozen=True):
    slug: str
    source: str


class Request(Struct, frozen=True):
    job: Job
    applied: list[Recipe]
    candidates: list[Recipe] = []


def matching(judge: Judge, job: Job, applied: Sequence[Recipe], candidates: Sequence[Recipe]) -> list[str]:
    """The slugs of the candidates that would change the kernel after `applied`. Raises ScriptError."""
    return _ask(judge, "matching", Request(job, list(applied), list(candidates)), list[str])


def write(judge: Judge, job: Job, applied: Sequence[Recipe]) -> str:
    """One kernel file: the task with these recipes applied. Raises ScriptError."""
    return _ask(judge, "write", Request(job, list(applied)), str)


def _ask(judge: Judge, function: str, request: Request, answer: type[T]) -> T:
    name, job = f"apps.memory.recipes.engine:{function}", request.job
    return judge.execute(name, msgspec.to_builtins(request), answer, device=job.device, timeout=job.build_timeout)
