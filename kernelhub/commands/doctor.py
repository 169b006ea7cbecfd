"""`kernelhub doctor`: tries each thing that a run needs, and says how to mend what fails."""

import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import typer

from apps.benchmarks.judge.client import Judge, JudgeError
from apps.benchmarks.judge.tools import COMPILER, NVCC
from apps.benchmarks.judge.verdict import DeviceInfo, Job, Outcome
from apps.optimizer.health import TRUSTED_TASK
from kernelhub import paths
from kernelhub.commands import shared

LOW_DISK = 2 << 30
KERNEL = """
import torch
from kernelhub.runtime import {language}

ops = {language}("{prefix} void twice(const float* x, float* y) {{ for (int i = 0; i < 1024; i++) y[i] = 2 * x[i]; }}")

class ModelNew(torch.nn.Module):
    def forward(self, x):
        y = torch.empty_like(x)
        ops.twice(x, y{launch})
        return y
"""
KERNELS = {
    "cpu": KERNEL.format(language="cpp", prefix="", launch=""),
    "cuda": KERNEL.format(language="cuda", prefix="__global__", launch=", grid=1, block=1"),
}
TORCH_REMEDY = "Install a CUDA build of torch that suits this driver."


class Finding(NamedTuple):
    subject: str
    detail: str
    remedy: str = ""  # Empty if all is well.


def doctor() -> None:
    """Say what is missing on this host, and how to fix it."""
    healthy = True
    for check in (_disk, _devices, _services):
        for subject, detail, remedy in check():
            typer.echo(f"{'FAIL' if remedy else 'ok':<5}{subject}: {detail}" + f"\n     {remedy}" * bool(remedy))
            healthy = healthy and not remedy
    raise typer.Exit(0 if healthy else shared.FAILED)


def _disk() -> Iterator[Finding]:
    free = shutil.disk_usage(paths.home()).free
    remedy = "Free some space, or move KERNELHUB_HOME." if free < LOW_DISK else ""
    yield Finding("home", f"{paths.home()}, {free / 2**30:.1f} GiB free", remedy)


def _devices() -> Iterator[Finding]:
    with Judge(paths.home(), compilers=False) as judge:
        try:
            for device in judge.devices:
                yield from _builds(judge, device)
        except JudgeError as error:
            remedy = paths.shortage(paths.home()) or "It needs torch, and what docs/judge.md lists for the sandbox."
            yield Finding("judge", str(error), remedy)
            return
        hidden = os.environ.get("CUDA_VISIBLE_DEVICES") == ""
        if Path("/dev/nvidiactl").exists() and not hidden and judge.devices[0].kind != "cuda":
            yield Finding("GPU", "this host has an NVIDIA driver, but torch finds no device", TORCH_REMEDY)


def _builds(judge: Judge, device: DeviceInfo) -> Iterator[Finding]:
    if lack := judge.lack(device.id):
        yield Finding(device.id, "no kernel can be built", lack)
        return
    for build, extension in ("the quick build", False), ("a torch extension", True):
        verdict = judge.evaluate(Job(TRUSTED_TASK, KERNELS[device.kind], device.id, extension=extension))
        if verdict.verdict == Outcome.CORRECT:
            yield Finding(device.id, f"{device.name} ran {build} in the sandbox ({device.stack})")
        else:
            remedy = COMPILER if device.kind == "cpu" else NVCC if extension else TORCH_REMEDY
            yield Finding(device.id, f"{build} failed. {verdict.reason}", paths.shortage(paths.home()) or remedy)


def _services() -> Iterator[Finding]:
    from kernelhub import hub

    with hub.opened(prepared=False):  # Trying a new release on one host must not upgrade the others' database.
        from django.conf import settings
        from django.db import connection

        from apps.optimizer import llm
        from apps.optimizer.reports import printable

        hub.require_pgvector()
        place = "embedded" if hub.is_embedded() else "at DATABASE_URL"
        if pending := hub.pending_migrations():
            place += f"; the next start applies {pending} migration{'s' * (pending > 1)}"
        version = connection.connection.info.server_version // 10_000
        yield Finding("database", f"PostgreSQL {version}, {place}; {hub.spare_connections()} connections are free")
        if not settings.LLM_MODEL:
            yield Finding("LLM", "none is configured, so runs use recipes alone; OPENAI_API_KEY turns one on")
            return
        try:
            llm.complete(llm.from_environment(), "Answer with one word: ready.")
        except llm.ProviderError as error:
            yield Finding("LLM", printable(str(error)), "Check OPENAI_API_KEY, OPENAI_BASE_URL and KERNELHUB_MODEL.")
        else:
            yield Finding("LLM", f"{settings.LLM_MODEL} answers")
