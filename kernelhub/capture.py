"""Writes a task from a live module, with the shapes that it really sees. It needs PyTorch, and no hub.

with capture(model.layers[0]) as seen:
    serve(requests)
seen.write("layer.py")
"""

import inspect
import keyword
import math
import re
import sys
import uuid
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

from apps.benchmarks.judge.sizes import MAX_WORKLOADS
from kernelhub import sampling
from kernelhub.runtime.binding import own_randomness, weights_of
from kernelhub.transcribing import BOOKKEEPING, Transcript

MOST_KINDS = 4


class CaptureError(ValueError):
    pass


@dataclass
class Kind:
    """Calls that differ in their sizes alone. `{0}` and so on stand for those in its arguments' expressions."""

    labels: list[str]  # A name for each size.
    counts: Counter[tuple[int, ...]] = field(default_factory=Counter)
    arguments: dict[str, str] = field(default_factory=dict)  # From the largest call.

    def axes(self) -> dict[str, int]:
        """Each distinct way in which a size varies, and the first size that does so."""
        columns = list(zip(*self.counts, strict=True))
        return {self.labels[columns.index(column)]: columns.index(column) for column in columns if len(set(column)) > 1}

    def expressions(self) -> dict[str, str]:
        columns = list(zip(*self.counts, strict=True))
        sizes = [self.labels[columns.index(column)] if len(set(column)) > 1 else column[0] for column in columns]
        return {name: text.format(*sizes) for name, text in self.arguments.items()}


