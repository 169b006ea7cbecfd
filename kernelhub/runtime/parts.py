"""A kernel file inside another: a winner of a smaller task, or the best kernel for some sizes."""

import hashlib
import linecache
import sys
from collections.abc import Callable
from functools import cache, partial
from types import ModuleType
from typing import Any

import torch
from torch import nn

from .binding import Weights, bind, own_randomness, weights_of


class Part:
    def __init__(self, task: str, kernel: str) -> None:
        builtins = sys._getframe(1).f_builtins  # An exported package resolves its imports through these.
        with own_randomness():
            self.task = _load(task, builtins)
            self.kernel = _load(kernel, builtins | {"__import__": partial(self._import, builtins["__import__"])})
        self.maker = cache(lambda device: partial(self._make, device))

    def on(self, weights: Weights | nn.Module, device: torch.device, *, training: bool) -> Callable[..., Any]:
        """The kernel's forward pass, on tensors that are named as its own task names them."""
        given = weights_of(weights) if isinstance(weights, nn.Module) else weights
        return bind(self.maker(device), given).train(training).forward

    def _import(self, usual: Callable[..., ModuleType], name: str, *args: Any, **kwargs: Any) -> ModuleType:
        return self.task if name == "task" else usual(name, *args, **kwargs)

    def _make(self, device: torch.device) -> nn.Module:
        with device:
            arguments: Any = getattr(self.task, "get_init_inputs", list)()
            listed = [] if arguments is None else arguments if isinstance(arguments, list | tuple) else [arguments]
            return self.kernel.ModelNew(*listed).to(device)


def _load(source: str, builtins: dict[str, Any]) -> ModuleType:
    name = f"{__name__}_{hashlib.sha256(source.encode()).hexdigest()[:16]}".replace(".", "_")
    module = sys.modules[name] = ModuleType(name)
    vars(module).update(__file__=(path := f"{name}.py"), __builtins__=builtins)
    linecache.cache[path] = len(source), None, source.splitlines(keepends=True), path  # Triton reads its source here.
    exec(compile(source, path, "exec"), vars(module))
    return module
