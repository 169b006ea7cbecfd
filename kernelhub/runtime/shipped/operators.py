"""The whole call as a torch operator, which is how torch.compile and torch.export see it.

An operator is a function of its inputs and the weights. It checks them when it runs, so that one compiled graph serves
every size, and runs the reference itself where the kernel was not validated.
"""

import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from ..replay import IN_OPERATOR
from . import nests
from .bound import Bound, Slot
from .package import Package, Unvalidated

Tensors = list[torch.Tensor]
AUTOGRAD_KEYS = ("AutogradFunctionality", "AutogradOther", "AutogradNestedTensor", "ADInplaceOrView")
# A graph that torch.compile replays would go on using what was packed from earlier weights.
TAGS = (torch.Tag.cudagraph_unsafe, torch.Tag.needs_exact_strides)


class Operators:
    def __init__(self, package: Package) -> None:
        self.package, self.lock = package, threading.RLock()
        self.slots: dict[tuple[int, ...], Slot] = {}
        interface, namespace = package.interface, package.manifest["namespace"]
        self.steady = tuple(path for path in interface.weights if path not in interface.state)
        with torch.inference_mode(False):
            self.tally = torch.zeros((), dtype=torch.int64, device="cpu")
        self.count = self._define("count", self._count, "(Tensor(a!) tally, str reason, bool strict) -> ()", ["tally"])
        self.count.register_fake(lambda tally, reason, strict: None)
        self.forward: Any = None
        if interface.outputs is not None:
            self._define_forward()
            self.forward = getattr(torch.ops, namespace).forward.default

    def _define(self, name: str, function: Any, schema: str, mutated: list[str]) -> Any:
        name = f"{self.package.manifest['namespace']}::{name}"
        return torch.library.custom_op(name, function, mutates_args=mutated, schema=schema, tags=TAGS)

    def _define_forward(self) -> None:
        interface = self.package.interface
        kinds = list(_kinds(interface.inputs))
        items = [f"{kind}{f'(a{i}!)' * (i in interface.mutated)} a{i}" for i, kind in enumerate(kinds)]
        items += ["Tensor[] weights", f"Tensor{'(s!)' * bool(interface.state)}[] state", "bool strict"]
        results = ", ".join(["Tensor"] * interface.returned.count(None))
        mutated = [*(f"a{i}" for i in interface.mutated), *["state"] * bool(interface.state)]
        forward = self._define("forward", self._forward, f"({', '.join(items)}) -> ({results})", mutated)
        forward.register_fake(self._fake_forward)
        if interface.gradients and not mutated:
            schema = f"(Tensor[] gradients, {', '.join(items)}) -> Tensor[]"
            self.backward = self._define("backward", self._backward, schema, [])
            self.backward.register_fake(
                lambda _, *arguments: [x.new_empty(x.shape) for x in self._learning(arguments[:-3], arguments[-3])]
            )
            forward.register_autograd(self._differentiate, setup_context=_save)

    def _count(self, tally: torch.Tensor, reason: str, strict: bool) -> None:
        self.package.fall_back(Unvalidated(reason), strict)
        tally.add_(1)  # A compiler would drop an operator that writes nothing.

    def _forward(self, *arguments: Any) -> Any:
        *leaves, weights, state, strict = arguments
        with torch.no_grad():
            try:
                result = self._call(self._bound(weights, state), leaves, weights, state)
            except Unvalidated as fault:
                self.package.fall_back(fault, strict)
                result = self._reference(leaves, weights, state)
        return _results(_apart(self._fresh(result), [*leaves, *weights, *state]))

    def _fake_forward(self, *arguments: Any) -> Any:
        *leaves, weights, state, _ = arguments
        with _disable_current_modes():
            assert self.package.template
        with torch.no_grad():
            return _results([x.new_empty(x.shape) for x in self._fresh(self._reference(leaves, weights, state))])

    def _backward(self, gradients: Tensors, *arguments: Any) -> Tensors:
        """An operator keeps nothing for later, so this runs the forward pass again."""
        *leaves, weights, state, _ = arguments
        with _with_autograd():
            leaves = [_learner(leaf) for leaf in leaves]
            try:
                bound = self._bound(weights, state)
                result = self._call(bound, leaves, weights, state)
                used = [bound.aliases[path] for path in self.steady]
            except Unvalidated:  # The forward pass has counted it.
                used = [_learner(weight) for weight in weights]
                result = self._reference(leaves, used, state)
            pairs = [pair for pair in zip(self._fresh(result), gradients, strict=True) if pair[0].requires_grad]
            outputs, cotangents = zip(*pairs, strict=True)
            found = torch.autograd.grad(outputs, self._learning(leaves, used), cotangents, materialize_grads=True)
        return _apart([gradient.detach() for gradient in found], [*gradients, *leaves, *weights])

    def _differentiate(self, context: Any, *gradients: torch.Tensor) -> tuple[Any, ...]:
        *leaves, weights, state, strict = nests.join(context.outline, _restored(context))
        found = iter(self.backward(list(gradients), *leaves, weights, state, strict))
        of_leaves = [next(found) if _is_float(leaf) else None for leaf in leaves]
        of_weights = [next(found) if learns else None for learns in self._learned(weights)]
        return *of_leaves, of_weights, [], None

    def _learned(self, weights: Tensors) -> list[bool]:
        parameters = self.package.interface.parameters
        return [path in parameters and _is_float(weight) for path, weight in zip(self.steady, weights, strict=True)]

    def _learning(self, leaves: Sequence[Any], weights: Tensors) -> Tensors:
        learned = [weight for weight, learns in zip(weights, self._learned(weights), strict=True) if learns]
        return [*filter(_is_float, leaves), *learned]

    def _named(self, weights: Tensors, state: Tensors) -> dict[str, torch.Tensor]:
        found = dict(zip((*self.steady, *self.package.interface.state), (*weights, *state), strict=True))
        return {path: found[path] for path in self.package.interface.weights}

    def _bound(self, weights: Tensors, state: Tensors) -> Bound:
        named = self._named(weights, state)
        tensors = list(named.values())
        if (key := tuple(map(id, tensors))) not in self.slots:
            self.slots[key] = Slot()
            for tensor in tensors:
                weakref.finalize(tensor, self.slots.pop, key, None)
        slot = self.slots[key]
        if slot.bound is None or not slot.bound.holds(tensors):
            slot.clear()
            slot.bound = Bound(self.package, named, detached=True)
        return slot.bound

    def _call(self, bound: Bound, leaves: list[Any], weights: Tensors, state: Tensors) -> Any:
        token = IN_OPERATOR.set(True)
        try:
            inputs = nests.join(self.package.interface.inputs, iter(leaves))
            return bound.call(inputs, list(self._named(weights, state).values()))
        finally:
            IN_OPERATOR.reset(token)

    def _reference(self, leaves: list[Any], weights: Tensors, state: Tensors) -> Any:
        inputs = nests.join(self.package.interface.inputs, iter(leaves))
        with self.lock:
            named = self._named(weights, state)
            return torch.func.functional_call(self.package.template, named, inputs, tie_weights=False)

    def _fresh(self, result: Any) -> Tensors:
        """The results that are not inputs, in one order whatever the order of a dict's keys."""
        pairs = zip(nests.tensors_of(result), self.package.interface.returned, strict=True)
        return [tensor for tensor, source in pairs if source is None]


