"""Runs a reference in float64, whatever types it names, and takes a census of its operators."""

from collections import Counter
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map
from torch.utils.flop_counter import flop_registry

from apps.benchmarks.judge import compare

SATURATING = ("sigmoid", "tanh", "erf", "exp", "_softmax")
RANKING = ("sort", "topk")
NARROW = (torch.float32, torch.float16, torch.bfloat16)
WIDER = {**dict.fromkeys(NARROW, torch.float64), torch.complex64: torch.complex128}


def widen(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.to(WIDER[value.dtype]) if value.dtype in WIDER else value
    return WIDER.get(value, value) if isinstance(value, torch.dtype) else value


def is_same(wide: torch.Tensor, narrow: torch.Tensor) -> bool:
    if wide.shape != narrow.shape:
        return False
    if narrow.element_size() == 1:
        return not compare.difference(wide, narrow)
    return all((a == b).all() for _, (a, b) in compare.chunks(wide, narrow))


def widen_model(model: nn.Module) -> nn.Module:
    for module in model.double().modules():
        vars(module).update({k: widen(v) for k, v in vars(module).items() if isinstance(v, torch.Tensor)})
    return model


def _is_slow_in_cudnn(func: Any, args: Any) -> bool:
    """A transposed convolution in float64. torch's own is a matrix product for each sample, within 32-bit indices."""
    return func is torch.ops.aten.convolution.default and args[6] and args[0][0, 0].numel() * args[1][0].numel() < 2**31


class Eager(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Skipping it means importing it, which takes seconds.


class InFloat64(Eager):
    """With `jitter`, results that `dtype` would have to round are moved by that much, to show which ties are close."""

    def __init__(self, jitter: float = 0.0, dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        self.jitter, self.dtype = jitter, dtype

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch.backends.cudnn.flags(enabled=False) if _is_slow_in_cudnn(func, args) else nullcontext():
            result = func(*tree_map(widen, args), **tree_map(widen, kwargs or {}))
        if func.is_view or func._schema.is_mutable:
            return result
        name = func.overloadpacket.__name__
        if not self.jitter:
            return tree_map(widen, result)
        if name in RANKING and not (kwargs or {}).get("stable"):
            # These promise no order among equal values, so any order is a tie.
            keys = args[0].double()
            keys = keys + (keys.abs() * 1e-12 + 1e-200) * torch.rand_like(keys)
            return result[0], func(keys, *args[1:], **(kwargs or {}))[1]
        return tree_map(partial(self._shake, always=name in SATURATING), result)

    def _shake(self, value: Any, *, always: bool) -> Any:
        value = widen(value)
        if not isinstance(value, torch.Tensor) or value.dtype != torch.float64:
            return value
        moving = value.isfinite() & (value != 0)
        if not (moving if always else moving & (value.to(self.dtype) != value)).any():
            return value
        size = value.abs() + value[moving].abs().median()
        return torch.where(moving, value + self.jitter * size * (2 * torch.rand_like(value) - 1), value)


class Census(Eager):
    def __init__(self) -> None:
        super().__init__()
        self.operators: Counter[str] = Counter()
        self.flops = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, packet = func(*args, **(kwargs or {})), func.overloadpacket
        if not func.is_view and packet.__name__ != "_unsafe_view":
            self.operators[packet.__name__] += 1
        if packet in flop_registry:
            self.flops += flop_registry[packet](*args, **(kwargs or {}), out_val=result)
        elif packet.__name__ == "_scaled_dot_product_flash_attention_for_cpu":
            self.flops += 4 * args[0].numel() * args[1].shape[-2]
        return result
