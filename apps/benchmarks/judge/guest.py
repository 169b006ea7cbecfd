"""What runs inside a sandbox: a model, driven by the arbiter's requests. Nothing that it says is taken on trust."""

import contextlib
import importlib
import os
import signal
import socket
import sys
from collections import deque
from time import perf_counter_ns
from typing import Any

import msgspec
import torch
from msgspec import Struct
from torch import nn
from torch.utils._pytree import tree_leaves

from apps.benchmarks.judge import allocator, driver, exact, layout, loading, precompile, profiler, sandbox, source, wire
from apps.benchmarks.judge.layout import Count, Layout
from apps.benchmarks.judge.verdict import Axes, Job, KernelTime, Precision, Workload

SHIFT, SHIFTS = 4096, 8


class Called(Struct, array_like=True):
    layout: Layout
    nanoseconds: Count


def serve(channel: socket.socket, device: str) -> None:
    sys.argv = ["kernel"]
    guest = Guest(device)
    channel.recv(1, socket.MSG_PEEK)  # By its first request, the arbiter has become this process's parent.
    sandbox.libc.prctl(sandbox.PR_SET_PDEATHSIG, signal.SIGKILL)
    while True:
        request, arguments = wire.receive(channel, tuple[str, dict[str, Any]])
        try:
            reply = wire.reply(getattr(guest, request)(**arguments))
        except (layout.LayoutError, source.SourceError) as error:
            reply = wire.Reply(error=f"cannot be judged: {error}")
        except BaseException as error:  # noqa: BLE001
            text = loading.explain(error)
            reply = wire.Reply(
                error=f"raised {text}", out_of_memory=driver.OUT_OF_MEMORY in text or "ALLOC_FAILED" in text
            )
        wire.send(channel, reply)


