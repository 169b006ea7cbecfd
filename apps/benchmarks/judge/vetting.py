"""Refuses a task that no kernel could be judged on, and notes what its reference does."""

import math

import torch

from apps.benchmarks.judge import compare, layout, probes, usage
from apps.benchmarks.judge.faults import TaskError
from apps.benchmarks.judge.gate import SEATS
from apps.benchmarks.judge.layout import Layout
from apps.benchmarks.judge.pair import Pair, Result
from apps.benchmarks.judge.probes import PLAIN, Probe
from apps.benchmarks.judge.verdict import Facts, Mode, Precision, TensorInfo

Sample = dict[str, torch.Tensor]
SAMPLE_SIZE = 1 << 16
# Parts of the device's memory that a task's inputs, weights and outputs may take: at all, and without giving memory
# back between calls.
LARGEST, ROOMY = {"cuda": 1 / 4, "cpu": 1 / 8}, 1 / 6.2
# A verdict holds those about five times over, and what the reference allocates in a call three times: once in float64.
COPIES, PEAK_COPIES = 5, 3
# Of the memory: what verdicts may reserve, the rest being for their CUDA contexts, and what needs no reservation.
RESERVED, NEGLIGIBLE = 0.65, 1 / 80


def sample(tensor: torch.Tensor) -> torch.Tensor:
    """A copy of scattered elements, which outlives the tensor. They are the same for every tensor of a shape."""
    if tensor.numel() <= SAMPLE_SIZE:
        return tensor.clone()
    generator = torch.Generator(tensor.device).manual_seed(0)
    places = [torch.randint(size, (SAMPLE_SIZE,), generator=generator, device=tensor.device) for size in tensor.shape]
    return tensor[tuple(places)]


def samples(result: Result, root: str = "") -> Sample:
    return {path: sample(result.tensors[path]) for path in result.layout.paths(root)}


def distance(first: torch.Tensor, second: torch.Tensor) -> float:
    if first.shape != second.shape:
        return math.inf
    if not compare.is_inexact(first):
        return math.inf if compare.difference(first, second) else 0.0
    return compare.miss(first, second, compare.scale(second)).error


def vet(pair: Pair) -> Facts:
    reference = pair.reference
    _check_size(pair, size := reference.ask("input_bytes", int, axes=pair.axes))
    _make_room(pair, size)
    if reference.weights is None:
        pair.new_weights(1.0)
    drawn = samples(reference.read(pair.draw(Probe(PLAIN))), "input")
    probe = Probe(PLAIN)
    given = pair.draw(probe)
    again = samples(reference.read(given), "input")
    if drawn.keys() == again.keys() and not any(distance(drawn[path], again[path]) for path in drawn):
        pair.stir = True
        given = pair.draw(probe)
        again = samples(reference.read(given), "input")
    weights: Layout = reference.ask("state", Layout)
    result = reference.call()
    first = samples(result, "output")
    if not first and not any(distance(again[path], sample(result.tensors[path])) for path in again):
        raise TaskError("The reference returns no tensor and changes none of its inputs.")
    for path, tensor in result.tensors.items():
        if compare.is_inexact(tensor) and path.startswith("output") and math.isnan(compare.largest(tensor)):
            raise TaskError(f"The reference gives NaN in {path} on the task's own inputs.")
    outputs = [result.layout.views[path] for path in first]
    operators, flops, is_random = reference.ask("census", tuple[dict[str, int], int, bool])
    facts = _facts(operators, flops, list(given.views.values()), outputs, list(weights.views.values()))
    _check_size(pair, facts.compulsory_bytes)
    # Intermediate results, such as attention's scores, may dwarf the inputs, weights and outputs.
    _make_room(pair, facts.compulsory_bytes, reference.ask("peak", int) if pair.host.gpu else 0)
    _check_repeatable(pair, probe, first, is_random)
    return facts


def _check_repeatable(pair: Pair, probe: Probe, first: Sample, is_random: bool) -> None:
    pair.draw(probe)
    second = samples(pair.reference.call(), "output")
    for path, tensor in first.items():
        # Atomic additions may reorder a sum from one call to the next.
        allowed = (
            10 * probes.floor(tensor.dtype, Precision.STANDARD) if compare.is_inexact(tensor) and not is_random else 0
        )
        if (gap := distance(tensor, second.get(path, tensor.new_empty(0)))) > min(allowed, probes.USELESS):
            hint = "remove dropout, which train mode leaves on, and " * (pair.job.mode == Mode.TRAIN)
            raise TaskError(
                f"The reference disagrees with itself: two calls on the same inputs differ by {gap:.2g} in {path}. "
                f"To mend that, {hint}pass random numbers and state in as inputs."
            )


def _check_size(pair: Pair, size: int) -> None:
    if size > (limit := pair.info.memory * LARGEST[pair.info.kind]):
        raise TaskError(f"The task's tensors take {usage.size(size)}; the limit on this device is {usage.size(limit)}.")


def _make_room(pair: Pair, size: int, peak: int = 0) -> None:
    gate, share = pair.host.gate, (COPIES * size + PEAK_COPIES * peak) / pair.info.memory
    seats = min(SEATS, math.ceil(SEATS * share / RESERVED))
    if share > NEGLIGIBLE and seats > gate.memory.count:
        pair.reference.ask("drop_inputs")  # Whoever has the memory meanwhile may need all of it.
        pair.reference.trim(results=True)
        pair.finish_building()  # Nobody should wait for memory while a compiler runs.
        pair.host.pause(lambda: gate.take_memory(seats))
        pair.room = torch.cuda.mem_get_info()[0] if pair.host.gpu else pair.info.memory
    pair.frugal |= pair.info.kind == "cuda" and max(size, 2 * peak * bool(pair.axes)) > pair.room * ROOMY


def _bytes(view: layout.View) -> int:
    """What a view spans, with a broadcast dimension counted once."""
    sizes = (size for size, stride in zip(view.shape, view.stride, strict=True) if stride or not size)
    return math.prod(sizes) * layout.DTYPES[view.dtype].itemsize


def _facts(
    operators: dict[str, int],
    flops: int,
    inputs: list[layout.View],
    outputs: list[layout.View],
    weights: list[layout.View],
) -> Facts:
    views = [*dict.fromkeys(inputs), *outputs, *weights]
    floats = [view for view in views if layout.DTYPES[view.dtype].is_floating_point]
    return Facts(
        inputs=[TensorInfo(list(view.shape), view.dtype) for view in inputs],
        outputs=[TensorInfo(list(view.shape), view.dtype) for view in outputs],
        dtype=max(floats or views, key=_bytes).dtype,
        operators={name.replace("\0", ""): count for name, count in operators.items()},
        flops=flops,
        compulsory_bytes=sum(map(_bytes, views)),
        weight_bytes=sum(map(_bytes, weights)),
    )
