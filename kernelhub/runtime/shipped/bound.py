"""The kernel on one set of weights, behind the checks that every call passes. This is the hot path."""

import threading
from functools import cache
from operator import attrgetter
from typing import Any
from weakref import WeakSet

import torch
from torch.autograd import forward_ad
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

from ..binding import bind, weights_of
from . import nests
from .package import REMEMBERED_SIZES, Package, Unvalidated

VERSION, ADDRESS = attrgetter("_version"), torch.Tensor.data_ptr


class Bound:
    """With `detached` it holds no reference to the weights themselves, so that their end can be its end."""

    def __init__(self, package: Package, weights: dict[str, torch.Tensor], *, detached: bool = False) -> None:
        self.package, self.interface = package, package.interface
        _check_weights(package, weights)
        # While these live, no later tensor can take a weight's address and pass for it.
        self.aliases = {path: self._alias(path, weight) for path, weight in weights.items()}
        self.weights = self.aliases if detached else weights
        self.kind, self.seen = self.interface.device, dict[tuple[Any, ...], Any]()  # What runs each kind of call.
        self.stamp(list(weights.values()))
        self.model: Any = None
        self.device: torch.device | None = None
        self.stream: torch.cuda.Stream | None = None
        self.raw_stream, self.was_captured, self.lock = -1, False, threading.RLock()

    def stamp(self, tensors: list[torch.Tensor]) -> None:
        moved = list(map(ADDRESS, tensors)) != list(map(ADDRESS, self.weights.values()))
        all_matter = self.interface.packs or moved or _untied(self.package, self.weights)
        self.watched = [
            index
            for index, (path, tensor) in enumerate(zip(self.weights, tensors, strict=True))
            if (all_matter or path in self.interface.fixed or tensor.device.type != self.kind)
            and not (path in self.interface.state or tensor.is_inference())
        ]
        if self.watched:
            _watching().add(self)
        self.addresses = list(map(ADDRESS, tensors))
        self.versions = list(map(VERSION, map(tensors.__getitem__, self.watched)))

    def holds(self, tensors: list[torch.Tensor]) -> bool:
        if self.addresses != list(map(ADDRESS, tensors)):
            return False
        return not self.watched or self.versions == list(map(VERSION, map(tensors.__getitem__, self.watched)))

    def call(self, inputs: tuple[Any, ...], tensors: list[torch.Tensor]) -> Any:
        """Raises Unvalidated before the kernel has done anything."""
        if torch.is_autocast_enabled(self.kind) or torch._C._is_tracing():
            raise Unvalidated("autocast or jit tracing")
        if not self.interface.gradients and torch.is_grad_enabled():
            self._check_no_gradients(inputs)
        if forward_ad._current_level >= 0:
            raise Unvalidated("gradients", "It has no forward-mode derivative.")
        if self.interface.mutated:
            self._check_apart(inputs)
        try:
            key = nests.key(inputs)
        except RuntimeError as error:
            raise Unvalidated("inputs", str(error)) from error
        if (forward := self.seen.get(key)) is None:
            return self._first_call(key, inputs, tensors)
        return self._launch(forward, inputs)

    def _first_call(self, key: tuple[Any, ...], inputs: tuple[Any, ...], tensors: list[torch.Tensor]) -> Any:
        device = self._device_of(inputs)
        if self.kind == "cuda" and torch.cuda.is_current_stream_capturing():
            raise Unvalidated("capture", "Call the model once at these sizes, with these weights, before capturing.")
        if not self.package.covers(inputs):
            forms = "; ".join(self.interface.forms)
            raise Unvalidated("inputs", f"They are {nests.form(inputs)}. The workloads have {forms}.")
        with self.lock:
            model: Any = self._build(device) if self.model is None else self.model
        result = self._launch(model, inputs)
        if len(self.seen) >= 4 * REMEMBERED_SIZES:
            self.seen.clear()
        forward = model if model._forward_pre_hooks or model._forward_hooks else model.forward
        self.seen[key] = (hasattr(model, "prepared_for") and model.prepared_for(*inputs)) or forward
        self.stamp(tensors)  # A first call may move weights, as cuDNN does those of an LSTM.
        return result

    def _build(self, device: torch.device) -> torch.nn.Module:
        with torch.cuda.device(device.index if self.kind == "cuda" else -1):
            weights = {path: tensor.to(device) for path, tensor in self.weights.items()}
            self.model, self.device = bind(self.package.make_kernel, weights), device
        self.index = device.index
        return self.model

    def _launch(self, forward: Any, inputs: tuple[Any, ...]) -> Any:
        if self.kind == "cpu":
            with self.package.turn:
                return forward(*inputs)
        if torch._C._cuda_getDevice() != (index := self.index):
            with torch.cuda.device(index):
                return self._launch(forward, inputs)
        with self.lock:  # A kernel may keep buffers between calls, so threads and streams take turns.
            stream = torch._C._cuda_getCurrentRawStream(index)
            if stream and torch._C._cuda_isCurrentStreamCapturing():
                if not self.interface.capturable:
                    raise Unvalidated("capture", "This kernel cannot be recorded in a CUDA graph.")
                self.was_captured = True
            elif stream != self.raw_stream:
                earlier, self.stream, self.raw_stream = self.stream, torch.cuda.current_stream(), stream
                if earlier is not None:
                    self.stream.wait_stream(earlier)
            return forward(*inputs)

    def _device_of(self, inputs: tuple[Any, ...]) -> torch.device:
        settled = [tensor for path, tensor in self.weights.items() if path not in self.interface.attributes]
        devices = {tensor.device for tensor in (*nests.tensors_of(inputs), *settled)} | ({self.device} - {None})
        device = next(iter(devices), None) or torch.empty(0, device=self.kind).device
        if len(devices) > 1 or device.type != self.kind:
            raise Unvalidated("device", f"It needs all on one {self.kind} device, not on {sorted(map(str, devices))}.")
        if self.kind == "cuda" and torch.cuda.get_device_capability(device) != self.interface.capability:
            raise Unvalidated("device", f"It needs compute capability {self.interface.capability}.")
        return device

    def _check_no_gradients(self, inputs: tuple[Any, ...]) -> None:
        if any(tensor.requires_grad for tensor in (*self.weights.values(), *nests.tensors_of(inputs))):
            raise Unvalidated("gradients", "It has no backward pass. Call it under torch.no_grad().")

    def _check_apart(self, inputs: tuple[Any, ...]) -> None:
        leaves: list[Any] = []
        nests.split(inputs, leaves)
        tensors = [(i, x) for i, x in enumerate(leaves) if isinstance(x, torch.Tensor) and nests.is_plain(x)]
        for position, written in tensors:
            if position in self.interface.mutated and any(i != position and _overlap(written, x) for i, x in tensors):
                raise Unvalidated("inputs", "One that is written shares memory with another.")

    def _alias(self, path: str, weight: torch.Tensor) -> torch.Tensor:
        if path not in self.interface.parameters:
            return weight.detach()
        with torch.inference_mode(weight.is_inference()):
            learns = self.interface.gradients and weight.is_floating_point()
            return torch.nn.Parameter(weight.detach(), requires_grad=learns)


