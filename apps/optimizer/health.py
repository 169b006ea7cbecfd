"""Tells a sick device or host from a bad kernel. After a failure that either could cause, a trusted task is judged."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from apps.benchmarks.judge.client import Judge, JudgeError, ScriptError
from apps.benchmarks.judge.verdict import Job, Outcome, Verdict
from kernelhub import paths

T = TypeVar("T")

TRIES = 2
SYMPTOMS = re.compile(r"CUDA|CUBLAS|CUDNN|signal|did not finish|No space left|quota exceeded")
TRUSTED_TASK = """
import torch

class Model(torch.nn.Module):
    def forward(self, x):
        return x + x

def get_inputs():
    return [torch.randn(1024)]

def get_init_inputs():
    return []
"""


class Sick(JudgeError):
    pass


class WatchfulJudge(Judge):
    """Raises Sick where a plain judge would blame the code for the device's fault."""

    def evaluate(self, job: Job) -> Verdict:
        with self._watching(job.device):
            verdict = super().evaluate(job)
        if verdict.verdict != Outcome.CORRECT:
            self._examine(job.device, verdict.verdict == Outcome.TASK_ERROR or bool(SYMPTOMS.search(verdict.reason)))
        return verdict

    def execute(self, function: str, argument: Any, answer: type[T], *, device: str, **options: Any) -> T:
        with self._watching(device):
            return super().execute(function, argument, answer, device=device, **options)

    def sickness(self, device: str) -> str:
        """Why nothing can be judged on this device now. Empty if it is well."""
        if want := self._want(device):
            return want
        for _ in range(TRIES):
            try:
                reason = super().evaluate(Job(TRUSTED_TASK, None, device)).reason
            except (JudgeError, OSError) as error:
                reason = str(error)
            if not reason:
                return ""
        return f"A trusted task fails on {device}. {_gist(reason)}"

    @contextmanager
    def _watching(self, device: str) -> Iterator[None]:
        try:
            yield
        except (JudgeError, OSError, ScriptError) as error:
            self._examine(device, not isinstance(error, ScriptError) or bool(SYMPTOMS.search(str(error))))
            raise

    def _examine(self, device: str, suspicious: bool) -> None:
        if sickness := self.sickness(device) if suspicious else self._want(device):
            raise Sick(sickness)

    def _want(self, device: str) -> str:
        """A build that has no space or no compiler may say anything."""
        try:
            return paths.shortage(self.folder.parent) or self.lack(device)
        except (JudgeError, OSError) as error:
            return f"No sandbox starts. {_gist(str(error))}"


def _gist(reason: str) -> str:
    """Of a traceback, the exception."""
    return re.sub(r"(?s).*Traceback \(most recent call last\):\n(?: [^\n]*\n)*", "", reason).strip()[:500]