class Guest:
    """`draw` and `exact` are asked of the reference only, and `prepare` and `profile` of a kernel only."""

    def __init__(self, device: str) -> None:
        self.device = device
        self.synchronize = torch._C._cuda_synchronize if device == "cuda" else lambda: None
        self.model: Any = None
        self.twin: nn.Module | None = None
        self.arguments: list[Any] = []
        self.cotangents: list[torch.Tensor] = []
        self.earlier: tuple[list[Any], list[torch.Tensor]] = [], []  # The last call's inputs, for `decoy`.
        self.output_types: dict[str, list[tuple[torch.Size, torch.dtype]]] = {}  # By axes.
        self.results: deque[Any] = deque()
        self.buffers: list[torch.Tensor] = []
        self.shift = 0
        self.queue: list[tuple[list[Any], list[torch.Tensor]]] = []
        self.outputs: list[tuple[layout.Tree, dict[str, torch.Tensor]]] = []
        allocator.retain_freed_memory()

    def show(self) -> Layout:
        """Something to read, for a host's first test of its sandbox."""
        return self._described(output=torch.ones(1))

    def execute(self, function: str, argument: Any) -> Any:
        module, _, name = function.partition(":")
        return getattr(importlib.import_module(module), name)(argument, self.device)

    def load(self, job: dict[str, Any], role: str, rehearse: bool) -> None:
        self.job, self.role = msgspec.convert(job, Job), role
        self.rehearsal, self.tick = nn.ReLU(), torch.full((1,), torch.nan, device=self.device)
        if self.device == "cpu":
            torch.Tensor.cuda = lambda tensor, *args, **kwargs: tensor  # type: ignore[method-assign]
        self.task = loading.load(self.job.task, "task")
        self.kind = self.task.Model
        if role == "kernel" and self.job.kernel is not None:
            source.check_kernel(self.job.kernel)
            self.kind = loading.load(self.job.kernel, "kernel").ModelNew
        elif self.job.precision == Precision.RELAXED:
            torch.backends.cuda.matmul.allow_tf32 = True
        if rehearse:
            precompile.run(self.task, self.kind, self.job, self.device, whole=role == "compiled")
        elif role == "compiled" and self.device == "cuda":
            with contextlib.suppress(ImportError, AttributeError, RuntimeError):  # These names are not public.
                precompile.import_inductor()

    def allow_tf32(self, allowed: bool) -> bool:
        """Whether it was allowed before."""
        before = torch.backends.cuda.matmul.fp32_precision == "tf32"
        torch.backends.cuda.matmul.allow_tf32 = allowed
        return bool(before)

    def workloads(self) -> list[Workload]:
        return loading.workloads(self.task, self.job.workload)

    def input_bytes(self, axes: Axes) -> int:
        """Found without making the inputs, where the task allows it."""
        with contextlib.suppress(Exception):
            with torch.device("meta"):
                drawn = tree_leaves(self.task.get_inputs(**axes))
            return sum(item.nbytes for item in drawn if isinstance(item, torch.Tensor))
        return 0

    def build(self, seed: int, gain: float) -> None:
        self.model = self.twin = None
        self.results.clear()
        self.weights = seed, gain
        self.module = self.model = self._instantiate()
        if self.role == "compiled":
            self.model = torch.compile(self.module, dynamic=False)
        self.synchronize()

    def forget_compiled(self) -> None:
        """So that each size is compiled as if it were the only one. After eight, torch.compile would run eagerly."""
        torch.compiler.reset()

    def state(self) -> Layout:
        named = {**dict(self.module.named_buffers()), **dict(self.module.named_parameters())}
        return self._described(weights=named)

    def draw(self, seed: int, copy: bool, axes: Axes, hold: bool = False) -> Layout:
        """Probes change inputs in place, so tensors that the task keeps and hands out again need `copy`."""
        self.results.clear()
        self._hold(hold)
        self.drop_inputs()
        self.arguments = loading.inputs(self.task, self.device, seed, axes)
        if copy:
            self.arguments = layout.copy(self.arguments)
        if self.job.gradients:
            if repr(axes) not in self.output_types:
                with torch.no_grad():
                    outputs = _floats(self.model(*layout.copy(self.arguments)), "output")
                self.output_types[repr(axes)] = [(output.shape, output.dtype) for output in outputs]
            types = self.output_types[repr(axes)]
            self.cotangents = [torch.randn(size, dtype=dtype, device=self.device) for size, dtype in types]
        torch.manual_seed(int.from_bytes(os.urandom(7)))  # So that a random reference shows itself.
        if self.device == "cuda" and not hold:  # `prepare` walks the allocator, which warms it. Both sides get that.
            torch.cuda.memory_snapshot()
        return self._described(input=self.arguments, gradient=self.cotangents)

    def drop_inputs(self) -> None:
        self.arguments, self.cotangents = [], []

    def prepare(self, wanted: Any, moved: bool, keep: int, queue: int | None, hold: bool = False) -> Layout:
        """Make room for inputs like the reference's, at the same addresses or at others. `keep` results stay alive.

        With `queue`, the inputs take that place in a batch, and get memory of their own. With `hold`, the last call's
        inputs stay for `decoy`, until the arbiter writes over them.
        """
        self._hold(hold)
        if queue is not None:
            self.buffers, self.queue, self.outputs = [], self.queue[:queue], []
        like = msgspec.convert(wanted, Layout)
        while len(self.results) > keep:
            self.results.popleft()
        if [block.size + SHIFT * SHIFTS for block in like.blocks] != [len(buffer) for buffer in self.buffers]:
            self.buffers = [
                torch.empty(b.size + SHIFT * SHIFTS, dtype=torch.uint8, device=self.device) for b in like.blocks
            ]
        self.shift = (self.shift + moved) % SHIFTS
        start = self.shift * SHIFT
        storages = [b.untyped_storage()[start : start + n.size] for b, n in zip(self.buffers, like.blocks, strict=True)]
        made = {
            view: torch.empty(0, dtype=layout.DTYPES[view.dtype], device=self.device).set_(
                storages[view.block], view.offset, view.shape, view.stride
            )
            for view in like.views.values()
        }
        self.arguments, self.cotangents = (
            layout.rebuild(like.trees[root], lambda path: made[like.views[path]]) for root in ("input", "gradient")
        )
        if queue is not None:
            self.queue.append((_repacked(self.arguments), self.cotangents))
        if self.device == "cuda" and not queue and not hold:
            allocator.poison_free_gpu_memory()
        return self._described(input=self.arguments, gradient=self.cotangents)

    def call(self, poison: bool = False) -> Called:
        arguments = _repacked(self.arguments)
        with allocator.poisoned_host_memory(poison and self.device == "cpu"):
            # Before the timer starts, the GPU changes over to this process and the core's caches fill with torch.
            self._rehearse()
            start = perf_counter_ns()
            output = self._run(self.model, arguments, self.cotangents)
            self.synchronize()
            elapsed = perf_counter_ns() - start
        return Called(self._described(output=output, input=arguments), elapsed)

    def decoy(self, is_last: bool) -> None:
        """The last call again, to fill the host's caches. Its result is dropped, and that memory poisoned."""
        arguments, cotangents = _repacked(self.earlier[0]), self.earlier[1]
        self._rehearse()
        layout.describe(output=self._run(self.model, arguments, cotangents), input=arguments)
        self.synchronize()
        if is_last and self.device == "cuda":  # The reference does so only to leave the host's caches alike.
            allocator.poison_free_gpu_memory(8 if self.role == "reference" else sys.maxsize)
            self.synchronize()

    def call_queued(self) -> list[list[layout.Block]]:
        """Where each call of the batch put its output."""
        places = []
        for arguments, cotangents in self.queue:
            described, tensors = layout.describe(output=self._run(self.model, arguments, cotangents))
            self.outputs.append((described.trees["output"], tensors))
            places.append(described.blocks)
        self.synchronize()
        return places

    def recall(self, index: int) -> Layout:
        tree, tensors = self.outputs[index]
        return self._described(output=layout.rebuild(tree, tensors.__getitem__), input=self.queue[index][0])

    def exact(self, jitter: float = 0.0, dtype: str = "float32") -> Layout:
        """The output in float64, and those inputs that the call changed."""
        self.twin = self.twin or exact.widen_model(self._instantiate())
        arguments, cotangents = layout.copy([self.arguments, self.cotangents], exact.widen)
        with exact.InFloat64(jitter, layout.DTYPES[dtype]):
            output = self._run(self.twin, arguments, cotangents)
        tensors: dict[str, torch.Tensor] = {}
        tree = layout.flatten(arguments, "input", tensors)
        before = layout.leaves(self.arguments)
        same = {path for path in tensors.keys() & before.keys() if exact.is_same(tensors[path], before[path])}
        changed = layout.rebuild(tree, lambda path: None if path in same else tensors[path])
        return self._described(output=output, input=changed)

    def census(self) -> tuple[dict[str, int], int, bool]:
        """Operators, their arithmetic, and whether the call drew random numbers."""
        state = torch.cuda.get_rng_state if self.device == "cuda" else torch.get_rng_state
        before = state()
        with exact.Census() as census:
            self._again()
        return census.operators, census.flops, not torch.equal(before, state())

    def pin(self) -> None:
        """Keep the latest result alive to the end."""
        self.pinned = self.results[-1]

    def peak(self) -> int:
        self.queue, self.outputs = [], []
        self.results.clear()
        return profiler.peak_bytes(self._again, self.device)

    def profile(self) -> list[KernelTime]:
        self.results.clear()
        return profiler.kernels(self._again, self.device, self.job.kernel or "", count=self.job.counters)

    def trim(self, results: bool) -> None:
        if results:
            self.results.clear()
        torch.cuda.empty_cache()

    def _hold(self, wanted: bool) -> None:
        self.earlier = (self.arguments, self.cotangents) if wanted else ([], [])

    def _rehearse(self) -> None:
        with torch.no_grad():
            for _ in range(2):
                self.rehearsal(self.tick)
                self.synchronize()

    def _instantiate(self) -> nn.Module:
        return loading.instantiate(self.task, self.kind, self.device, self.job.mode, *self.weights)

    def _described(self, **roots: Any) -> Layout:
        described, tensors = layout.describe(**roots)
        if "output" in roots:
            self.results.append(tensors)
        self.synchronize()
        return described

    def _again(self) -> Any:
        return self._run(self.model, _repacked(self.arguments), self.cotangents)

    def _run(self, model: nn.Module, arguments: list[Any], cotangents: list[torch.Tensor]) -> Any:
        if not self.job.gradients:
            with torch.no_grad():
                return model(*arguments)
        arguments = layout.convert(arguments, lambda tensor: tensor.detach().requires_grad_(tensor.is_floating_point()))
        named = getattr(model, "_orig_mod", model).named_parameters()
        wanted = {name: tensor for name, tensor in (*layout.leaves(arguments).items(), *named) if tensor.requires_grad}
        output = model(*arguments)
        pairs = [pair for pair in zip(_floats(output, "output"), cotangents, strict=False) if pair[0].requires_grad]
        if not pairs:
            raise layout.LayoutError("gradients are wanted, and autograd knows of no output that has any")
        outputs, weights = zip(*pairs, strict=True)
        gradients = torch.autograd.grad(outputs, list(wanted.values()), weights, materialize_grads=True)
        return {"value": output, "gradients": dict(zip(wanted, gradients, strict=True))}


def _repacked(arguments: list[Any]) -> list[Any]:
    """The same tensors in new lists and dicts. A model may change those, and the next call must find them whole."""
    return list(layout.convert(arguments, lambda tensor: tensor))


def _floats(value: Any, root: str) -> list[torch.Tensor]:
    return [tensor for tensor in layout.leaves(value, root).values() if tensor.is_floating_point()]