class Slot:
    """Holds the current Bound of a model. A copy or a pickle of it is empty."""

    def __init__(self) -> None:
        self.bound: Bound | None = None
        self.watch: Any = None
        self.captured: list[Bound] = []  # A CUDA graph may still read what these packed.

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Slot, ()

    def clear(self) -> None:
        if self.bound and self.bound.was_captured:
            self.captured.append(self.bound)
        self.bound = self.watch = None


@cache
def _watching() -> WeakSet[Bound]:
    """Those that an optimizer's step makes stale. A fused optimizer leaves its parameters' versions as they were."""
    bounds: WeakSet[Bound] = WeakSet()

    def expire(optimizer: Optimizer, *_: object) -> None:
        groups = optimizer.param_groups
        stepped = {ADDRESS(x) for group in groups for x in group["params"] if nests.is_plain(x)} if bounds else set()
        for bound in [bound for bound in bounds if not stepped.isdisjoint(bound.addresses)]:
            bound.addresses = []

    register_optimizer_step_post_hook(expire)
    return bounds


def _untied(package: Package, weights: dict[str, torch.Tensor]) -> list[tuple[str, str]]:
    return [pair for pair in package.interface.tied if ADDRESS(weights[pair[0]]) != ADDRESS(weights[pair[1]])]


def _check_weights(package: Package, weights: dict[str, torch.Tensor]) -> None:
    interface = package.interface
    for path, wanted in interface.weights.items():
        if (form := nests.form(weights[path])) != wanted:
            raise Unvalidated("weights", f"{path} is {form}, not {wanted}.")
    for path, other in _untied(package, weights):
        if not torch.equal(weights[path], weights[other].to(weights[path].device)):
            raise Unvalidated("weights", f"{path} is no longer tied to {other}.")
    for path in interface.fixed:
        if weights[path].device.type == interface.device:
            initial = weights_of(package.template)[path].to(weights[path].device)
            if not torch.allclose(weights[path], initial, rtol=1e-5, atol=1e-6, equal_nan=True):
                raise Unvalidated("weights", f"{path} no longer has the values that the constructor gives it.")


def _overlap(first: torch.Tensor, second: torch.Tensor) -> bool:
    def end(x: torch.Tensor) -> int:
        return x.data_ptr() + x.itemsize * (
            1 + sum((n - 1) * step for n, step in zip(x.shape, x.stride(), strict=True))
        )

    return first.data_ptr() < end(second) and second.data_ptr() < end(first)
