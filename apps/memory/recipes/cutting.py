"""Profiles a model by submodule, and writes those that take the time as tasks. This runs in the sandbox."""

import ast
import inspect
import itertools
import math
import re
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import msgspec
import torch
from torch import nn

from apps.benchmarks.judge import loading
from apps.benchmarks.judge.verdict import Job, Workload
from apps.memory.recipes.client import Region
from apps.memory.recipes.engine import DEPTH
from apps.memory.recipes.grafting import Winner, operators
from apps.memory.recipes.tracing import Tracer

LEAST_SHARE, NEARLY_ALL = 0.05, 0.9
LIBRARY_CALLS = {"linear", "matmul", "convolution", "embedding"}
REPLACED = ("Model", "get_inputs", "get_init_inputs")
TASK = '''"""{title}"""

import torch
{definitions}


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.part = {constructor}

    def forward(self, {names}):
        return self.part({arguments})


def get_inputs({axes}):
    return [{inputs}]
'''


@dataclass
class Call:
    """One call of a submodule, as seen at each workload."""

    path: str
    module: nn.Module
    parent: "Call | None"
    arguments: set[str] = field(default_factory=set)  # As source, with x0, x1, ... for the tensors.
    tensors: list[list[torch.Tensor]] = field(default_factory=list)  # On the meta device.
    draws: list[str] = field(default_factory=list)  # Source that draws each tensor, with {} for its shape.
    share: float = 0.0


def cut(data: Any, device: str) -> Any:
    sys.setrecursionlimit(DEPTH)
    return msgspec.to_builtins(regions(msgspec.structs.replace(msgspec.convert(data, Job), device=device)))


def regions(job: Job) -> list[Region]:
    """The outermost submodules that can be put back, the costliest first. Those that are alike are one region."""
    tracer = Tracer(job)
    if tracer.program(0).result is None:
        return []
    root, *calls = _profile(tracer)
    alike: dict[object, list[Call]] = defaultdict(list)
    for call in calls:
        alike[_kind(call)].append(call)
    found: dict[object, Region | None] = {}

    def descend(parent: Call) -> None:
        for call in (call for call in calls if call.parent is parent):
            if (kind := _kind(call)) not in found:
                found[kind] = _region(tracer, alike[kind])
            if not found[kind]:
                descend(call)

    descend(root)
    return sorted(filter(None, found.values()), key=lambda region: -region.share)


def _kind(call: Call) -> object:
    return _source(call.module), repr(sorted(call.arguments)), repr(call.tensors)


def _region(tracer: Tracer, calls: list[Call]) -> Region | None:
    share, job = sum(call.share for call in calls), tracer.job
    if share < LEAST_SHARE or (share > NEARLY_ALL and len(calls) == 1):
        return None
    try:
        source = _task(job.task, calls[0], tracer.workloads)
        winner = Winner(source, "", device=job.device.partition(":")[0], precision=job.precision, mode=job.mode)
        wholes = map(tracer.program, range(len(tracer.workloads)))
        fits = any(winner.graft(whole) is not whole for whole in wholes)
    except Exception:  # noqa: BLE001 - The task's code runs here, with arguments that may not survive being written out.
        return None
    worthwhile = fits and not operators(winner.tracer(job.device).program(0)) <= LIBRARY_CALLS
    return Region(calls[0].path, source, share, len(calls)) if worthwhile else None


@torch.no_grad()
def _profile(tracer: Tracer) -> list[Call]:
    job = tracer.job
    calls: dict[tuple[str, int], Call] = {}
    with _noting_constructors():
        model = loading.instantiate(tracer.task, tracer.task.Model, job.device, job.mode)
    for workload in tracer.workloads:
        inputs = loading.inputs(tracer.task, job.device, axes=workload.axes)
        rounds = [_timed(model, inputs, job.device, calls, describe=number == 0) for number in range(4)]
        seconds = {key: min(each.get(key, 0.0) for each in rounds[1:]) for key in rounds[0]}
        for key, spent in seconds.items():
            calls[key].share += workload.weight * spent / seconds["", 0]
    return list(calls.values())


def _timed(
    model: nn.Module, inputs: list[Any], device: str, calls: dict[tuple[str, int], Call], *, describe: bool
) -> dict[tuple[str, int], float]:
    paths, seconds = {module: path for path, module in model.named_modules()}, {}
    stack: list[tuple[tuple[str, int], float]] = []

    def now() -> float:
        torch.get_device_module(device).synchronize()
        return time.perf_counter()

    def before(module: nn.Module, args: Any, kwargs: Any) -> None:
        key = next(key for number in itertools.count() if (key := (paths[module], number)) not in seconds)
        call = calls.setdefault(key, Call(paths[module], module, calls[stack[-1][0]] if stack else None))
        if describe:
            _describe(call, args, kwargs)
        seconds[key] = 0.0
        stack.append((key, now()))

    def after(module: nn.Module, args: Any, result: Any) -> None:
        key, start = stack.pop()
        seconds[key] = now() - start

    hooks = [module.register_forward_pre_hook(before, with_kwargs=True) for module in paths]
    hooks += [module.register_forward_hook(after) for module in paths]
    model(*inputs)
    for hook in hooks:
        hook.remove()
    return seconds


def _describe(call: Call, args: Any, kwargs: Any) -> None:
    tensors: dict[int, torch.Tensor] = {}
    call.arguments.add(_arguments(args, kwargs, tensors))
    call.tensors.append([torch.empty(x.shape, dtype=x.dtype, device="meta") for x in tensors.values()])
    call.draws = [_draw(x) for x in tensors.values()]


