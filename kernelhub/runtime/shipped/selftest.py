"""`python -m PACKAGE`: checks the installed kernel against the reference, on this host."""

import argparse
import copy
import importlib
import json
import statistics
import sys
import time
import traceback
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import nn

from ..binding import bind, weights_of
from . import nests
from .interface import Axes
from .package import Package

STATISTICS = ("running_mean", "running_var")
TIED_SHARE = 0.01  # Of an integer result, which rounding may decide either way.
SLACK, SLACK_MS = 0.05, 0.02
REST = 5  # Times a call's length. The judge pauses between calls too; with none, a GPU lowers its clock.
DECOYS, SHORT_MS = 2, 10.0  # On a GPU, untimed calls warm the host before a short one.
CALLS, TIMING_SECONDS, LARGEST_FLUSH = 100, 1.5, 256 << 20


class Failed(AssertionError):
    pass


class Skipped(Exception):
    pass


class Checks:
    """Each public method raises Failed, or returns a line that says what it saw."""

    def __init__(self, module: ModuleType) -> None:
        self.module = module
        self.package: Package = module.ModelNew._package
        self.compare = importlib.import_module(f"{module.__name__}.compare")
        self.first = self.package.interface.workloads[0]
        torch.manual_seed(1)
        self.reference = self.package.instantiate(self.package.reference.Model)
        self.model: Any = self.package.instantiate(module.ModelNew)
        self.model.strict = True
        self.reload()

    @property
    def sizes(self) -> list[Axes]:
        return [*self.package.interface.workloads, *(span.sample for span in self.package.interface.spans)]

    def numerics(self) -> str:
        error = max(self.agree(self.model, axes) for axes in self.sizes)
        return f"error {error:.2g} of {self.package.interface.tolerance:.2g} allowed, at {len(self.sizes)} sizes"

    def weight_update(self) -> str:
        if not self.learned():
            raise Skipped("the model has no weights")
        self.agree(self.model, self.first)
        for change in (self._in_place, self._new_memory, self._through_data, self.reload):
            change()
            self.agree(self.model, self.first)
        return "in place, in new memory, through .data with refresh(), and by load_state_dict"

    def opcheck(self, tests: Any = torch.library._OPCHECK_DEFAULT_UTILS) -> str:
        operator, interface = self.module.operator, self.package.interface
        if operator is None:
            raise Skipped("no operator can return what the reference does")
        learns = interface.gradients and not (interface.mutated or interface.state)
        leaves: list[Any] = []
        outline = nests.split(copy.deepcopy(self.model).operator_arguments(*self.draw(self.first)), leaves)
        detached = (_leaf(leaf, learns and getattr(leaf, "requires_grad", False)) for leaf in leaves)
        tolerance: Any = {"rtol": interface.tolerance, "atol": interface.tolerance}
        torch.library.opcheck(operator, nests.join(outline, detached), test_utils=tests, **tolerance)
        return str(operator._schema)

    def compile(self, backend: str = "inductor") -> str:
        if self.module.operator is None:
            raise Skipped("under torch.compile this wheel runs the reference")
        compiled = torch.compile(self.model, fullgraph=True, backend=backend)
        for axes in (self.first, *self.sizes[1:][-1:]):
            self.agree(compiled, axes)
        self._in_place()
        self.agree(compiled, self.first)
        return "fullgraph=True, before and after a weight update"

    def side_stream(self) -> str:
        self._need_gpu()
        side = torch.cuda.Stream()

        def late(*inputs: Any) -> Any:
            """Work on any other stream would run first, and read zeros."""
            torch.cuda.synchronize()
            with torch.cuda.stream(side):
                with torch.no_grad():
                    values = [(x, x.clone(), x.zero_()) for x in nests.tensors_of(inputs) if x.is_contiguous()]
                    torch.cuda._sleep(50_000_000)
                    for place, value, _ in values:
                        place.copy_(value)
                result = self.model(*inputs)
            torch.cuda.synchronize()
            return result

        self.agree(self.model, self.first)
        return f"error {max(self.agree(late, self.first) for _ in range(2)):.2g}, behind delayed inputs"

    def graph_replay(self) -> str:
        self._need_gpu()
        if not self.package.interface.capturable:
            raise Skipped("under a capture this wheel runs the reference")
        errors = [self._replayed(axes) for axes in (self.first, *self.sizes[1:][-1:])]
        return f"error {max(errors):.2g}, with changed inputs"

    def timing(self) -> str:
        """As the judge times: one call with the device's cache flushed, until the device is idle."""
        manifest, lines, slow = self.package.manifest, [], False
        bare = bind(self.package.make_kernel, weights_of(self.model))
        for axes, judged in zip(self.package.interface.workloads, manifest["judged_ms"], strict=True):
            wheel, alone = self._times(axes, [self.model, bare])
            slow |= wheel > judged + max(SLACK * judged, SLACK_MS)
            name = ", ".join(f"{axis}={value}" for axis, value in axes.items()) or "the task"
            lines.append(f"{name}: {1e3 * wheel:.1f} us; judged {1e3 * judged:.1f}; the bare kernel {1e3 * alone:.1f}")
        text = "\n    ".join([f"judged on {manifest['verdict']['device']['name']}", *lines])
        if slow:
            raise Failed(f"more than 5% and 20 us over the time {text}")
        return text

    def draw(self, axes: Axes) -> list[Any]:
        return self.package.inputs(axes)

    def run(self, call: Callable[..., Any], model: nn.Module, inputs: list[Any], cotangents: Any = None) -> Any:
        if not self.package.interface.gradients:
            with torch.no_grad():
                return call(*inputs)
        leaves: list[Any] = []
        inputs = nests.join(nests.split(inputs, leaves), (_leaf(leaf, True) for leaf in leaves))
        wanted = [x for x in (*nests.tensors_of(inputs), *model.parameters()) if x.requires_grad]
        result = call(*inputs)
        outputs = [x for x in nests.tensors_of(result) if x.requires_grad]
        cotangents = cotangents or [_pattern(x) for x in outputs]
        return result, torch.autograd.grad(outputs, wanted, cotangents, materialize_grads=True)

    def agree(self, call: Callable[..., Any], axes: Axes) -> float:
        ours = self.draw(axes)
        theirs, state = copy.deepcopy(ours), self.package.interface.state
        self._align_state()
        got, expected = self.run(call, self.model, ours), self.run(self.reference, self.reference, theirs)
        after = [[weights_of(model)[path] for path in state] for model in (self.model, self.reference)]
        return self.error([got, ours, after[0]], [expected, theirs, after[1]])

    def error(self, got: Any, expected: Any) -> float:
        worst, tolerance = 0.0, self.package.interface.tolerance
        for ours, theirs in zip(nests.tensors_of(got), nests.tensors_of(expected), strict=True):
            ours, theirs = ours.detach(), theirs.detach()
            if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
                raise Failed(f"a result is {nests.form(ours)}, not {nests.form(theirs)}")
            if not self.compare.is_inexact(theirs):
                if (ours != theirs).sum() > TIED_SHARE * theirs.numel():
                    raise Failed(f"an integer result differs: {self.compare.difference(ours, theirs)}")
            elif (miss := self.compare.miss(ours, theirs, self.compare.scale(theirs))).error > tolerance:
                raise Failed(f"error {miss.error:.2g}, where {tolerance:.2g} is allowed: {miss.where}")
            else:
                worst = max(worst, miss.error)
        return worst

    def learned(self) -> list[str]:
        fixed = self.package.interface.fixed
        return [path for path, x in weights_of(self.reference).items() if x.is_floating_point() and path not in fixed]

    def vary(self, write: Callable[[torch.Tensor, torch.Tensor], object]) -> None:
        """Give the reference other weights, and the model the same through `write`."""
        theirs, ours = weights_of(self.reference), weights_of(self.model)
        with torch.no_grad():
            for path in self.learned():
                noise = torch.rand(theirs[path].shape, device=theirs[path].device) - 0.5
                is_blank = path in self.package.interface.parameters or path.endswith(STATISTICS)
                theirs[path].data = (theirs[path] * (1 + noise) + noise * (is_blank and not theirs[path].any())).to(
                    theirs[path].dtype
                )
                write(ours[path], theirs[path])

    def reload(self) -> None:
        self.vary(lambda ours, theirs: None)
        state = self.reference.state_dict()
        self.model.load_state_dict(state)
        theirs = weights_of(self.reference)
        for path, tensor in weights_of(self.model).items():
            if path not in state:
                tensor.data = theirs[path].detach().clone()

    def _in_place(self) -> None:
        self.vary(torch.Tensor.copy_)

    def _new_memory(self) -> None:
        self.vary(lambda ours, theirs: setattr(ours, "data", torch.empty_like(ours).copy_(theirs)))

    def _through_data(self) -> None:
        self.vary(lambda ours, theirs: ours.data.copy_(theirs))
        self.model.refresh()

    def _align_state(self) -> None:
        ours, theirs = weights_of(self.model), weights_of(self.reference)
        for path in self.package.interface.state:
            theirs[path].data.copy_(ours[path])

    def _replayed(self, axes: Axes) -> float:
        fixed, graph = self.draw(axes), torch.cuda.CUDAGraph()
        with torch.no_grad():
            self.model(*fixed)
            with torch.cuda.graph(graph):
                result = self.model(*fixed)
            errors = []
            for _ in range(2):
                changed = self.draw(axes)
                for place, value in zip(nests.tensors_of(fixed), nests.tensors_of(changed), strict=True):
                    if place.is_floating_point() or place.is_contiguous():
                        place.copy_(value)
                graph.replay()
                errors.append(self.error(result, self.reference(*changed)))
        return max(errors)

    def _times(self, axes: Axes, models: list[nn.Module]) -> list[float]:
        device, gradients = self.package.interface.device, self.package.interface.gradients
        wait = torch.cuda.synchronize if device == "cuda" else lambda: None
        size = min(2 * self.package.manifest["verdict"]["device"]["cache"], LARGEST_FLUSH)
        flush, tick = torch.zeros(size // 4, device=device), torch.zeros(1, device=device)
        outputs = nests.tensors_of(self.reference(*self.draw(axes))) if gradients else []
        cotangents = [_pattern(x) for x in outputs if x.is_floating_point()]
        times: list[list[float]] = [[] for _ in models]
        deadline, rehearsal, can_repeat = 0.0, nn.ReLU(), device == "cuda" and not self.package.interface.mutated
        while len(times[0]) < 10 or (len(times[0]) < CALLS and time.monotonic() < deadline):
            for model, found in zip(models, times, strict=True):
                inputs = self.draw(axes)
                decoys = DECOYS * (can_repeat and min(found, default=0) < SHORT_MS)
                for _ in range(decoys):
                    self.run(model, self.model, inputs, cotangents)
                flush.sum()
                for _ in range(2):
                    with torch.no_grad():
                        rehearsal(tick)
                    wait()
                start = time.perf_counter_ns()
                result = self.run(model, self.model, inputs, cotangents)
                wait()
                found.append((time.perf_counter_ns() - start) / 1e6)
                del result
                time.sleep(REST * (1 + decoys) * found[-1] / 1e3 * (device == "cuda"))
            deadline = deadline or time.monotonic() + TIMING_SECONDS
        return [statistics.median(found[2:]) for found in times]

    def _need_gpu(self) -> None:
        if self.package.interface.device != "cuda":
            raise Skipped("the kernel is for a CPU")


def _leaf(value: Any, learns: bool) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    return value.detach().requires_grad_(learns and value.is_floating_point())


def _pattern(like: torch.Tensor) -> torch.Tensor:
    generator = torch.Generator(like.device).manual_seed(like.numel())
    return torch.randn(like.shape, generator=generator, device=like.device).to(like.dtype)


NAMES = ("numerics", "weight_update", "opcheck", "compile", "side_stream", "graph_replay", "timing")


def main(module: ModuleType) -> None:
    parser = argparse.ArgumentParser(f"python -m {module.__name__}", description=__doc__)
    parser.add_argument("--skip", action="append", choices=NAMES, default=[])
    parser.add_argument("--json", action="store_true", help="print one object instead")
    options = parser.parse_args()
    checks, results = Checks(module), {}
    for name in (name for name in NAMES if name not in options.skip):
        start = time.monotonic()
        try:
            outcome, detail = "pass", getattr(checks, name)()
        except Skipped as reason:
            outcome, detail = "skip", str(reason)
        except Failed as reason:
            outcome, detail = "FAIL", str(reason)
        except Exception:  # noqa: BLE001 - One broken check must not hide the others.
            outcome, detail = "FAIL", traceback.format_exc()
        results[name] = {"outcome": outcome.lower(), "detail": detail}
        if not options.json:
            print(f"{outcome}  {name} ({time.monotonic() - start:.1f} s): {detail}", flush=True)
    if options.json:
        print(json.dumps(results))
    sys.exit(any(result["outcome"] == "fail" for result in results.values()))
