"""Finds out how a kernel may be called, and tries the package that it would be. This runs in the sandbox."""

import importlib
import inspect as introspection
import itertools
import math
import operator
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any

import msgspec
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from apps.benchmarks.export.wheel import Finding, Refused, Wheel
from apps.benchmarks.judge import layout, loading, sizes
from apps.benchmarks.judge.verdict import Axes, Mode, Verdict
from kernelhub.runtime.binding import weights_of
from kernelhub.runtime.shipped import nests
from kernelhub.runtime.shipped.interface import Interface, Span
from kernelhub.runtime.shipped.selftest import STATISTICS

DRAWS = 20  # As many as the judge makes at least.
EXTREME_PROBES = ("huge", "tiny")
CANNOT_REBIND = (
    "The kernel cannot be rebound: given other weights than it was built with, it no longer matches the reference "
    "({}). Keep the reference's parameters as they are, and pack from them into new tensors."
)
REPLACES = (
    "The reference assigns a new tensor to `{}` at each call, which an exported model could not follow. "
    "Update it in place in the task, as with `copy_`."
)
REARRANGES = (
    "The reference changes a list or dict among its inputs, and an exported model would leave the caller's as it was. "
    "Work on a copy of it in the task, and return that if it is needed."
)


def inspect(data: Any, device: str) -> Finding:
    wheel = msgspec.convert(data, Wheel)
    try:
        return Finding(interface=tried(wheel, Survey(wheel, device).interface()).dumps())
    except Refused as refusal:
        return Finding(refusal=str(refusal))


class Survey:
    """What the reference shows. The judge has held the kernel to the same forms, writes and sharing."""

    def __init__(self, wheel: Wheel, device: str) -> None:
        self.job, self.verdict, self.device = wheel.job, wheel.verdict, device
        self.task = loading.load(self.job.task, "task")
        self.model = loading.instantiate(self.task, self.task.Model, device, self.job.mode)
        self.weights = weights_of(self.model)
        self.workloads = [result.axes for result in self.verdict.workloads] or [{}]
        self.ranges = self._ranges()

    def interface(self) -> Interface:
        calls = [Call(self.model, self.weights, self.draw(axes)) for axes in self.workloads]
        first, parameters = calls[0], dict(self.model.named_parameters(remove_duplicate=False))
        buffers = dict(self.model.named_buffers(remove_duplicate=False))
        names = {id(parameter): path for path, parameter in self.model.named_parameters()}
        alike = [call for call in calls if call.inputs == first.inputs]
        has_operator = all((call.outputs, call.returned) == (first.outputs, first.returned) for call in alike)
        return Interface(
            device=self.device,
            capability=torch.cuda.get_device_capability() if self.device == "cuda" else None,
            training=self.modes(),
            gradients=self.job.gradients,
            tolerance=tolerance(self.verdict),
            workloads=tuple(self.workloads),
            forms=tuple(call.form for call in calls),
            spans=tuple(self.spans()),
            ranges=self.ranges,
            names=argument_names(self.model),
            inputs=first.inputs,
            mutated=tuple(sorted({position for call in alike for position in call.mutated})),
            outputs=first.outputs if has_operator else None,
            returned=first.returned,
            weights={path: nests.form(weight) for path, weight in self.weights.items()},
            parameters=tuple(parameters),
            tied=tuple((path, names[id(x)]) for path, x in parameters.items() if names[id(x)] != path),
            attributes=tuple(path for path in self.weights if path not in parameters and path not in buffers),
            state=tuple(path for path in self.weights if any(path in call.state for call in calls)),
        )

    def draw(self, axes: Axes) -> list[Any]:
        return nests.settled(loading.inputs(self.task, self.device, axes=axes), self.ranges, anyhow=True)

    def _ranges(self) -> dict[int, tuple[float, float]]:
        """Where the task draws a number at random, the judge has passed the kernel on many values of it."""

        def numbers(seed: int) -> dict[int, float]:
            leaves: list[Any] = []
            nests.split(loading.inputs(self.task, self.device, seed, self.workloads[0]), leaves)
            return {position: leaf for position, leaf in enumerate(leaves) if not isinstance(leaf, torch.Tensor)}

        first = numbers(0)
        draws = [first, *map(numbers, range(1, DRAWS if first else 0))]
        found = {position: [draw[position] for draw in draws] for position in first}
        return {position: (min(values), max(values)) for position, values in found.items() if len(set(values)) > 1}

    def modes(self) -> tuple[bool, ...]:
        judged, logs = self.job.mode == Mode.TRAIN, []
        for training in (not judged, judged):
            inputs = self.draw(self.workloads[0])
            with suppress(RuntimeError, ValueError), torch.no_grad(), Log() as log:
                self.model.train(training)(*inputs)
            logs.append(log.calls)
        return (judged, not judged) if logs[0] == logs[1] else (judged,)

    def spans(self) -> Iterator[Span]:
        """Only the gaps in which the judge passed the kernel at an unseen size."""
        for low, high in sizes.neighbours(self.workloads):
            unseen = (axes for axes in self.verdict.unseen if axes.keys() == low.keys())
            if passed := [axes for axes in unseen if all(_within(low[a], axes[a], high[a]) for a in low)]:
                steps = _steps(low, high, passed)
                yield Span(low, high, passed[0], steps, self._readings([low, high, passed[0]], list(steps)))

    def _readings(self, points: list[Any], moving: list[str]) -> dict[str, tuple[int, int, int]]:
        found: dict[str, tuple[int, int, int]] = {}
        columns = list(zip(*(nests.numbers(self.draw(axes)) for axes in points), strict=False))
        for axis, (position, numbers) in itertools.product(moving, enumerate(columns)):
            values = [axes[axis] for axes in points]
            slope = (numbers[1] - numbers[0]) // (values[1] - values[0])
            offset = numbers[0] - slope * values[0]
            if slope and all(number == slope * value + offset for number, value in zip(numbers, values, strict=True)):
                found.setdefault(axis, (position, slope, offset))
        return found


