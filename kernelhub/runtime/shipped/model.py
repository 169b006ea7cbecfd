"""The part of an exported `ModelNew` that comes before the reference's class."""

from collections.abc import Iterator, Sized
from copy import deepcopy
from operator import is_
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any, ClassVar

import torch
from torch import nn

from ..binding import places
from . import nests
from .bound import Bound, Slot
from .operators import Operators
from .package import Package, Unvalidated

Way = tuple[str, ...]  # The attributes that lead from the model to something.
Setting = tuple[Way, str, Any]  # The way to a module or its configuration, and an attribute with its value.
SIMPLE = (bool, int, float, str, type(None), torch.dtype, FunctionType, BuiltinFunctionType)
BOOKKEEPING = {*vars(nn.Module()), *dir(nn.Module), "strict", "_slot", "_is_as_judged"}


class Watch:
    """Notices, in C loops, that a submodule, weight, mode or setting has been assigned, or a hook added."""

    def __init__(self, model: nn.Module, paths: dict[str, str], settings: list[Setting]) -> None:
        found = {path: (holder, name) for path, holder, name in places(model)}
        entries = [found[path] for path in paths if path in found]
        self.owner, self.tensors = id(model), [holder[name] for holder, name in entries]
        entries += [(vars(_follow(model, way)), name) for way, name, _ in settings]
        for module in model.modules():
            entries += [(module._modules, name) for name in module._modules]
            configurations = [name for name, value in vars(module).items() if _is_configuration(value)]
            entries += [(vars(module), name) for name in {"training", "forward", *configurations} - {"_slot"}]
        self.holders, self.names = [holder for holder, _ in entries], [name for _, name in entries]
        self.values = list(map(dict.get, self.holders, self.names))
        self.empty = [hooks for module in list(model.modules())[1:] for hooks in _hooks(module) if not hooks]

    def holds(self, model: nn.Module) -> bool:
        if id(model) != self.owner or any(self.empty):  # A shallow copy has the same slot.
            return False
        return all(map(is_, map(dict.get, self.holders, self.names), self.values))


