"""Builds a kernel's model on tensors that belong to another, even if it packs them in `__init__`."""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn
from torch.nn.modules import module as modules
from torch.overrides import TorchFunctionMode

Weights = Mapping[str, torch.Tensor]
# The path of the given tensor that stands for each of the model's: by the order of their making, and by their paths.
Plan = tuple[dict[int, str], dict[str, str]]
PLANS: WeakKeyDictionary[Callable[[], nn.Module], Plan] = WeakKeyDictionary()


def places(model: nn.Module) -> Iterator[tuple[str, dict[str, Any], str]]:
    """The path of each parameter, buffer and plain tensor attribute, with the dict that holds it and its key there."""
    for prefix, child in model.named_modules(remove_duplicate=False):
        for holder in (child._parameters, child._buffers, vars(child)):
            for name, value in holder.items():
                if isinstance(value, torch.Tensor):
                    yield f"{prefix}.{name}".lstrip("."), holder, name


def weights_of(model: nn.Module) -> dict[str, torch.Tensor]:
    return {path: holder[name] for path, holder, name in places(model)}


def own_randomness() -> AbstractContextManager[None]:
    """The caller's random numbers go on afterwards as if nothing had been drawn."""
    return torch.random.fork_rng([torch.cuda.current_device()] if torch.cuda.is_initialized() else [])


def bind(make: Callable[[], nn.Module], weights: Weights) -> nn.Module:
    """What `make` returns, on `weights`: matched by path, or else by shape and order. Call again when they change."""
    with own_randomness(), torch.inference_mode(False), torch.no_grad():
        if make not in PLANS:
            PLANS[make] = _plan(make, weights)
        early, late = PLANS[make]
        model = Construction({rank: weights[path] for rank, path in early.items()}).run(make)
        model.requires_grad_(False)
        for path, holder, name in places(model):
            if path in late and _layout(holder[name]) == _layout(weights[late[path]]):
                holder[name] = weights[late[path]]
            elif path in late:
                _fill(holder[name], weights[late[path]])
    return model


class Construction(TorchFunctionMode):
    """Gives tensors their values as they are registered, and skips whatever would initialize them afterwards."""

    def __init__(self, sources: dict[int, torch.Tensor]) -> None:
        super().__init__()
        self.sources, self.thread = sources, threading.get_ident()
        self.registered: list[torch.Tensor] = []
        self.given: dict[int, torch.Tensor] = {}  # By the id of the tensor that has its values,
        self.addresses: dict[int, int] = {}  # and where that one keeps them.

    def run(self, make: Callable[[], nn.Module]) -> nn.Module:
        with (
            modules.register_module_parameter_registration_hook(self._register),
            modules.register_module_buffer_registration_hook(self._register),
            self,
        ):
            return make()

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        target: Any = args[0] if args else kwargs.get("tensor")
        writes = name == "__setitem__" or (name.endswith("_") and not name.endswith(("__", "requires_grad_")))
        if writes and isinstance(target, torch.Tensor) and (id(target) in self.given or self._is_filled(target)):
            return target
        result = func(*args, **kwargs)
        if name == "__set__" and id(target) in self.given and not self._is_filled(target):  # tensor.data = ...
            self._give(target, self.given[id(target)])
        return result

    def _register(self, module: nn.Module, name: str, tensor: torch.Tensor | None) -> None:
        if tensor is None or threading.get_ident() != self.thread:
            return
        if (source := self.sources.get(len(self.registered))) is not None:
            with torch._C.DisableTorchFunction():
                self._give(tensor, source)
        self.registered.append(tensor)

    def _give(self, tensor: torch.Tensor, source: torch.Tensor) -> None:
        if _sizes(tensor) == _sizes(source):
            _fill(tensor, source)
        self.given[id(tensor)], self.addresses[id(tensor)] = source, tensor.untyped_storage().data_ptr()

    def _is_filled(self, tensor: torch.Tensor) -> bool:
        return tensor.untyped_storage().data_ptr() in self.addresses.values()


def _plan(make: Callable[[], nn.Module], weights: Weights) -> Plan:
    """A tensor has no path until its model is finished, so one model is made just to be looked at."""
    rehearsal = Construction({})
    named = weights_of(rehearsal.run(make))
    late = {path: path for path, tensor in named.items() if path in weights and _sizes(tensor) == _sizes(weights[path])}
    found = {id(named[path]): path for path in late}
    spare = {id(tensor): tensor for tensor in (*rehearsal.registered, *named.values()) if id(tensor) not in found}
    taken = {id(weights[path]) for path in late}
    for path, weight in weights.items():
        alike = (
            key for key, tensor in spare.items() if (_sizes(tensor), tensor.dtype) == (_sizes(weight), weight.dtype)
        )
        if id(weight) not in taken and (key := next(alike, None)):
            found[id(spare.pop(key))] = path
            taken.add(id(weight))
    early = {rank: found[id(tensor)] for rank, tensor in enumerate(rehearsal.registered) if id(tensor) in found}
    return early, {path: found[id(tensor)] for path, tensor in named.items() if id(tensor) in found} | late


def _fill(tensor: torch.Tensor, source: torch.Tensor) -> None:
    tensor.data = torch.empty_like(tensor).copy_(source.reshape(tensor.shape))


def _sizes(tensor: torch.Tensor) -> list[int]:
    return [size for size in tensor.shape if size != 1]


def _layout(tensor: torch.Tensor) -> object:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device
