"""Says where a nest of tensors lies in a process's memory, in plain data. The values themselves never travel."""

from collections.abc import Callable
from typing import Annotated, Any

import numpy
import torch
from msgspec import Meta, Struct

from apps.benchmarks.judge import driver

Count = Annotated[int, Meta(ge=0)]
# A pair: ("tensor", its path), ("value", a plain value), ("dtype", its name), or a container's type and its items.
Tree = Any
DTYPES = {str(dtype).removeprefix("torch."): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}
NUMBERS = {float: torch.float64, int: torch.int64, bool: torch.bool}
NAMES = {dtype: name for name, dtype in DTYPES.items()}


class LayoutError(TypeError):
    pass


class Block(Struct, frozen=True, array_like=True):
    """One storage. On a GPU it has the handle of its allocation, and its address counts from the start of that."""

    handle: bytes
    address: Count
    size: Count

    def overlaps(self, other: "Block") -> bool:
        start, end = max(self.address, other.address), min(self.address + self.size, other.address + other.size)
        return self.handle == other.handle and start < end


class View(Struct, frozen=True, array_like=True):
    block: Count
    offset: Count
    shape: tuple[Count, ...]
    stride: tuple[Count, ...]
    dtype: str

    def over(self, data: torch.Tensor) -> torch.Tensor:
        """This view of a block's bytes."""
        dtype = DTYPES[self.dtype]
        if 0 in self.shape:
            return torch.empty(self.shape, dtype=dtype, device=data.device)
        typed = data[: len(data) - len(data) % dtype.itemsize].view(dtype)
        return typed.as_strided(self.shape, self.stride, self.offset)


class Layout(Struct, array_like=True):
    trees: dict[str, Tree]
    blocks: list[Block]
    views: dict[str, View]  # By path, such as "output[1]['low']".

    def block(self, path: str) -> Block:
        return self.blocks[self.views[path].block]

    def paths(self, root: str) -> list[str]:
        return [path for path in self.views if path.startswith(root)]


def flatten(value: Any, path: str, tensors: dict[str, torch.Tensor]) -> Tree:
    """The tree of a value. Its tensors are added to `tensors`."""
    if isinstance(value, numpy.generic):
        value = value.item()
    if type(value) in NUMBERS and path.startswith("output"):  # A computed number is compared as a tensor is.
        value = torch.tensor(value, dtype=NUMBERS[type(value)])
    if isinstance(value, torch.Tensor):
        if type(value) not in (torch.Tensor, torch.nn.Parameter) or value.layout != torch.strided or value.is_meta:
            raise LayoutError(f"{path} is a {type(value).__name__} ({value.layout}), not a plain dense torch.Tensor")
        tensors[path] = value
        return "tensor", path
    if value is None or type(value) in (bool, int, float, str):
        return "value", value
    if isinstance(value, torch.dtype):
        return "dtype", NAMES[value]
    if isinstance(value, list | tuple):
        items = [flatten(item, f"{path}[{index}]", tensors) for index, item in enumerate(value)]
        return "list" if isinstance(value, list) else "tuple", items
    if isinstance(value, dict):
        keys = sorted(value, key=repr) if path.startswith("output") else value
        return "dict", [(key, flatten(value[key], f"{path}[{key!r}]", tensors)) for key in keys]
    raise LayoutError(f"{path} is a {type(value).__name__}. Use tensors and plain values, in tuples, lists and dicts")


def rebuild(tree: Tree, tensor: Callable[[str], Any]) -> Any:
    kind, content = tree
    if kind in ("list", "tuple"):
        return (list if kind == "list" else tuple)(rebuild(item, tensor) for item in content)
    if kind == "dict":
        return {key: rebuild(item, tensor) for key, item in content}
    return tensor(content) if kind == "tensor" else DTYPES[content] if kind == "dtype" else content


def convert(value: Any, change: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """A copy of a nest with each tensor changed. A tensor that stands twice is changed once."""
    tensors: dict[str, torch.Tensor] = {}
    tree = flatten(value, "input", tensors)
    changed = {key: change(tensor) for key, tensor in {id(tensor): tensor for tensor in tensors.values()}.items()}
    return rebuild(tree, lambda path: changed[id(tensors[path])])


def copy(value: Any, retype: Callable[[torch.dtype], torch.dtype] = lambda dtype: dtype) -> Any:
    """A copy of a nest in which the same tensors share memory, and have the same strides."""
    storages: dict[tuple[int, torch.dtype], torch.Tensor] = {}

    def copied(tensor: torch.Tensor) -> torch.Tensor:
        key = tensor.untyped_storage().data_ptr(), tensor.dtype
        if key not in storages:
            storages[key] = tensor.new_empty(0).set_(tensor.untyped_storage()).to(retype(tensor.dtype), copy=True)
        return storages[key].as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    return convert(value, copied)


def leaves(value: Any, root: str = "input") -> dict[str, torch.Tensor]:
    tensors: dict[str, torch.Tensor] = {}
    flatten(value, root, tensors)
    return tensors


def describe(**roots: Any) -> tuple[Layout, dict[str, torch.Tensor]]:
    """The layout, and the tensors that must stay alive for as long as it is to hold."""
    tensors: dict[str, torch.Tensor] = {}
    trees = {name: flatten(value, name, tensors) for name, value in roots.items()}
    blocks: dict[Block, int] = {}
    views = {}
    for path, tensor in tensors.items():
        if tensor.is_conj() or tensor.is_neg():
            tensor = tensors[path] = tensor.resolve_conj().resolve_neg()
        storage = tensor.untyped_storage()
        address, size = storage.data_ptr(), storage.nbytes()
        handle, address = driver.export(address) if tensor.is_cuda and size else (b"", address)
        index = blocks.setdefault(Block(handle, address, size), len(blocks))
        offset = int(tensor.storage_offset())
        views[path] = View(index, offset, tuple(tensor.shape), tensor.stride(), NAMES[tensor.dtype])
    return Layout(trees, list(blocks), views), tensors