class Recording:
    def __init__(self, module: nn.Module, imports: Sequence[str]) -> None:
        self.module, self.imports = module, imports
        self.signature = inspect.signature(module.forward)
        self.kinds: dict[str, Kind] = {}
        self.positional: list[str] = []
        self.problem = ""

    def record(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """A problem is kept for later, since the model must go on running."""
        try:
            if any(map(torch.is_autocast_enabled, ("cuda", "cpu"))):
                raise CaptureError("it ran under autocast. Give it and its inputs the dtype that is wanted instead")
            self._count(self._named(args, kwargs))
        except (CaptureError, sampling.Unsupported) as error:
            self.problem = self.problem or str(error)

    def source(self) -> str:
        """The task file, which has been run beside the module at each workload. Raises CaptureError."""
        name = type(self.module).__name__
        if self.problem or not self.kinds:
            reason = self.problem or "it was never called. Call the module itself, not its `forward`"
            raise CaptureError(f"{name} cannot be captured: {reason}.")
        try:
            transcript, workloads = Transcript.of(self.module, self.imports), self._workloads()
        except sampling.Unsupported as error:
            raise CaptureError(f"{name} cannot be captured: {error}.") from error
        mode = " --mode train" * self.module.training
        calls = sum(count for _, count in workloads)
        sections = [
            f'"""{name}\n\nCaptured from {calls:,} calls, with random values. Use: kernelhub optimize FILE{mode}\n"""',
            transcript.text(self._forward()),
            self._inputs(workloads),
            "def get_init_inputs():\n    return []\n",
        ]
        text = sections[0] + "\n\n" + "\n\n\n".join(sections[1:])
        try:
            self._verify(text, [axes for axes, _ in workloads])
        except Exception as error:
            left_out = "".join(f"\n  left out: {item}" for item in transcript.left_out)
            raise CaptureError(
                f"{name} cannot be captured: its copy does not do the same. {type(error).__name__}: {error}{left_out}"
            ) from error
        return text

    def write(self, path: str | Path) -> None:
        Path(path).write_text(self.source(), encoding="utf-8")

    def _named(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        parameters = self.signature.parameters.values()
        names = [item.name for item in parameters if item.kind in (item.POSITIONAL_ONLY, item.POSITIONAL_OR_KEYWORD)]
        by_position = [*names, *(f"input{index}" for index in range(len(names), len(args)))][: len(args)]
        self.positional = max(self.positional, by_position, key=len)
        if odd := [name for name in kwargs if not name.isidentifier() or keyword.iskeyword(name)]:
            raise CaptureError(f"{odd[0]!r} cannot be the name of an argument")
        return dict(zip(by_position, args, strict=True)) | dict(sorted(kwargs.items()))

    def _count(self, arguments: dict[str, Any]) -> None:
        sizes: list[tuple[str, int]] = []
        outline = repr({name: sampling.spelled(value, name, sizes, values=False) for name, value in arguments.items()})
        if outline not in self.kinds and len(self.kinds) == MOST_KINDS:
            raise CaptureError(f"its calls are of over {MOST_KINDS} kinds, which differ in more than sizes: {outline}")
        kind = self.kinds.setdefault(outline, Kind([re.sub(r"\W+", "_", label)[-40:] for label, _ in sizes]))
        key = tuple(size for _, size in sizes)
        if key not in kind.counts and all(_volume(key) >= _volume(other) for other in kind.counts):
            sizes.clear()  # Only now are values read, which waits for the device.
            kind.arguments = {name: sampling.spelled(value, name, sizes) for name, value in arguments.items()}
        kind.counts[key] += 1

    def _workloads(self) -> list[tuple[dict[str, Any], int]]:
        """Past the judge's limit, the extremes and the most frequent stay, and each other counts for its nearest."""
        found = []
        for letter, kind in zip("abcd", self.kinds.values(), strict=False):
            ranked = [min(kind.counts, key=_volume), max(kind.counts, key=_volume)]
            kept = list(dict.fromkeys([*ranked, *dict(kind.counts.most_common())]))[: MAX_WORKLOADS // len(self.kinds)]
            counts: dict[tuple[int, ...], int] = defaultdict(int)
            for key, count in kind.counts.items():
                counts[min(kept, key=lambda other, key=key: _distance(key, other))] += count  # type: ignore[misc]
            call = {"call": letter} if len(self.kinds) > 1 else {}
            axes = kind.axes()
            found += [
                (call | {axis: key[axes[axis]] for axis in axes}, counts[key]) for key in sorted(counts, key=_volume)
            ]
        return found

    def _names(self) -> list[str]:
        seen = [name for kind in self.kinds.values() for name in kind.arguments]
        return list(
            dict.fromkeys([*self.positional, *(name for name in self.signature.parameters if name in seen), *seen])
        )

    def _forward(self) -> str:
        names = self._names()
        passed = ", ".join(name if name in self.positional else f"{name}={name}" for name in names)
        return f"def forward({', '.join(['self', *names])}):\n    return super().forward({passed})"

    def _default(self, name: str) -> str:
        parameter = self.signature.parameters.get(name)
        if parameter is None or not isinstance(parameter.default, sampling.PLAIN):
            raise CaptureError(f"Only some calls pass `{name}`, and it has no plain default. Pass it in all of them.")
        return sampling.literal(parameter.default)

    def _inputs(self, workloads: list[tuple[dict[str, Any], int]]) -> str:
        defaults: dict[str, Any] = {}
        for axes, _ in sorted(workloads, key=lambda workload: workload[1]):
            defaults |= axes
        lines = [f"def get_inputs({', '.join(f'{axis}={value!r}' for axis, value in defaults.items())}):"]
        for letter, kind in zip("abcd", self.kinds.values(), strict=False):
            given, indent = kind.expressions(), " " * (8 if len(self.kinds) > 1 else 4)
            items = [f"{indent}    {given.get(name) or self._default(name)},  # {name}" for name in self._names()]
            lines += [f'    if call == "{letter}":'] * (len(self.kinds) > 1) + [
                f"{indent}return [",
                *items,
                f"{indent}]",
            ]
        listed = [
            "WORKLOADS = [  # The sizes, and how many calls had them.",
            *(f"    {w!r}," for w in workloads),
            "]\n\n",
        ]
        return "\n".join(listed * (len(workloads) > 1) + lines)

    def _verify(self, text: str, workloads: list[dict[str, Any]]) -> None:
        task = ModuleType(f"captured_{uuid.uuid4().hex}")
        sys.modules[task.__name__] = task
        try:
            with own_randomness(), torch.no_grad():
                exec(compile(text, "<captured task>", "exec"), vars(task))
                twin = task.Model().train(self.module.training)
                for axes in workloads:
                    self._compare(twin, task.get_inputs(**axes))
        finally:
            del sys.modules[task.__name__]

    def _compare(self, twin: nn.Module, inputs: list[Any]) -> None:
        weights, results = weights_of(self.module), []
        device = next((tensor.device for tensor in weights.values()), None)
        loaded = twin.state_dict().keys()
        own = {
            path: weights[path] if path in loaded else x.to(weights[path].device)
            for path, x in weights_of(twin).items()
        }
        for model, tensors in ((twin, own), (self.module, weights)):
            given = tree_map_only(torch.Tensor, lambda tensor: tensor.to(device, copy=True), inputs)
            named = dict(zip(self._names(), given, strict=True))
            args = tuple(named.pop(name) for name in self.positional)
            # Buffers are copied, so that a call leaves the live module as it was.
            state = {path: x if isinstance(x := tensors[path], nn.Parameter) else x.clone() for path in own}
            with own_randomness(), _attributes_kept(model):
                results.append(torch.func.functional_call(model, state, args, named, tie_weights=False))
        for got, expected in zip(*map(tree_leaves, results), strict=True):
            if isinstance(expected, torch.Tensor):
                rounding = max(1e-4, 4 * torch.finfo(expected.dtype).eps) if expected.is_floating_point() else 0.0
                scale = float(expected.nan_to_num(0, 0, 0).abs().mean().nan_to_num().clamp(max=1)) if rounding else 0.0
                torch.testing.assert_close(got, expected, rtol=rounding, atol=rounding * scale, equal_nan=True)
            elif not isinstance(expected, sampling.PLAIN):
                raise TypeError(f"it returns a {type(expected).__name__}. A task returns tensors and plain values")


@contextmanager
def capture(module: nn.Module, *, imports: Sequence[str] = ()) -> Iterator[Recording]:
    """Record the module's calls. Code from the packages in `imports` is imported by the task, and not copied."""
    module = getattr(module, "_orig_mod", module)
    if not isinstance(module, nn.Module) or isinstance(module, torch.jit.ScriptModule):
        raise CaptureError(f"A {type(module).__name__} cannot be captured. Pass an nn.Module that is not scripted.")
    recording = Recording(module, imports)
    with module.register_forward_pre_hook(torch.compiler.disable(recording.record), with_kwargs=True):
        yield recording


@contextmanager
def _attributes_kept(model: nn.Module) -> Iterator[None]:
    """Calls inside may count or cache, on copies of the modules' lists and dicts."""
    before = [(vars(module), dict(vars(module))) for module in model.modules()]
    for table, kept in before:
        table.update({k: x.copy() for k, x in kept.items() if type(x) in (list, dict, set) and k not in BOOKKEEPING})
    try:
        yield
    finally:
        for table, kept in before:
            table.update(kept)
            for name in table.keys() - kept.keys():
                del table[name]


def _volume(sizes: tuple[int, ...]) -> int:
    return math.prod(abs(size) + 1 for size in sizes)


def _distance(first: tuple[int, ...], second: tuple[int, ...]) -> float:
    return sum(abs(math.log((abs(a) + 1) / (abs(b) + 1))) for a, b in zip(first, second, strict=True))
