"""The plan of a multi-stage kernel, and what can be found wrong with it before any code is written."""

import math
from collections.abc import Iterator
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from apps.benchmarks.judge.verdict import DeviceInfo, Facts
from apps.memory.operators import Family, families, family

WARP, BLOCK_THREADS = 32, 1024
THREAD_REGISTERS, BLOCK_REGISTERS, REGISTER_BYTES = 255, 65_536, 4
MAX_FAULTS = 12

Count = Annotated[int, Meta(ge=1, le=2**48)]
Name = Annotated[str, Meta(max_length=80)]


class Axis(Struct, forbid_unknown_fields=True):
    size: Count
    tile: Count
    tiles: Count


class Buffer(Struct, forbid_unknown_fields=True):
    space: Literal["global", "shared", "registers"]
    shape: Annotated[list[Count | Name], Meta(max_length=8)]
    bytes: Annotated[int, Meta(ge=1, le=16)] = 4


class Stage(Struct, forbid_unknown_fields=True):
    do: str
    reads: list[Name] = []
    writes: list[Name] = []


class Launch(Struct, forbid_unknown_fields=True):
    name: Name
    stages: list[Stage]
    threads: Count | None = None  # None for a call to a library.
    axes: dict[Name, Axis] = {}
    buffers: dict[Name, Buffer] = {}

    def elements(self, buffer: Buffer) -> int:
        """An axis stands for its whole size in global memory, and for one tile of it elsewhere."""
        extents = {name: axis.size if buffer.space == "global" else axis.tile for name, axis in self.axes.items()}
        return math.prod(extents.get(item, 1) if isinstance(item, str) else item for item in buffer.shape)

    def bytes_in(self, space: str) -> int:
        return sum(self.elements(item) * item.bytes for item in self.buffers.values() if item.space == space)


class Plan(Struct, forbid_unknown_fields=True):
    launches: list[Launch]


def is_multi_stage(facts: Facts) -> bool:
    """Whether a product's result feeds another product or a softmax, so that tiles must be kept between stages."""
    present = families(facts.operators)
    products = sum(calls for name, calls in facts.operators.items() if family(name) == Family.MATMUL)
    return bool(present & {Family.ATTENTION, Family.RECURRENT}) or products >= (1 if Family.SOFTMAX in present else 2)


def faults(text: str, facts: Facts, device: DeviceInfo) -> list[str]:
    try:
        plan = msgspec.json.decode(text, type=Plan)
    except (msgspec.DecodeError, RecursionError) as error:
        return [f"The plan cannot be read: {str(error)[:300]}"]
    found = [
        f"{launch.name}: {fault}"
        for launch in plan.launches
        for fault in (*_tiling(launch), *_shapes(launch, facts), *_resources(launch, device))
    ]
    return [*found, *_order(plan, facts)][:MAX_FAULTS]


def _tiling(launch: Launch) -> Iterator[str]:
    for name, axis in launch.axes.items():
        if axis.tiles != (needed := -(-axis.size // axis.tile)):
            yield f"`{name}` has {axis.size} elements, which take {needed} tiles of {axis.tile}, not {axis.tiles}."
    for name, buffer in launch.buffers.items():
        for item in buffer.shape:
            if isinstance(item, str) and item not in launch.axes:
                yield f"the shape of `{name}` names `{item}`, which is no axis."


def _shapes(launch: Launch, facts: Facts) -> Iterator[str]:
    written = {name for stage in launch.stages for name in stage.writes}
    for name, size in (_sizes("input", facts) | _sizes("output", facts)).items():
        if buffer := launch.buffers.get(name):
            if buffer.space != "global":
                yield f"`{name}` is in global memory. Give a tile of it a name of its own."
            elif (covered := launch.elements(buffer)) != size:
                yield f"`{name}` has {size} elements, but its shape covers {covered}."
        elif launch.threads and name in written:
            yield f"it writes `{name}`, but gives no shape for it."


def _resources(launch: Launch, device: DeviceInfo) -> Iterator[str]:
    on_gpu = device.kind == "cuda"
    room, kind = (device.shared_memory, "shared memory") if on_gpu else (device.cache, "cache")
    if 0 < room < (shared := launch.bytes_in("shared")):
        yield f"its tiles take {shared} bytes of {kind}, and there are {room}."
    if not (on_gpu and launch.threads):
        return
    if launch.threads > BLOCK_THREADS:
        yield f"a block has {BLOCK_THREADS} threads at most, not {launch.threads}."
    needed = -(-launch.bytes_in("registers") // (REGISTER_BYTES * launch.threads))
    limit = min(THREAD_REGISTERS, BLOCK_REGISTERS // (WARP * -(-launch.threads // WARP)))
    if needed > limit:
        yield f"its tiles alone take {needed} registers a thread. Each of {launch.threads} threads can have {limit}."


def _order(plan: Plan, facts: Facts) -> Iterator[str]:
    """Shared memory and registers last for one launch."""
    lasting = {"weights", *_sizes("input", facts)}
    for launch in plan.launches:
        fleeting = {name for name, buffer in launch.buffers.items() if buffer.space != "global"}
        ready = lasting - fleeting
        for stage in launch.stages:
            yield from (
                f"{launch.name}: `{name}` is read before it is written." for name in stage.reads if name not in ready
            )
            ready.update(stage.writes)
        lasting |= ready - fleeting
    yield from (f"Nothing writes `{name}`." for name in _sizes("output", facts) if name not in lasting)


def _sizes(kind: str, facts: Facts) -> dict[str, int]:
    tensors = facts.inputs if kind == "input" else facts.outputs
    return {f"{kind}{index}": math.prod(tensor.shape) for index, tensor in enumerate(tensors)}
