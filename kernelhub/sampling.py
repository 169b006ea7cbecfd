"""Expressions that draw tensors like the ones given: of the same form and scale, and with masks kept as masks."""

import math
from typing import Any

import torch

PLAIN = (bool, int, float, str, type(None), torch.dtype)
FILL = -9e3  # Additive masks use -1e4 and beyond.


class Unsupported(TypeError):
    pass


def literal(value: Any) -> str:
    return f'float("{value}")' if isinstance(value, float) and not math.isfinite(value) else repr(value)


def spelled(value: Any, label: str, sizes: list[tuple[str, int]], *, values: bool = True) -> str:
    """An argument as a format string. Its sizes and integers are added to `sizes`, and stand in it by number."""

    def size(name: str, number: int) -> str:
        sizes.append((name, number))
        return f"{{{len(sizes) - 1}}}"

    if isinstance(value, torch.Tensor):
        if type(value) not in (torch.Tensor, torch.nn.Parameter) or value.layout != torch.strided or value.is_nested:
            raise Unsupported(f"`{label}` is not a plain dense tensor")
        shape = [size(f"{label}_dim{dim}", number) for dim, number in enumerate(value.shape)]
        return drawn(value, shape) if values else f"{value.dtype}{shape}"
    if type(value) is int:
        return size(f"{label}_value", value)
    if isinstance(value, list | tuple):
        items = [spelled(item, f"{label}_{index}", sizes, values=values) for index, item in enumerate(value)]
        return f"[{', '.join(items)}]" if isinstance(value, list) else f"({', '.join(items)}{',' * (len(items) == 1)})"
    if isinstance(value, dict) and all(isinstance(key, str) for key in value):
        pairs = [f"{_escaped(k)}: {spelled(item, f'{label}_{k}', sizes, values=values)}" for k, item in value.items()]
        return f"{{{{{', '.join(pairs)}}}}}"
    if isinstance(value, PLAIN):
        return _escaped(value)
    raise Unsupported(
        f"`{label}` is a {type(value).__name__}. A task takes tensors and plain values, in tuples, lists and dicts: "
        "capture a module that takes those, or wrap this one in such a module"
    )


def drawn(tensor: torch.Tensor, shape: list[str]) -> str:
    tensor, sizes, dtype = tensor.detach(), f"[{', '.join(shape)}]", tensor.dtype
    if tensor.is_meta or tensor.is_complex() or not tensor.numel():
        return f"torch.randn({sizes}).to({dtype})"
    if dtype == torch.bool:
        return _mask(tensor, shape)
    if not tensor.is_floating_point():
        return f"torch.randint({int(tensor.min())}, {int(tensor.max()) + 1}, {sizes}, dtype={dtype})"
    wide = tensor.float()
    if ((wide == 0) | (wide < FILL)).all() and tensor.dim():
        zeros = f"torch.zeros({sizes}, dtype={dtype})"
        return (
            f"{zeros}.masked_fill({_mask(wide < FILL, shape)}, {literal(tensor.min().item())})" if wide.any() else zeros
        )
    return _numbers(wide.nan_to_num(0, 0, 0), sizes) + f".to({dtype})" * (dtype != torch.float32) + _layout(tensor)


def _numbers(tensor: torch.Tensor, sizes: str) -> str:
    low, high, mean, spread = (float(x) for x in (tensor.min(), tensor.max(), tensor.mean(), tensor.std(correction=0)))
    if low == high:
        return f"torch.full({sizes}, {low:.6g}, dtype=torch.float32)"
    if low >= 0:  # It may go into a root or a logarithm.
        return f"(torch.rand({sizes}) * {high - low:.3g} + {low:.3g})"
    return f"(torch.randn({sizes}) * {spread:.3g}{f' + {mean:.3g}' * (abs(mean) > spread / 4)})"


def _layout(tensor: torch.Tensor) -> str:
    if tensor.is_contiguous() or 0 in tensor.stride():
        return ""
    order = sorted(range(tensor.dim()), key=lambda dim: -tensor.stride()[dim])
    back = [order.index(dim) for dim in range(tensor.dim())]
    return f".permute({order}).contiguous().permute({back})" if order != sorted(order) else ""


def _mask(mask: torch.Tensor, shape: list[str]) -> str:
    """A causal mask, or else padding of the same share."""
    sizes, first = f"[{', '.join(shape)}]", bool(mask.flatten()[0])
    if (mask == first).all():
        return f"torch.full({sizes}, {first})"
    past = torch.ones_like(mask).tril(mask.shape[-1] - mask.shape[-2]) if mask.dim() > 1 else None
    if past is not None and torch.equal(mask == first, past):
        return f"{'~' * (not first)}torch.ones({sizes}, dtype=torch.bool).tril({shape[-1]} - {shape[-2]})"
    share = float((mask == first).float().mean())
    return f"(torch.arange({shape[-1]}) {'<' if first else '>='} {share:.3g} * {shape[-1]}).expand({sizes}).clone()"


def _escaped(value: Any) -> str:
    return literal(value).replace("{", "{{").replace("}", "}}")