def _kinds(outline: nests.Outline) -> Iterator[str]:
    if isinstance(outline, str):
        yield outline
    elif outline[0] in ("tuple", "list", "dict"):
        for item in outline[1]:
            yield from _kinds(item[1] if outline[0] == "dict" else item)


def _results(tensors: Tensors) -> Any:
    return tuple(tensors) if len(tensors) > 1 else next(iter(tensors), None)


def _apart(results: Tensors, others: list[Any]) -> Tensors:
    """Contiguous, as the fake results are, and each in memory of its own."""
    taken = {x.untyped_storage().data_ptr() for x in others if isinstance(x, torch.Tensor)}
    made = []
    for result in results:
        if result.untyped_storage().data_ptr() in taken or result.storage_offset() or not result.is_contiguous():
            result = result.clone(memory_format=torch.contiguous_format)
        taken.add(result.untyped_storage().data_ptr())
        made.append(result)
    return made


def _is_float(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point()


def _learner(value: Any) -> Any:
    return value.detach().requires_grad_() if _is_float(value) else value


def _save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    leaves: list[Any] = []
    ctx.outline = nests.split(tuple(inputs), leaves)
    ctx.numbers = [None if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]
    ctx.save_for_backward(*(leaf for leaf in leaves if isinstance(leaf, torch.Tensor)))


def _restored(context: Any) -> Iterator[Any]:
    tensors = iter(context.saved_tensors)
    return (next(tensors) if number is None else number for number in context.numbers)


@contextmanager
def _with_autograd() -> Iterator[None]:
    """The dispatcher turns autograd off inside an operator."""
    excluded = torch._C._dispatch_tls_local_exclude_set()
    for name in AUTOGRAD_KEYS:
        excluded = excluded.remove(getattr(torch._C.DispatchKey, name))
    with torch._C._ForceDispatchKeyGuard(torch._C._dispatch_tls_local_include_set(), excluded), torch.enable_grad():
        yield
