"""Tensors and plain values in tuples, lists and dicts. torch.compile traces `split` and `join`."""

from collections.abc import Iterator
from typing import Any

import torch

PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)
ALIGNMENT = 16
Outline = Any  # A nest without its tensors and numbers: the schema type of each stands in its place.


def split(value: Any, leaves: list[Any]) -> Outline:
    """The outline of a nest. Its tensors and numbers are added to `leaves`."""
    for kinds, name in (
        ((torch.Tensor,), "Tensor"),
        ((bool,), "bool"),
        ((int, torch.SymInt), "SymInt"),
        ((float, torch.SymFloat), "float"),
    ):
        if isinstance(value, kinds):
            leaves.append(value)
            return name
    if type(value) is tuple or type(value) is list:
        return type(value).__name__, tuple([split(item, leaves) for item in value])
    if type(value) is dict:
        return "dict", tuple([(key, split(item, leaves)) for key, item in value.items()])
    if isinstance(value, torch.dtype):
        return "dtype", str(value)
    return ("value", value) if value is None or type(value) is str else ("object", type(value).__name__)


def join(outline: Outline, leaves: Iterator[Any]) -> Any:
    if isinstance(outline, str):
        return next(leaves)
    kind, content = outline
    if kind == "dict":
        return {key: join(item, leaves) for key, item in content}
    if kind in ("tuple", "list"):
        items = [join(item, leaves) for item in content]
        return items if kind == "list" else tuple(items)
    if kind == "object":
        raise TypeError(f"a {content} cannot pass through an operator")
    return getattr(torch, content.removeprefix("torch.")) if kind == "dtype" else content


def settled(value: Any, ranges: dict[int, tuple[float, float]], *, anyhow: bool = False) -> Any:
    """With each number that lies in its range, or `anyhow` each that has one, at the start of that range."""
    leaves: list[Any] = []
    if not ranges or "('object'," in repr(outline := split(value, leaves)):
        return value
    for position, (low, high) in ranges.items():
        if (
            position < len(leaves)
            and type(leaves[position]) is type(low)
            and (anyhow or low <= leaves[position] <= high)
        ):
            leaves[position] = low
    return join(outline, iter(leaves))


def leaves_of(value: Any) -> list[Any]:
    """Those in named tuples and other kinds of dict too."""
    if isinstance(value, dict):
        value = [value[key] for key in sorted(value, key=repr)]
    return [leaf for item in value for leaf in leaves_of(item)] if isinstance(value, tuple | list) else [value]


def tensors_of(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in leaves_of(value) if isinstance(leaf, torch.Tensor)]


def form(value: Any) -> str:
    """All that a kernel may rely on but the device and the tensors' values, as in `(float32[4, 8]:[8, 1], 2.0)`."""
    if isinstance(value, torch.Tensor):
        if not is_plain(value):
            return f"a {type(value).__name__} that is not plain and dense"
        strides = [stride if size > 1 else 0 for size, stride in zip(value.shape, value.stride(), strict=True)]
        offset = f"+{value.data_ptr() % ALIGNMENT}" if value.data_ptr() % ALIGNMENT else ""
        return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}:{strides}{offset}"
    if isinstance(value, tuple | list):
        return f"({', '.join(map(form, value))})"
    if isinstance(value, dict):
        return f"{{{', '.join(f'{key!r}: {form(item)}' for key, item in value.items())}}}"
    return repr(value) if isinstance(value, int | float | str | torch.dtype | None) else f"a {type(value).__name__}"


def is_plain(tensor: torch.Tensor) -> bool:
    if type(tensor) not in PLAIN_TENSORS or torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        return False
    return tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_conj() or tensor.is_neg())


def key(values: Any) -> tuple[Any, ...]:
    """Differs wherever `form` or a device does, and takes far less time. Some exotic tensors raise RuntimeError."""
    return tuple(
        [
            (x.shape, x.stride(), x.dtype, x.device, x.data_ptr() % ALIGNMENT, x.is_conj())
            if type(x) in PLAIN_TENSORS
            else key(x)
            if isinstance(x, tuple | list)
            else form(x) + repr([tensor.device for tensor in tensors_of(x)])
            for x in values
        ]
    )


def numbers(value: Any) -> list[int]:
    """The sizes of a nest's tensors, and its integers."""
    lists = [leaf.shape if isinstance(leaf, torch.Tensor) else [leaf] for leaf in leaves_of(value)]
    return [number for each in lists for number in each if type(number) is int]
