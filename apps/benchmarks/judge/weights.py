"""Varies a model's weights while it is being built, so that a kernel which packs them in `__init__` packs the same."""

import hashlib
import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

STATISTICS = ("running_mean", "running_var")
UNINITIALIZED = ("empty", "empty_like", "new_empty")
RESETS = ("fill_", "zero_", "constant_", "copy_", "__setitem__")
RANDOM = ("kaiming_uniform_", "normal_")
DRAWING = re.compile("rand|uniform|normal|bernoulli|exponential")
SPREAD = 0.25


class Variation(TorchFunctionMode):
    """Adds noise to constant-filled parameters and norm statistics, and multiplies random matrices by `gain`.

    A tensor's noise depends on the seed, its role, size and constant, and on how many like it came before. It does
    not depend on names, or on how often the tensor is reset.
    """

    def __init__(self, seed: int, gain: float) -> None:
        super().__init__()
        self.seed, self.gain = seed, gain
        self.watched: dict[int, tuple[torch.Tensor, str]] = {}
        self.ranks: dict[tuple[int, tuple[str, int, float]], int] = {}
        self.constants: dict[int, float] = {}
        self.typed: dict[int, torch.Tensor] = {}  # Single numbers that were worked out from literals alone.
        self.counts: Counter[tuple[str, int, float]] = Counter()

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **(kwargs or {})), getattr(func, "__name__", "")
        target = args[0] if args else (kwargs or {}).get("tensor")
        if isinstance(result, torch.Tensor) and result.numel() == 1:
            operands = [item for item in args[name in RESETS :] if isinstance(item, torch.Tensor)]
            if DRAWING.search(name) or any(item.data_ptr() not in self.typed for item in operands):
                self.typed.pop(result.data_ptr(), None)
            else:
                self.typed[result.data_ptr()] = result
        if name in UNINITIALIZED and result.is_floating_point():
            result.data.fill_(torch.nan)  # What fresh memory holds might look like a constant in one process only.
        elif name in RANDOM and self.gain != 1 and result.dim() > 1:
            result.data.mul_(self.gain)
        elif name == "__set__" and isinstance(target, nn.Parameter) and isinstance(args[1], torch.Tensor):
            self.watch(target, "parameter")
        elif name in RESETS and isinstance(target, torch.Tensor) and target.data_ptr() in self.watched:
            self._vary(*self.watched[target.data_ptr()])
        if DRAWING.search(name) and isinstance(target, torch.Tensor) and target.data_ptr() in self.watched:
            self.constants.pop(id(self.watched[target.data_ptr()][0]), None)
        return result

    def watch(self, tensor: torch.Tensor, role: str) -> None:
        if tensor.is_floating_point() and tensor.numel() and not tensor.is_meta and tensor.layout == torch.strided:
            self.watched[tensor.data_ptr()] = tensor, role
            self._vary(tensor, role)

    def _vary(self, tensor: torch.Tensor, role: str) -> None:
        data = tensor.data
        low, high = torch.stack(torch.aminmax(data.float())).tolist()
        self.constants.pop(id(tensor), None)
        if low != high or (data.numel() == 1 and not self._is_typed(data, low)):
            return
        self.constants[id(tensor)] = low
        key = (role, data.numel(), float(f"{low:.2g}"))
        if (id(tensor), key) not in self.ranks:
            self.ranks[id(tensor), key] = self.counts[key]
            self.counts[key] += 1
        digest = hashlib.sha256(repr((self.seed, key, self.ranks[id(tensor), key])).encode()).digest()
        generator = torch.Generator().manual_seed(int.from_bytes(digest[:7]))
        noise = torch.rand(data.numel(), generator=generator, dtype=torch.float32, device="cpu") * 2 - 1
        with torch._C.DisableTorchFunction():
            data.copy_((low + SPREAD * (abs(low) or 1) * noise).view(data.shape))

    def _is_typed(self, number: torch.Tensor, value: float) -> bool:
        """As against drawn, or computed from other weights. torch.Tensor([0.5]) goes unseen, but is a round number."""
        is_known = self.typed.pop(number.data_ptr(), None) is not None
        return is_known or torch.tensor(float(f"{value:.4g}"), dtype=number.dtype).item() == value


@contextmanager
def varied(seed: int, gain: float) -> Iterator[None]:
    variation, create, copy = Variation(seed, gain), nn.Parameter.__new__, nn.Parameter.__deepcopy__

    def create_watched(cls: type[nn.Parameter], *args: Any, **kwargs: Any) -> Any:
        parameter = create(cls, *args, **kwargs)
        variation.watch(parameter, "parameter")
        return parameter

    def copy_watched(parameter: nn.Parameter, memo: dict[int, Any]) -> Any:
        """Layers that are cloned, as a transformer's are, would otherwise all hold the same weights."""
        is_new, twin = id(parameter) not in memo, copy(parameter, memo)
        if is_new and id(parameter) in variation.constants:
            twin.data.fill_(variation.constants[id(parameter)])
        return twin

    def on_buffer(module: nn.Module, name: str, buffer: torch.Tensor | None) -> None:
        if buffer is not None and name in STATISTICS:
            variation.watch(buffer, name)

    with (
        patch.multiple(nn.Parameter, __new__=staticmethod(create_watched), __deepcopy__=copy_watched),
        nn.modules.module.register_module_buffer_registration_hook(on_buffer),
        variation,
    ):
        yield
