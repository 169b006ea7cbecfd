"""The one import that a kernel file needs. It depends on nothing else in KernelHub."""

from collections.abc import Sequence
from typing import TypeVar

from .autograd import Fused
from .library import Library
from .replay import may_replay

__all__ = ["Fused", "cpp", "cuda", "may_replay", "tunable"]

T = TypeVar("T")


def cuda(source: str, flags: Sequence[str] = ()) -> Library:
    """Build device code. Each `__global__` function becomes `ops.name(*args, grid=, block=, shared=0)`."""
    return Library("cuda", source, flags)


def cpp(source: str, flags: Sequence[str] = ()) -> Library:
    """Build C++. Each top-level `void` function that is not static, inline or a template becomes `ops.name(*args)`."""
    return Library("cpp", source, flags)


def tunable(name: str, first: T, *others: T) -> T:
    """Declare a parameter and the values worth trying. The first is used; a sweep moves the best one there."""
    return first