class Call:
    """One call of the reference: what it takes, what it writes and what it returns."""

    def __init__(self, model: nn.Module, weights: dict[str, torch.Tensor], inputs: list[Any]) -> None:
        leaves: list[Any] = []
        self.inputs, self.form = nests.split(tuple(inputs), leaves), nests.form(inputs)
        watched = {name: x for name, x in (*enumerate(leaves), *weights.items()) if isinstance(x, torch.Tensor)}
        before = {name: (tensor._version, tensor.detach().clone()) for name, tensor in watched.items()}
        with torch.no_grad():
            result = model(*inputs)
        left: list[Any] = []
        if nests.split(tuple(inputs), left) != self.inputs or not all(map(operator.is_, left, leaves)):
            raise Refused(REARRANGES)
        for path, tensor in model.state_dict(keep_vars=True).items():
            if weights.get(path, tensor) is not tensor:
                raise Refused(REPLACES.format(path))
        written = [name for name, tensor in watched.items() if not _is_same(tensor, *before[name])]
        self.mutated = [name for name in written if isinstance(name, int)]
        self.state = [name for name in written if isinstance(name, str)]
        results = nests.tensors_of(result)
        self.returned = tuple(next((i for i, x in enumerate(leaves) if x is result), None) for result in results)
        given = {tensor.untyped_storage().data_ptr() for tensor in watched.values()}
        fresh = [result for result, source in zip(results, self.returned, strict=True) if source is None]
        self.outputs = None if any(x.untyped_storage().data_ptr() in given for x in fresh) else _outline(result)


