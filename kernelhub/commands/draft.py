"""`kernelhub draft`: the LLM turns a description into a task file, for a person to check."""

import os
from pathlib import Path
from typing import Annotated

import typer

from apps.benchmarks.judge.client import Judge, JudgeError, UnknownDevice
from apps.benchmarks.judge.source import SourceError
from kernelhub import paths
from kernelhub.commands import shared


def draft(
    description: Annotated[str, typer.Argument(help="What to compute, with its sizes and dtypes.")],
    out: Annotated[Path, typer.Option(help="The task file to write. It must not exist.")],
    device: shared.DeviceOption = None,
) -> None:
    """Have the LLM write a task from a description."""
    from kernelhub import hub

    if not description.strip():
        shared.fail("the description is empty.")
    if os.path.lexists(out) or not os.access(out.parent, os.W_OK):
        shared.fail(f"cannot write {out}: it exists already, or its folder is missing or read-only.")
    hub.set_up_django()
    from django.conf import settings

    from apps.memory.content import storable
    from apps.optimizer import drafting, llm
    from apps.optimizer.reports import printable

    if not settings.LLM_MODEL:
        shared.fail("drafting needs an LLM. Set OPENAI_API_KEY or OPENAI_BASE_URL.")
    try:
        with Judge(paths.home(), compilers=False) as judge:
            source = drafting.draft(storable(description), llm.from_environment(), judge, judge.resolve(device))
        with out.open("x", encoding="utf-8") as file:
            file.write(source)
    except (JudgeError, llm.ProviderError, SourceError, OSError) as error:
        shared.fail(printable(str(error)), shared.BAD_INPUT if isinstance(error, UnknownDevice) else shared.FAILED)
    typer.echo(f"Wrote {out}. It runs, but only you can tell if it is what you meant. Read it before you optimize it.")
