"""The reference and a kernel, each in its own process, given the same weights and inputs."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import torch

from apps.benchmarks.judge import compare, devices, driver, layout, probes, source
from apps.benchmarks.judge.faults import Fault, Rejected, TaskError
from apps.benchmarks.judge.guest import Called
from apps.benchmarks.judge.layout import Block, Layout
from apps.benchmarks.judge.party import Host, Party
from apps.benchmarks.judge.probes import Probe
from apps.benchmarks.judge.remote import Unreadable
from apps.benchmarks.judge.verdict import Axes, DeviceInfo, Job, Language


@dataclass(frozen=True)
class Result:
    layout: Layout
    tensors: dict[str, torch.Tensor]


class Side:
    """One party with a model. It loads in the background from the moment that it is made."""

    def __init__(self, host: Host, job: Job, role: str, cache: Path | None = None, *, rehearse: bool = False) -> None:
        name, fault = ("reference", TaskError) if role == "reference" else ("kernel", Rejected)
        self.job, self.party = job, Party(host, name, fault, cache, extension=job.extension)
        self.memory = self.party.memory
        self.party.send("load", seconds=job.build_timeout, job=job, role=role, rehearse=rehearse)
        self.weights: tuple[int, float] | None = None
        self.calls = 0
        self._failure: Fault | None = None

    def finish_loading(self) -> None:
        """A failure is raised at the next request."""
        if self.party.deadline and not self._failure:
            try:
                self.party.receive()
            except Fault as failure:
                self._failure = failure

    def ask(self, request: str, answer: Any = None, **arguments: Any) -> Any:
        self.finish_loading()
        if self._failure:
            raise self._failure
        seconds = self.call_seconds() if request in ("call", "decoy") else self.job.build_timeout
        return self.party.ask(request, answer, seconds=seconds, **arguments)

    def call_seconds(self) -> float:
        """The time limit of the call about to be made. An instance's first may compile."""
        self.calls += 1
        return self.job.build_timeout if self.calls == 1 else self.job.timeout

    def build(self, weights: tuple[int, float]) -> None:
        self.ask("build", seed=weights[0], gain=weights[1])
        self.weights, self.calls = weights, 0

    def call(self) -> Result:
        return self.read(self.ask("call", Called, poison=True).layout)

    def read(self, described: Layout) -> Result:
        with self.accessed():
            return Result(described, self.memory.tensors(described))

    def trim(self, *, results: bool) -> None:
        if results:
            self.memory.release()
        self.ask("trim", results=results)

    @contextmanager
    def accessed(self) -> Iterator[None]:
        try:
            yield
        except Unreadable as error:
            self.party.check_alive()
            self.party.fail(f"has tensors that cannot be read ({error})", crowded=driver.OUT_OF_MEMORY in str(error))


