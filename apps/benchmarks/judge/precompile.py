"""Fills torch.compile's caches from fake tensors, which take no device memory. For a sandbox that is then discarded."""

import importlib
from types import ModuleType
from typing import Any
from unittest.mock import patch

import torch
from torch._guards import TracingContext
from torch._subclasses.fake_tensor import FakeTensorMode, unset_fake_temporarily
from torch.utils._pytree import tree_map_only

from apps.benchmarks.judge import loading
from apps.benchmarks.judge.verdict import Job, Mode
from kernelhub.runtime import library

INDUCTOR = ("compile_fx", "scheduler", "select_algorithm", "codegen.triton", "runtime.triton_heuristics")


def import_inductor() -> None:
    """Even a compile that finds its cache filled spends seconds on these imports, and on hashing torch and Triton."""
    for name in INDUCTOR:
        importlib.import_module(f"torch._inductor.{name}")
    importlib.import_module("torch._inductor.codecache").torch_key()
    importlib.import_module("torch._inductor.runtime.triton_compat").triton_key()


def run(task: ModuleType, kind: Any, job: Job, device: str, *, whole: bool) -> None:
    """Call the model at each workload. With `whole` it is compiled here; otherwise it calls torch.compile itself."""
    inductor = torch._TorchCompileInductorWrapper.__call__

    def compile_only(backend: Any, graph: Any, inputs: list[Any], **options: Any) -> Any:
        traced: Any = TracingContext.get().fake_mode
        with unset_fake_temporarily():
            inputs = tree_map_only(torch.Tensor, lambda tensor: traced.from_tensor(tensor, static_shapes=True), inputs)
            inductor(backend, graph, inputs, **options)
        return graph.forward  # This runs on fake tensors, and so leads on to the graphs after a break.

    for _, functions in library.BUILT.values():
        for function in functions.values():
            vars(function).update(raw=tuple, launcher=lambda *arguments: None)  # A fake tensor has no address.
    workloads = loading.workloads(task, job.workload)
    patched = patch.object(torch._TorchCompileInductorWrapper, "__call__", compile_only)
    with patched, FakeTensorMode(allow_non_fake_inputs=True), torch.set_grad_enabled(job.gradients):
        with torch.device(device):
            model = kind(*loading.init_arguments(task)).train(job.mode == Mode.TRAIN)
        for workload in workloads:
            with torch.device(device):
                drawn = loading.listed(task.get_inputs(**workload.axes))
            inputs = tree_map_only(torch.Tensor, lambda tensor: _given(tensor, device, job), drawn)
            if whole:
                torch.compiler.reset()
            (torch.compile(model, dynamic=False) if whole else model)(*inputs)


def _given(tensor: torch.Tensor, device: str, job: Job) -> torch.Tensor:
    return tensor.to(device).detach().requires_grad_(job.gradients and tensor.is_floating_point())
