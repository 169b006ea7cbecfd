"""Runs task and kernel files, and makes their models and inputs. For use inside a sandbox only."""

import linecache
import os
import random
import sys
import traceback
from collections.abc import Callable
from contextlib import nullcontext
from types import ModuleType
from typing import Any, TypeVar

import numpy
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from apps.benchmarks.judge import layout, sizes, weights
from apps.benchmarks.judge.verdict import Axes, Mode, Workload

T = TypeVar("T")


class WithoutGpu(TorchFunctionMode):
    """Lets a file that names CUDA be judged on the CPU."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def moved(value: Any) -> Any:
            is_gpu = isinstance(value, str | torch.device) and str(value).partition(":")[0] == "cuda"
            return torch.device("cpu") if is_gpu else value

        if getattr(func, "__name__", "") == "cuda":
            return args[0]
        return func(*map(moved, args), **{key: moved(value) for key, value in (kwargs or {}).items()})


def seed_all(seed: int) -> None:
    torch.manual_seed(seed)
    random.seed(seed)
    numpy.random.seed(seed % 2**32)


def load(source: str, name: str) -> ModuleType:
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = path = os.path.abspath(f"{name}.py")
    linecache.cache[path] = len(source), None, source.splitlines(keepends=True), path  # Triton reads its source here.
    seed_all(0)
    with nullcontext() if torch.cuda.is_available() else WithoutGpu():
        exec(compile(source, path, "exec"), vars(module))
    return module


def init_arguments(task: ModuleType) -> list[Any]:
    return listed(task.get_init_inputs()) if hasattr(task, "get_init_inputs") else []


def instantiate(task: ModuleType, kind: Any, device: str, mode: Mode, seed: int = 0, gain: float = 1.0) -> nn.Module:
    def build() -> Any:
        arguments = init_arguments(task)
        with weights.varied(seed, gain):
            return kind(*arguments)

    model = _made_on(device, seed, build)
    if not isinstance(model, nn.Module):
        raise TypeError(f"{kind.__name__} is not a torch.nn.Module")
    model.to(device).train(mode == Mode.TRAIN)
    return model


def workloads(task: ModuleType, only: int | None = None) -> list[Workload]:
    """A task that lists none has one, with no axes. `only` is a job's `workload`."""
    found = sizes.read(task.WORKLOADS, task.get_inputs) if hasattr(task, "WORKLOADS") else [Workload({}, 1.0)]
    return found if only is None else [sizes.alone(found, only)]


def inputs(task: ModuleType, device: str, seed: int = 0, axes: Axes | None = None) -> list[Any]:
    drawn = _made_on(device, seed, lambda: listed(task.get_inputs(**axes or {})))
    return list(layout.convert(drawn, lambda tensor: tensor.detach().to(device)))


def reference(source: str, device: str, mode: Mode) -> tuple[nn.Module, list[Any]]:
    task = load(source, "task")
    return instantiate(task, task.Model, device, mode), inputs(task, device)


def explain(error: BaseException) -> str:
    """The error, under the lines of the loaded files that led to it."""
    folder = os.getcwd()
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if os.path.dirname(frame.filename) == folder]
    places = [f"  {os.path.basename(f.filename)}, line {f.lineno}, in {f.name}: {f.line}" for f in frames[-4:]]
    message = "".join(traceback.format_exception_only(error)).strip()
    if error.__cause__ and type(error).__module__.startswith("triton"):  # Triton names the cause only at the root.
        message += "\n" + explain(error.__cause__)
    return "\n".join([message, *places]).encode(errors="replace").decode()


def listed(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]


def _made_on(device: str, seed: int, make: Callable[[], T]) -> T:
    """Making tensors where they are needed saves seconds, but code that uses NumPy or a Generator needs the host."""
    if device != "cpu":
        try:
            seed_all(seed)
            with torch.device(device):
                return make()
        except (RuntimeError, TypeError) as error:
            if isinstance(error, torch.OutOfMemoryError):
                raise
    seed_all(seed)
    with WithoutGpu() if device == "cpu" else nullcontext():
        return make()
