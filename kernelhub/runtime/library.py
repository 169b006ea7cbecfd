"""A built source, with a callable for each of its entry points."""

import os
from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter
from typing import Any

import torch

from . import extension, quick, signature, toolchain

Extent = int | Sequence[int]
DEFAULT_BUILD = "quick" if __package__ == "kernelhub.runtime" else "extension"  # Any other copy is in a wheel.

# By namespace. An operator can be defined only once in a process, and lives as long as its torch library does.
BUILT: dict[str, tuple[torch.library.Library, dict[str, "Function"]]] = {}


class Function:
    """Both builds implement one torch operator, which is how torch.compile sees the call without a graph break.

    Any other call goes around the dispatcher. With cold caches, each line here takes microseconds.
    """

    def __init__(self, declared: signature.Signature, operator: Any, launcher: quick.Launcher) -> None:
        self.signature, self.operator, self.launcher = declared, operator, launcher
        self.on_gpu, self.kind = declared.device == "cuda", attrgetter("dtype", f"is_{declared.device}")
        self.passed: set[tuple[Any, ...]] = set()  # The kinds of arguments, all tensors, that were checked.

    def call(self, *arguments: Any, grid: Extent | None = None, block: Extent | None = None, shared: int = 0) -> None:
        if not self.on_gpu:
            launch: tuple[list[int], ...] = ()
        elif type(grid) is int and type(block) is int and grid:
            launch = ([grid, 1, 1, block, 1, 1, shared],)
        elif grid is None or block is None:
            raise TypeError(f"{self.signature.name} needs grid= and block=")
        elif 0 in _three(grid):
            return
        else:
            launch = ([*_three(grid), *_three(block), shared],)
        if torch.compiler.is_compiling():
            self.operator(*arguments, *launch)
        else:
            self.launcher(*self.raw(arguments), *launch)

    def raw(self, arguments: tuple[Any, ...]) -> Iterable[Any]:
        """Checked, and with addresses for tensors."""
        try:
            kinds = tuple(map(self.kind, arguments))
        except AttributeError:
            self.signature.check(arguments)
            return [
                value.data_ptr() if isinstance(value, torch.Tensor) else 0 if value is None else value
                for value in arguments
            ]
        if kinds not in self.passed:
            self.signature.check(arguments)
            self.passed.add(kinds)
        return map(torch.Tensor.data_ptr, arguments)


class Library:
    def __init__(self, language: str, source: str, flags: Sequence[str]) -> None:
        as_extension = os.environ.get("KERNELHUB_BUILD", DEFAULT_BUILD) == "extension"
        namespace = f"kernelhub_{toolchain.digest(__package__, language, source, tuple(flags), as_extension)}"
        if namespace not in BUILT:
            BUILT[namespace] = _build(namespace, language, source, flags, as_extension)
        vars(self).update({name: function.call for name, function in BUILT[namespace][1].items()})

    def __getattr__(self, name: str) -> Callable[..., None]:
        raise AttributeError(f"The source has no entry point `{name}`. It has: {', '.join(vars(self))}")


def _three(extent: Extent) -> list[int]:
    return [*extent, 1, 1][:3] if isinstance(extent, tuple | list) else [extent, 1, 1]  # type: ignore[list-item]


def _build(
    namespace: str, language: str, source: str, flags: Sequence[str], as_extension: bool
) -> tuple[torch.library.Library, dict[str, Function]]:
    device = "cuda" if language == "cuda" else "cpu"
    signatures = signature.read(source, device)
    if as_extension:
        launchers = extension.build(namespace, language, source, flags, signatures)
    else:
        launchers = (quick.build_cuda if language == "cuda" else quick.build_cpp)(source, flags, signatures)
    operators, functions = torch.library.Library(namespace, "FRAGMENT"), {}
    for declared in signatures:
        name = declared.name
        operators.define(declared.schema)
        operators.impl(name, lambda *arguments: None, "Meta")
        functions[name] = Function(declared, getattr(getattr(torch.ops, namespace), name).default, launchers[name])
        if not as_extension:
            operators.impl(name, _launching(functions[name]), device.upper())
    return operators, functions


def _launching(function: Function) -> quick.Launcher:
    count = len(function.signature.parameters)
    return lambda *arguments: function.launcher(*function.raw(arguments[:count]), *arguments[count:])