class Log(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[str] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.calls.append(f"{func}{nests.form([args, kwargs])}")
        return func(*args, **(kwargs or {}))


def tried(wheel: Wheel, interface: Interface) -> Interface:
    """The interface, with what only running the package shows. Raises Refused."""
    module = _installed(wheel, interface)
    selftest, package = importlib.import_module(f"{wheel.module}.runtime.shipped.selftest"), module.ModelNew._package

    def fault(check: Callable[[], object], *kinds: type[Exception]) -> str:
        try:
            check()
        except (selftest.Failed, module.Unvalidated, *kinds) as error:
            return str(error)
        return ""

    checks = selftest.Checks(module)
    if fault(checks.numerics):  # The judge varies parameters and statistics alone, so a kernel may rely on the rest.
        kept = (path for path in interface.weights if not (path in interface.parameters or path.endswith(STATISTICS)))
        package.interface = replace(package.interface, fixed=tuple(kept))
        checks = selftest.Checks(module)
        if reason := fault(checks.numerics):
            raise Refused(CANNOT_REBIND.format(reason))
    package.interface = replace(package.interface, packs=_packs(checks))
    checks.model.refresh()
    if checks.learned() and (reason := fault(checks.weight_update)):
        raise Refused(CANNOT_REBIND.format(reason))
    if module.operator and fault(lambda: checks.opcheck(("test_schema", "test_faketensor")), Exception):
        package.interface = replace(package.interface, outputs=None)  # Such as a reference that branches on its data.
    if interface.device == "cuda":
        if reason := fault(checks.side_stream):
            raise Refused(f"The kernel does not launch all its work on the current stream ({reason}).")
        package.interface = replace(package.interface, capturable=not fault(checks.graph_replay, RuntimeError))
    return package.interface


def _packs(checks: Any) -> bool:
    """Unless, told nothing of a change to the weights, it gives the very bits that it gives when built again."""
    calls = [checks.draw(axes) for axes in checks.sizes]

    def results() -> list[torch.Tensor]:
        return nests.tensors_of([checks.run(checks.model, checks.model, layout.copy(inputs)) for inputs in calls])

    checks.vary(lambda ours, theirs: ours.data.copy_(theirs))
    unaware = results()
    checks.model.refresh()
    return not all(map(torch.equal, unaware, results()))


def _installed(wheel: Wheel, interface: Interface) -> ModuleType:
    for name, text in wheel.files(interface.dumps()).items():
        path = Path("site", wheel.module, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
    sys.path.insert(0, str(Path("site").resolve()))
    return importlib.import_module(wheel.module)


def tolerance(verdict: Verdict) -> float:
    """Twice the judge's, since here the reference is not exact either."""
    return 2 * max((probe.allowed for probe in verdict.probes if probe.kind not in EXTREME_PROBES), default=1e-4)


def argument_names(model: nn.Module) -> tuple[str, ...]:
    parameters = introspection.signature(model.forward).parameters.values()
    return tuple(item.name for item in itertools.takewhile(lambda p: p.kind == p.POSITIONAL_OR_KEYWORD, parameters))


def _outline(result: Any) -> nests.Outline | None:
    """Of a result that holds only tensors and constants, with its dicts in the order of `nests.tensors_of`."""
    leaves: list[Any] = []
    outline = nests.split(_sorted(result), leaves)
    is_plain = len(leaves) == len(nests.tensors_of(result)) and "('object'," not in repr(outline)
    return outline if is_plain else None


def _sorted(value: Any) -> Any:
    if type(value) is dict:
        return {key: _sorted(value[key]) for key in sorted(value, key=repr)}
    return type(value)(map(_sorted, value)) if type(value) in (tuple, list) else value


def _is_same(tensor: torch.Tensor, version: int, values: torch.Tensor) -> bool:
    """Batch norm updates its statistics, and leaves their versions alone."""
    return tensor._version == version and bool(((tensor == values) | (values != values)).all())


def _steps(low: Any, high: Any, passed: list[Any]) -> dict[str, int]:
    """Where the reference took no odd size, the judge has seen only multiples of what the two ends share."""
    shared = {axis: math.gcd(low[axis], high[axis]) for axis in low if low[axis] != high[axis]}
    return {axis: 1 if any(axes[axis] % step for axes in passed) else step for axis, step in shared.items()}


def _within(low: Any, value: Any, high: Any) -> bool:
    return value == low if low == high else type(value) is int and min(low, high) <= value <= max(low, high)