class Shipped(nn.Module):
    _package: ClassVar[Package]
    _operators: ClassVar[Operators]
    strict = False  # Whether a call that the kernel was not validated for raises Unvalidated.

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._slot = Slot()
        self._is_as_judged = self._package.has_judged_arguments(args, kwargs)
        self._modules_made, self._settings = _survey(self)

    def forward(self, *inputs: Any, **named: Any) -> Any:
        if named:
            rest = self._package.interface.names[len(inputs) : len(inputs) + len(named)]
            if len(rest) == len(named) and all(name in named for name in rest):
                inputs, named = (*inputs, *[named[name] for name in rest]), {}
        if torch.compiler.is_compiling():
            return self._traced(inputs, named)
        try:
            if named:
                raise Unvalidated("inputs", f"It takes no {', '.join(named)}.")
            slot = self._slot
            bound, watch = slot.bound, slot.watch
            if bound is None or watch is None or not (watch.holds(self) and bound.holds(watch.tensors)):
                bound, watch = self._bind()
            return bound.call(inputs, watch.tensors)
        except Unvalidated as fault:
            self._package.fall_back(fault, self.strict)
        return super().forward(*inputs, **named)

    def refresh(self) -> None:
        """Read the weights and attributes again at the next call. Needed after an edit through `.data`."""
        self._slot.clear()
        own = {id(holder[name]) for _, holder, name in places(self)}
        for key, slot in list(self._operators.slots.items()):
            if own.intersection(key):
                slot.clear()

    def _bind(self) -> tuple[Bound, Watch]:
        self._slot.clear()
        if reason := self._departure():
            raise Unvalidated(reason)
        paths = self._package.interface.weights
        watch = Watch(self, paths, self._settings)
        bound = Bound(self._package, dict(zip(paths, watch.tensors, strict=True)))
        self._slot.bound, self._slot.watch = bound, watch
        return bound, watch

    def _departure(self) -> str:
        """How this model differs from the one that was judged, if it does. torch.compile traces this."""
        if not self._is_as_judged:
            return "constructor arguments"
        for way, kind, count, hooks in self._modules_made:
            module = _follow(self, way)
            if way and (type(module) is not kind or len(module._modules) != count):
                return "submodules"
            if way and _interceptions(module) != hooks:
                return "hooks"
            if module.training not in self._package.interface.training:
                return "mode"
        for way, name, value in self._settings:
            if getattr(_follow(self, way), name, None) != value:
                return "attributes"
        return "" if all(isinstance(x, torch.Tensor) for x in self._at(self._package.interface.weights)) else "weights"

    def _at(self, paths: Any) -> list[Any]:
        return [_follow(self, tuple(path.split("."))) for path in paths]

    def operator_arguments(self, *inputs: Any) -> tuple[Any, ...]:
        """What the wheel's `operator` takes for this call."""
        leaves: list[Any] = []
        nests.split(inputs, leaves)
        return *leaves, self._at(self._operators.steady), self._at(self._package.interface.state), self.strict

    def _traced(self, inputs: tuple[Any, ...], named: dict[str, Any]) -> Any:
        interface = self._package.interface
        if reason := self._departure() or self._untraceable(inputs, named):
            self._operators.count(self._operators.tally, reason, self.strict)
            return super().forward(*inputs, **named)
        arguments = self.operator_arguments(*inputs)
        made = self._operators.forward(*arguments)
        fresh = iter(made if isinstance(made, tuple | list) else [made])
        results = [next(fresh) if source is None else arguments[source] for source in interface.returned]
        return nests.join(interface.outputs, iter(results))

    def _untraceable(self, inputs: tuple[Any, ...], named: dict[str, Any]) -> str:
        interface, leaves = self._package.interface, []  # type: ignore[var-annotated]
        if named or nests.split(inputs, leaves) != interface.inputs:
            return "inputs"
        tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        if any(tensor.device.type != interface.device for tensor in tensors):
            return "device"
        if torch.is_autocast_enabled(interface.device):
            return "autocast or jit tracing"
        differentiable = interface.gradients and not interface.mutated and not interface.state
        if torch.is_grad_enabled() and not differentiable:  # noqa: SIM102
            if any(tensor.requires_grad for tensor in (*tensors, *self._at(interface.weights))):
                return "gradients"
        return "compile" if interface.outputs is None else ""

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        if "_slot" in vars(self):  # The reference's constructor may get here first.
            self.refresh()
        return super()._apply(*args, **kwargs)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        if "_slot" in vars(self):
            self.refresh()  # Tensors that were made in inference mode keep no version.
        super()._load_from_state_dict(*args, **kwargs)


def _hooks(module: nn.Module) -> list[Any]:
    return [module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks]


def _interceptions(module: nn.Module) -> int:
    return sum([len(hooks) for hooks in _hooks(module)]) + ("forward" in module.__dict__)


def _survey(model: nn.Module) -> tuple[list[tuple[Way, type[nn.Module], int, int]], list[Setting]]:
    modules, settings, seen = [], list[Setting](), set[int]()
    for path, module in model.named_modules(remove_duplicate=False):
        way = tuple(path.split(".")) if path else ()
        modules.append((way, type(module), len(module._modules), _interceptions(module)))
        settings += _settings(module, way, seen)
    return modules, settings


def _settings(owner: Any, way: Way, seen: set[int]) -> Iterator[Setting]:
    """Its plain attributes, its class's constants, and those of the objects that it holds, such as a configuration."""
    seen.add(id(owner))
    inherited = {name: value for kind in reversed(type(owner).__mro__) for name, value in vars(kind).items()}
    constants = {name: value for name, value in inherited.items() if _is_simple(value) and not callable(value)}
    for name, value in (constants | vars(owner)).items():
        if name in BOOKKEEPING or name.startswith("__"):
            continue
        if _is_simple(value):
            yield way, name, deepcopy(value)
        elif _is_configuration(value) and id(value) not in seen and isinstance(owner, nn.Module):
            yield from _settings(value, (*way, name), seen)


def _is_simple(value: Any) -> bool:
    if type(value) in (tuple, list):
        return all(map(_is_simple, value))
    return type(value) in SIMPLE and value == value


def _is_configuration(value: Any) -> bool:
    return hasattr(value, "__dict__") and not (callable(value) or isinstance(value, torch.Tensor | ModuleType | Sized))


def _follow(value: Any, way: Way) -> Any:
    for name in way:
        value = getattr(value, name, None)
    return value
