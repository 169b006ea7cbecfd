"""One wheel's files: the reference, the kernel, and what is known of them."""

import inspect
import json
import sys
import threading
from collections import Counter
from collections.abc import Callable
from contextlib import nullcontext, suppress
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..binding import own_randomness, places
from . import nests, sources
from .interface import Axes, Interface

REMEMBERED_SIZES = 4096


class Unvalidated(RuntimeError):
    """A call that the kernel was not validated for. Only a strict model lets this out."""

    def __init__(self, reason: str, detail: str = "") -> None:
        super().__init__(reason, detail)
        self.reason, self.detail = reason, detail

    def __str__(self) -> str:
        return f"The kernel was not validated for this call ({self.reason}). {self.detail}".strip()


class Package:
    def __init__(self, name: str) -> None:
        self.name, self.folder = name, Path(sys.modules[name].__path__[0])
        self.manifest = json.loads((self.folder / "manifest.json").read_text(encoding="utf-8"))
        self.interface = Interface.loads((self.folder / "interface.txt").read_text(encoding="utf-8"))
        self.reference = sources.load(name, "reference")
        self.fallbacks: Counter[str] = Counter()
        self.turn = threading.RLock()  # For calls on the CPU: a kernel file may keep one buffer for all its models.
        self._form_at = lru_cache(REMEMBERED_SIZES)(self._find_form)

    @cached_property
    def make_kernel(self) -> Callable[[], nn.Module]:
        """Built at the first call that needs it, so that the reference runs on a host with no compiler or GPU."""
        with self._adapted():
            return partial(self.instantiate, sources.load(self.name, "kernel").ModelNew, kernel=True)

    @cached_property
    def template(self) -> nn.Module:
        """The reference, to be called on other weights. It keeps only the values that the kernel may rely on."""
        with own_randomness(), torch.inference_mode(False):
            model = self.instantiate(self.reference.Model)
        for path, holder, name in places(model):
            if path not in self.interface.fixed:
                holder[name] = torch.empty_like(holder[name], device="meta")
        return model

    def arguments(self) -> list[Any]:
        return _listed(getattr(self.reference, "get_init_inputs", list)())

    def instantiate(self, kind: Any, *, kernel: bool = False) -> nn.Module:
        with self._adapted() if kernel else nullcontext():
            model = made_on(self.interface.device, lambda: kind(*self.arguments()))
        model.to(self.interface.device).train(self.interface.training[0])
        return model

    def inputs(self, axes: Axes) -> list[Any]:
        device, leaves = self.interface.device, list[Any]()
        outline = nests.split(self._draw(device, axes), leaves)
        return nests.join(outline, (x.detach().to(device) if isinstance(x, torch.Tensor) else x for x in leaves))

    def covers(self, inputs: Any) -> bool:
        if (form := nests.form(nests.settled(inputs, self.interface.ranges))) in self.interface.forms:
            return True
        located = (span.locate(nests.numbers(inputs)) for span in self.interface.spans)
        return any(axes and self._form_at(tuple(axes.items())) == form for axes in located)

    def has_judged_arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        def spelled_out(*args: Any, **kwargs: Any) -> Any:
            bound = inspect.signature(self.reference.Model.__init__).bind(None, *args, **kwargs)
            bound.apply_defaults()
            return _comparable(dict(bound.arguments))

        with own_randomness():
            return bool(spelled_out(*args, **kwargs) == spelled_out(*self.arguments()))

    def fall_back(self, fault: Unvalidated, strict: bool) -> None:
        if strict:
            raise fault
        self.fallbacks[fault.reason] += 1

    def _find_form(self, axes: tuple[tuple[str, Any], ...]) -> str | None:
        with own_randomness(), suppress(RuntimeError, ValueError, AssertionError):  # The task has no such size.
            return nests.form(self._draw("meta", dict(axes)))
        return None

    def _draw(self, device: str, axes: Axes) -> Any:
        drawn = made_on(device, lambda: _listed(self.reference.get_inputs(**axes)))
        return nests.settled(drawn, self.interface.ranges, anyhow=True)

    def _adapted(self) -> Any:
        is_extension = b"load_inline" in (self.folder / "kernel.py").read_bytes()
        return sources.adapted_extensions(self.name) if is_extension else nullcontext()


def made_on(device: str, make: Any) -> Any:
    """Code that uses NumPy or a Generator, or reads values, needs the host."""
    if device != "cpu":
        with suppress(RuntimeError, TypeError), torch.device(device):
            return make()
    return make()


def _listed(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]


def _comparable(value: Any) -> Any:
    """A tensor's values are left out: a model keeps them as weights, which the kernel is given."""
    if isinstance(value, torch.Tensor):
        return value.shape, value.dtype
    if isinstance(value, list | tuple):
        return [_comparable(item) for item in value]
    if isinstance(value, dict):
        return {key: _comparable(item) for key, item in value.items()}
    if hasattr(value, "tolist"):
        return value.tolist()
    if hasattr(value, "__dict__") and not (inspect.isroutine(value) or inspect.isclass(value)):
        return type(value).__name__, _comparable(vars(value))
    return value
