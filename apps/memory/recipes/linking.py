"""Puts the code for each workload, and for the ranges between them, into one kernel file."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from string import Template
from typing import Any

import torch

from apps.benchmarks.judge.verdict import Mode, Precision
from apps.memory.recipes import targets
from apps.memory.recipes.grafting import part
from apps.memory.recipes.graph import Node, Program
from apps.memory.recipes.kernel import Target
from apps.memory.recipes.lowering import lower
from apps.memory.recipes.printing import CallPrinter, Draft, Packer, function
from apps.memory.recipes.ranges import Irregular, general_draft, general_text, per_call
from apps.memory.recipes.schedule import Schedule
from apps.memory.recipes.targets.cpp import Cpp
from apps.memory.recipes.targets.cuda import Cuda
from apps.memory.recipes.tracing import Dims
from apps.memory.recipes.training import TrainingPrinter

MAX_WRAPPED = 32  # Kinds of call. Later sizes between the workloads get no CUDA graph.
REFERENCE = re.compile(r"(?<![\w.])(?:kernels|w)\.\w+")
EARLY = """\
        if prepared and (forward := prepared.get(call)):
            result = forward(*inputs)  # The weights are looked at while the device works.
            if not prepared.is_stale():
                return result
"""


@dataclass(frozen=True)
class Variant:
    program: Program
    made_for: str
    draft: Draft | None  # None runs the task's own forward.

    @staticmethod
    def of(programs: Sequence[Program]) -> "Variant":
        """From a workload's program, or from those at a span's probes. The latter may raise Irregular."""
        first, described = programs[0], [_described(program.samples) for program in programs]
        if any((other.specialized, other.wrappers) != (first.specialized, first.wrappers) for other in programs):
            raise Irregular
        made_for = general_text(described, programs) if first.span else described[0]
        if not first.specialized:
            return Variant(first, made_for, None)
        lowered = per_call(programs) if first.span else list(programs)
        if first.job.gradients:
            drafts = [TrainingPrinter(program, _target(program)).draft() for program in lowered]
        else:
            lowered = [lower(program) for program in lowered]
            drafts = [CallPrinter(program, Schedule(program, _target(program))).draft() for program in lowered]
        return Variant(lowered[0], made_for, general_draft(lowered, drafts) if first.span else drafts[0])

    @staticmethod
    def calling(kernel: str, program: Program, dims: Dims = ()) -> "Variant":
        """Hands the whole call to another kernel file for the same task."""
        constants = {"part": part(program.job.task, kernel, program.job.mode, None)}
        made_for = _listed([_described(x, [dim for at, dim in dims if at == i]) for i, x in enumerate(program.samples)])
        return Variant(program, made_for, Draft(["*inputs"], ["return w.part(*inputs)"], {}, constants))


class Linker:
    """Kernels, constants and wrappers that several variants have are written once."""

    def __init__(self, variants: Sequence[Variant]) -> None:
        self.programs, self.packer = [variant.program for variant in variants], Packer()
        self.kernels: dict[str, str] = {}
        self.constants: dict[Node, None] = {}
        self.functions: dict[str, str] = {}
        self.wrappers: dict[str, str] = {}
        self.rows = [self._row(variant) for variant in variants]

    def text(self, heading: str) -> str:
        sections = [self._library()] if self.kernels else []
        if self.functions:
            pack = self.packer.function(self.constants, any(program.aliasing for program in self.programs))
            kind = torch.device(self.programs[0].job.device).type
            allocator = f"new_tensor = torch._C._dynamo.guards._empty_strided_{kind}  # It skips the dispatcher."
            sections += [*self._parts(), f"aten = torch.ops.aten\n{allocator}", pack]
            sections += [text.replace("NAME", name, 1) for text, name in self.functions.items()]
        table = "\n".join(["VARIANTS = [  # The sizes, the inputs, the graph and its wrappers.", *self.rows, "]"])
        code = "\n\n\n".join([*sections, *self.wrappers.values(), table, self._harness()])
        imports = ["import functools", "import operator", "import types", "", "import torch"]
        imports += ["", "import kernelhub.runtime"] * ("kernelhub.runtime" in code)
        imports += ["import kernelhub.runtime.parts"] * ("kernelhub.runtime.parts" in code)
        return "\n\n\n".join([self.programs[0].job.task.strip("\n"), "\n".join([heading, *imports]), code])

    def _row(self, variant: Variant) -> str:
        program = variant.program
        run = self._function(variant.draft) if variant.draft else None
        for wrapper in program.wrappers:
            if self.wrappers.setdefault(wrapper.name, wrapper.source) != wrapper.source:
                raise ValueError(f"`{wrapper.name}` differs between workloads, so it needs a name for each.")
        sizes, wrappers = program.span and program.span.sizes, ", ".join(wrapper.name for wrapper in program.wrappers)
        return f"    ({sizes}, lambda device, size: {variant.made_for}, {run}, [{wrappers}]),"

    def _function(self, draft: Draft) -> str:
        names = {}
        for name, text in draft.kernels.items():
            if text not in self.kernels:
                self.kernels[text] = self.packer.fresh(re.sub(r"_\d+$", "", name))
            names[f"kernels.{name}"] = f"kernels.{self.kernels[text]}"
        for name, node in draft.constants.items():
            self.constants[shared := self.packer.share(node)] = None
            names[f"w.{name}"] = f"w.{self.packer.name(shared)}"
        lines = [REFERENCE.sub(lambda match: names.get(match[0], match[0]), line) for line in draft.lines]
        text = function(f"NAME({', '.join(['w', *draft.parameters])})", lines)
        if text not in self.functions:
            self.functions[text] = self.packer.fresh("run_graph")
        return self.functions[text]

    def _parts(self) -> list[str]:
        return list(dict.fromkeys(node["definition"] for node in self.constants if node.op == "part"))

    def _library(self) -> str:
        # A softmax needs `x - max(x)` to be 0 at the maximum. Were a product in x fused with the subtraction, it would
        # be that product's rounding error, whose exponential overflows for large scores.
        target, nodes = _target(self.programs[0]), [node for program in self.programs for node in program.nodes]
        shifts = {"exp", "amax"} <= {node.args.get("kind", node.op) for node in nodes}
        options = [*target.flags, *[target.unfused] * shifts]
        flags = f", flags={options}" if options else ""
        source = "\n\n".join(text.replace("NAME", name) for text, name in self.kernels.items())
        helpers = targets.helpers(target.language, source)
        return f'kernels = kernelhub.runtime.{target.language}(r"""\n{helpers}\n\n{source}\n"""{flags})'

    def _harness(self) -> str:
        """Buffers that each call updates or replaces cannot be watched."""
        job, programs = self.programs[0].job, self.programs
        keeps_state, updates = any(program.aliasing for program in programs), any(p.effects for p in programs)
        is_pure = not (keeps_state or updates or job.gradients) and all(p.result is not None for p in programs)
        watched = "model.parameters()" if updates else "(*model.parameters(), *model.buffers())"
        return Template(Path(__file__).with_name("harness.txt").read_text().rstrip()).substitute(
            other_mode="not self.training" if job.mode == Mode.TRAIN else "self.training",
            autograd="" if job.gradients else " or (torch.is_grad_enabled() and self.needs_autograd(inputs))",
            tables="[module._parameters]" if keeps_state else "[module._parameters, module._buffers]",
            watched=watched if self.functions and not job.gradients else "()",
            device=f'"{torch.device(job.device).type}"',
            wrapped=MAX_WRAPPED,
            early=EARLY * (programs[0].on_gpu and is_pure),
        )


def _target(program: Program) -> Target:
    coarse = all(output.dtype == torch.bfloat16 for output in program.outputs)
    return Cuda(program.job.precision == Precision.EXACT, coarse) if program.on_gpu else Cpp()


def _described(value: Any, growing: Sequence[int] = ()) -> str:
    """What the file's `describe_input` gives."""
    if isinstance(value, torch.Tensor):
        shape = _listed(["size" if dim in growing else str(size) for dim, size in enumerate(value.shape)])
        return f"({shape}, {value.dtype}, device, 0)"
    if isinstance(value, list | tuple):
        return _listed([*map(_described, value)])
    return repr(repr(value))


def _listed(items: Sequence[str]) -> str:
    return f"({', '.join(items)}{',' * (len(items) == 1)})"