def _draw(x: torch.Tensor) -> str:
    if not x.is_floating_point():
        low, high = (int(x.min()), int(x.max())) if x.numel() else (0, 0)
        return f"torch.randint({low}, {high + 1}, {{}}, dtype={x.dtype})"
    size = x.float().nan_to_num(0, 0, 0).square().mean().sqrt().item()
    scale = 4.0 ** round(math.log(size, 4)) if 1e-4 < size < 1e4 else 1  # Coarse, so that each cut gives the same text.
    return f"torch.randn({{}}, dtype={x.dtype})" + f" * {scale}" * (scale != 1)


@contextmanager
def _noting_constructors() -> Iterator[None]:
    """Each module gets the source of the call that made it. A copy of a module keeps the original's."""

    def note(frame: FrameType, event: str, _: object) -> None:
        if event != "call" or frame.f_code.co_name != "__init__":
            return
        names, rest, named, values = inspect.getargvalues(frame)
        if names and isinstance(module := values[names[0]], nn.Module) and "_made_by" not in vars(module):
            kind, positional = type(module), names[1 : frame.f_code.co_argcount] if rest else []
            args = [*(values[name] for name in positional), *values.get(rest or "", ())]
            kwargs = {name: values[name] for name in names[1 + len(positional) :]} | values.get(named or "", {})
            vars(module)["_made_by"] = f"{_source(kind)}({_arguments(args, kwargs, None)})"

    sys.setprofile(note)
    try:
        yield
    finally:
        sys.setprofile(None)


def _arguments(args: Any, kwargs: dict[str, Any], tensors: dict[int, torch.Tensor] | None) -> str:
    named = [f"{name}={_source(value, tensors)}" for name, value in kwargs.items()]
    return ", ".join([*(_source(value, tensors) for value in args), *named])


def _source(value: Any, tensors: dict[int, torch.Tensor] | None = None) -> str:
    if isinstance(value, torch.Tensor) and tensors is not None:
        tensors[id(value)] = value
        return f"x{list(tensors).index(id(value))}"
    if isinstance(value, nn.Module):
        return vars(value).get("_made_by", "unknown")
    if type(value) in (list, tuple):
        items = "".join(f"{_source(item, tensors)}, " for item in value)
        return f"[{items}]" if isinstance(value, list) else f"({items})"
    if isinstance(value, type) or inspect.isroutine(value):
        home = next((each for each in (nn, nn.functional) if getattr(each, value.__name__, None) is value), None)
        module = home.__name__ if home else value.__module__
        return value.__name__ if module == "task" else f"{module}.{value.__name__}"
    return "tensor" if isinstance(value, torch.Tensor) else repr(value)


def _task(whole: str, call: Call, workloads: list[Workload]) -> str:
    """Raises ValueError if the call does not follow from the workloads' axes."""
    (arguments,) = call.arguments
    dtypes = {parameter.dtype for parameter in call.module.parameters()} - {torch.float32}
    constructor = _source(call.module)
    constructor += f".to({dtypes.pop()})" if len(dtypes) == 1 and _is_uniform(call.module) else ""
    axes = {axis: value for each in sorted(workloads, key=lambda w: w.weight) for axis, value in each.axes.items()}
    shapes = [_shape([x.shape for x in each], workloads) for each in zip(*call.tensors, strict=True)]
    return TASK.format(
        title=f"{type(call.module).__name__}, cut from a larger model",
        definitions=_definitions(whole, constructor),
        constructor=constructor,
        names=", ".join(f"x{number}" for number in range(len(shapes))),
        arguments=arguments,
        axes=", ".join(f"{axis}={value!r}" for axis, value in axes.items()),
        inputs=", ".join(draw.format(shape) for draw, shape in zip(call.draws, shapes, strict=True)),
    )


def _is_uniform(module: nn.Module) -> bool:
    return len({x.dtype for x in (*module.parameters(), *module.buffers()) if x.is_floating_point()}) == 1


def _shape(shapes: list[torch.Size], workloads: list[Workload]) -> str:
    return f"[{', '.join(_size(sizes, workloads) for sizes in zip(*shapes, strict=True))}]"


def _size(sizes: tuple[int, ...], workloads: list[Workload]) -> str:
    """As a number times some of the axes."""
    counts = [axis for axis in workloads[0].axes if all(type(each.axes.get(axis)) is int for each in workloads)]
    for axes in (axes for length in range(3) for axes in itertools.combinations(counts, length)):
        products = [math.prod(int(each.axes[axis]) for axis in axes) for each in workloads]
        factor = max(sizes) // max(*products, 1)
        if [factor * product for product in products] == list(sizes):
            return " * ".join([*[str(factor)] * (factor != 1 or not axes), *axes])
    raise ValueError("The size follows from no axes.")


def _definitions(whole: str, constructor: str) -> str:
    """The task's file without its model, its inputs, and the classes and functions that only they need."""
    tree, lines = ast.parse(whole), re.split(r"\r\n?|\n", whole)
    kept = {}
    for node in tree.body[ast.get_docstring(tree) is not None :]:
        first = min(each.lineno for each in [node, *getattr(node, "decorator_list", [])])
        if getattr(node, "name", "") not in REPLACED and ast.unparse(node) != "import torch":
            kept[node] = "\n".join(lines[first - 1 : node.end_lineno])
    for node in [node for node in reversed(kept) if isinstance(node, ast.ClassDef | ast.FunctionDef)]:
        others = [constructor, *(text for other, text in kept.items() if other is not node)]
        kept[node] = f"\n\n{kept[node]}\n" if re.search(rf"\b{node.name}\b", "\n".join(others)) else ""
    return re.sub(r"\n{4,}(?=class |def |@)", "\n\n\n", "\n".join(filter(None, kept.values()))).rstrip("\n")