class Pair:
    def __init__(self, host: Host, job: Job, caches: dict[str, Path], *, frugal: bool) -> None:
        self.caches, self.incumbent = caches, job.incumbent
        job = msgspec.structs.replace(job, incumbent=None)  # No sandbox gets to read another's source.
        self.host, self.job = host, job
        self.reference = Side(host, msgspec.structs.replace(job, kernel=None), "reference")
        self.kernel = Side(host, job, "kernel", caches["kernel"])
        self.info: DeviceInfo = devices.gpu(0, job.device) if host.gpu else devices.cpu()
        self.room = self.info.memory  # What other verdicts left free when this one took the memory.
        self.frugal = frugal  # Give GPU memory back between calls.
        self.stir = False
        self.copy_weights = False
        self.weights = 0, 1.0
        self.axes: Axes = {}
        self._wants_rehearsal = bool(host.gpu)
        self._started: dict[str, Side] = {}

    def finish_building(self) -> None:
        """Whatever would compile later in the verdict fills its cache now, in a process that is then discarded.

        A failure there costs only time: the real build follows in any case.
        """
        sides, wanted, self._wants_rehearsal = [], self._wants_rehearsal, False
        if wanted and self.job.compile_baseline:
            sides.append(self._baseline("compiled", rehearse=True))
            self._started["compiled"] = self._baseline("compiled")
        if wanted and self.incumbent not in (None, self.job.kernel):
            sides.append(self._baseline("incumbent", rehearse=_can_rehearse(self.incumbent)))
        self.kernel.finish_loading()
        if wanted and self.kernel.party.is_open and _can_rehearse(self.job.kernel):
            sides.append(Side(self.host, self.job, "kernel", self.caches["kernel"], rehearse=True))
        for side in sides:
            side.finish_loading()
            side.party.close()
        for side in self._started.values():
            side.finish_loading()

    def _baseline(self, name: str, *, rehearse: bool = False) -> Side:
        kernel, role = (self.incumbent, "kernel") if name == "incumbent" else (None, name)
        job = msgspec.structs.replace(self.job, kernel=kernel)
        return Side(self.host, job, role, self.caches[name], rehearse=rehearse)

    def resize(self, axes: Axes) -> None:
        """Later probes have this size. The first call at it may compile."""
        if axes == self.axes:
            return
        for side in (self.reference, self.kernel):
            if self.host.gpu and side.calls:
                side.trim(results=True)
            side.calls = 0
        self.axes = axes

    def restore_weights(self, weights: tuple[int, float]) -> None:
        if weights != self.weights:
            self.weights = weights
            self.reference.build(weights)

    def replace_kernel(self, name: str) -> None:
        """The "incumbent" or the "compiled" reference takes the kernel's place."""
        self.kernel.party.close()
        self.kernel = self._started.pop(name) if name in self._started else self._baseline(name)
        self.copy_weights = False
        if not self.reference.party.is_open:
            self.revive_reference()

    def new_weights(self, gain: float) -> None:
        self.weights = secrets.randbits(62), gain
        self.reference.build(self.weights)

    def revive_reference(self) -> None:
        """After a probe that it could not take. On a GPU a failed assertion spoils the whole process."""
        self.reference = Side(self.host, self.reference.job, "reference")
        self.reference.build(self.weights)

    def draw(self, probe: Probe, *, hold: bool = False) -> Layout:
        """Give the reference a probe's inputs. With `hold` it keeps the last ones too, for a decoy call."""
        side = self.reference
        if self.frugal:
            side.trim(results=True)
        drawn: Layout = side.ask("draw", Layout, seed=probe.seed, copy=self.stir, axes=self.axes, hold=hold)
        if probe.kind != probes.PLAIN or self.stir:
            with side.accessed():
                for index, dtype in float_blocks(drawn).items():
                    data = side.memory.read(drawn.blocks[index])
                    probes.apply(probe, index, compare.real(data.view(dtype)), stir=self.stir)
                    side.memory.write(drawn.blocks[index], data)
        devices.synchronize(self.info.kind)
        return drawn

    def hand_over(self, drawn: Layout, *, queue: int | None = None) -> Layout:
        room = self.make_room(drawn, queue=queue)
        self.fill(room, drawn)
        return room

    def make_room(
        self, drawn: Layout, *, moved: bool = True, keep: int = 0, queue: int | None = None, hold: bool = False
    ) -> Layout:
        """Where the kernel takes inputs like the reference's. It learns nothing of their values."""
        kernel = self.kernel
        if kernel.weights != self.weights:
            kernel.build(self.weights)
            if self.copy_weights:
                self.match_weights(write=True)
        # With a block's handle, the kernel could open the reference's memory.
        wanted = Layout(drawn.trees, [Block(b"", 0, block.size) for block in drawn.blocks], drawn.views)
        room: Layout = kernel.ask("prepare", Layout, wanted=wanted, moved=moved, keep=keep, queue=queue, hold=hold)
        return room

    def fill(self, room: Layout, drawn: Layout) -> None:
        """Copy the reference's inputs to the kernel, which is stopped until its call."""
        with self.kernel.accessed():
            if room.views != drawn.views or len(room.blocks) != len(drawn.blocks):
                raise Unreadable("the inputs were not laid out as asked")
            for origin, target in zip(drawn.blocks, room.blocks, strict=True):
                self.kernel.memory.write(target, self.reference.memory.read(origin))
        devices.synchronize(self.info.kind)

    def exact(self, **options: Any) -> Result:
        result = self.reference.read(self.reference.ask("exact", Layout, **options))
        if self.frugal:
            self.reference.trim(results=False)
        return result

    def match_weights(self, *, write: bool) -> bool:
        """Whether a weight of the kernel's differs from the reference's of that name, or else of that shape."""
        ours, theirs = (side.read(side.ask("state", Layout)) for side in (self.kernel, self.reference))
        differs = False
        for path, origin in _counterparts(ours.layout, theirs.layout).items():
            wanted = theirs.tensors[origin].reshape(ours.tensors[path].shape)
            if compare.difference(ours.tensors[path], wanted):
                differs = True
                if write:
                    with self.kernel.accessed():
                        data = self.kernel.memory.read(ours.layout.block(path))
                        ours.layout.views[path].over(data).copy_(wanted)
                        self.kernel.memory.write(ours.layout.block(path), data)
        devices.synchronize(self.info.kind)
        return differs


def _can_rehearse(kernel: str | None) -> bool:
    """Triton and `load_inline` would launch on the addresses that fake tensors lack."""
    text = kernel or ""
    return "torch.compile(" in text and source.language(text) not in (Language.TRITON, Language.EXTENSION)


def float_blocks(drawn: Layout) -> dict[int, torch.dtype]:
    dtypes = {view.block: layout.DTYPES[view.dtype] for view in drawn.views.values() if 0 not in view.shape}
    return {
        i: dtype for i, dtype in dtypes.items() if (dtype.is_floating_point and dtype.itemsize > 1) or dtype.is_complex
    }


def _counterparts(ours: Layout, theirs: Layout) -> dict[str, str]:
    """By name; then by shape, in the order of their making if both sides have as many of that shape left."""

    def forms(side: Layout) -> dict[str, object]:
        return {path: (tuple(n for n in view.shape if n != 1), view.dtype) for path, view in side.views.items()}

    mine, others = forms(ours), forms(theirs)
    matches = {path: path for path, form in mine.items() if others.get(path) == form}
    for form in {form for path, form in mine.items() if path not in matches}:
        left, right = ([p for p, f in side.items() if f == form and matches.get(p) != p] for side in (mine, others))
        if len(left) == len(right):
            matches |= dict(zip(left, right, strict=True))
    return matches
