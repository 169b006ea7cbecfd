"""The error of a tensor: the largest |got - exact| / (|exact| + rms(exact)). There is no absolute tolerance."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy
import torch

CHUNK = {"cuda": 1 << 25, "cpu": 1 << 18}
SMALLEST_FILL = 9e3  # Masks use -1e4 and beyond.
FILL_GAP = 100
INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@dataclass(frozen=True)
class Miss:
    error: float = 0.0
    where: str = ""


def is_inexact(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def real(tensor: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def chunks(
    *tensors: torch.Tensor, origin: tuple[int, ...] = ()
) -> Iterator[tuple[tuple[int, ...], list[torch.Tensor]]]:
    """Matching pieces of tensors of one shape, whatever their strides, each with the index at which it starts."""
    first, limit = tensors[0], CHUNK[tensors[0].device.type]
    origin = origin or (0,) * first.dim()
    if first.numel() <= limit:
        if first.numel():
            yield origin, list(tensors)
        return
    dim = next(dim for dim, size in enumerate(first.shape) if size > 1)
    step = max(1, first.shape[dim] * limit // first.numel())
    for index, pieces in enumerate(zip(*(tensor.split(step, dim) for tensor in tensors), strict=True)):
        yield from chunks(*pieces, origin=(*origin[:dim], origin[dim] + index * step, *origin[dim + 1 :]))


def largest(tensor: torch.Tensor) -> float:
    """The largest magnitude; NaN if there is one."""
    tops = [torch.stack(torch.aminmax(_computable(piece))) for _, (piece,) in chunks(real(tensor))]
    return torch.cat(tops).abs().max().item() if tops else 0.0


def scale(exact: torch.Tensor) -> float:
    """The rms of the values that are neither non-finite nor the fill of a mask."""
    exact = real(exact)
    top = largest(exact)
    if top < SMALLEST_FILL and (top > 1e-12 or top == 0):
        norms = [torch.linalg.vector_norm(_computable(piece)) for _, (piece,) in chunks(exact)]
        return torch.stack(norms).double().norm().item() / math.sqrt(exact.numel()) if norms else 0.0
    top, rms = _below(exact, math.inf)
    while top >= SMALLEST_FILL:  # Fills stand far above all else. Two masks added together make two levels.
        lower, rest = _below(exact, top / 4)
        if lower > top / FILL_GAP or (lower == 0 and _below(exact, top)[0] > 0):
            break
        top, rms = lower, rest
    return rms


def miss(got: torch.Tensor, exact: torch.Tensor, rms: float) -> Miss:
    got, exact = real(got), real(exact).to(got.device)
    pieces = list(chunks(got, exact))
    if not pieces:
        return Miss()
    errors = torch.stack([_quick_errors(a, b, rms).max() for _, (a, b) in pieces]).tolist()
    for number, (_, (a, b)) in enumerate(pieces):
        if not errors[number] < 0.5:
            errors[number] = _errors(a, b, rms).max().item()
    if not (error := max(errors)):
        return Miss()
    origin, (ours, theirs) = pieces[errors.index(error)]
    return Miss(error, _place(origin, _errors(ours, theirs, rms), ours, theirs))


def difference(got: torch.Tensor, expected: torch.Tensor) -> str:
    """Where two tensors first differ in their bits, or nothing if they do not."""
    got, expected = real(got), real(expected)
    bits = INTEGERS[got.element_size()]
    for origin, (ours, theirs) in chunks(got, expected):
        if not torch.equal(ours.view(bits), theirs.view(bits)):
            return _place(origin, (ours.view(bits) != theirs.view(bits)).byte(), ours, theirs)
    return ""


def _computable(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor.dtype in (torch.float32, torch.float64) else tensor.float()


def _below(tensor: torch.Tensor, bound: float) -> tuple[float, float]:
    """The largest magnitude under `bound`, and the rms of all that are under it."""
    rows = []
    for _, (piece,) in chunks(tensor):
        sizes = piece.double().abs()
        inside = sizes < bound
        sizes.masked_fill_(~inside, 0)
        rows.append(torch.stack([sizes.max(), sizes.norm(), inside.count_nonzero().double()]))
    tops, norms, counts = torch.stack(rows).T
    return tops.max().item(), norms.norm().item() / math.sqrt(max(counts.sum().item(), 1))


def _quick_errors(got: torch.Tensor, exact: torch.Tensor, rms: float) -> torch.Tensor:
    got, exact = got.float() if got.element_size() == 1 else got, _computable(exact)
    return (got - exact).abs_().div_(exact.abs().add_(rms))


def _errors(got: torch.Tensor, exact: torch.Tensor, rms: float) -> torch.Tensor:
    """Also right for 0/0, for non-finite values, and for a fill of `finfo(dtype).min`, which float64 changes."""
    exact = exact.double()
    exact = torch.where(exact.isfinite() & (exact.abs() > 1e300), exact.sign() * torch.finfo(got.dtype).max, exact)
    errors = _quick_errors(got, exact, rms).nan_to_num(math.inf, math.inf)
    return errors.masked_fill_(got.double() == exact, 0)


def _place(origin: tuple[int, ...], badness: torch.Tensor, got: torch.Tensor, expected: torch.Tensor) -> str:
    index = list(map(int, numpy.unravel_index(int(badness.argmax()), badness.shape)))
    at = f"at {[start + position for start, position in zip(origin, index, strict=True)]} " if index else ""
    return f"{at}it is {got[tuple(index)].item():.9g}, not {expected[tuple(index)].item():.9g}"
