"""A built source, with a callable for each of its entry points."""

import os
from collections.abc import Sequence
from typing import Any

import torch

from . import extension, quick, signature, toolchain

Extent = int | Sequence[int]
DEFAULT_BUILD = "quick" if __package__ == "kernelhub.runtime" else "extension"  # Any other copy is in a wheel.

# By namespace. An operator can be defined only once in a process, and lives as long as its torch library does.
BUILT: dict[str, tuple[torch.library.Library, dict[str, "Function"]]] = {}


class Function:
    """Both builds implement one torch operator, which is how torch.compile sees the call without a graph break."""

    def __init__(self, declared: signature.Signature, operator: Any, launcher: quick.Launcher) -> None:
        self.signature, self.operator, self.launcher = declared, operator, launcher
        self.on_gpu = declared.device == "cuda"

    def __call__(
        self, *arguments: Any, grid: Extent | None = None, block: Extent | None = None, shared: int = 0
    ) -> None:
        launch = []
        if self.on_gpu:
            if grid is None or block is None:
                raise TypeError(f"{self.signature.name} needs grid= and block=")
            launch = [[*_three(grid), *_three(block), shared]]
            if 0 in launch[0][:3]:
                return
        if torch.compiler.is_compiling():
            self.operator(*arguments, *launch)
        else:
            self.signature.check(arguments)
            self.launcher(*arguments, *launch)


class Library:
    def __init__(self, language: str, source: str, flags: Sequence[str]) -> None:
        as_extension = os.environ.get("KERNELHUB_BUILD", DEFAULT_BUILD) == "extension"
        namespace = f"kernelhub_{toolchain.digest(__package__, language, source, tuple(flags), as_extension)}"
        if namespace not in BUILT:
            BUILT[namespace] = _build(namespace, language, source, flags, as_extension)
        vars(self).update(BUILT[namespace][1])

    def __getattr__(self, name: str) -> Function:
        raise AttributeError(f"The source has no entry point `{name}`. It has: {', '.join(vars(self))}")


def _three(extent: Extent) -> list[int]:
    return [*extent, 1, 1][:3] if isinstance(extent, tuple | list) else [extent, 1, 1]  # type: ignore[list-item]


def _build(
    namespace: str, language: str, source: str, flags: Sequence[str], as_extension: bool
) -> tuple[torch.library.Library, dict[str, Function]]:
    device = "cuda" if language == "cuda" else "cpu"
    signatures = signature.read(source, device)
    launchers: dict[str, quick.Launcher] = {}
    if as_extension:
        extension.build(namespace, language, source, flags, signatures)
    else:
        launchers = (quick.build_cuda if language == "cuda" else quick.build_cpp)(source, flags, signatures)
    operators, functions = torch.library.Library(namespace, "FRAGMENT"), {}
    for declared in signatures:
        name = declared.name
        operators.define(declared.schema)
        operators.impl(name, lambda *arguments: None, "Meta")
        if not as_extension:
            operators.impl(name, _checking(declared, launchers[name]), device.upper())
        operator = getattr(getattr(torch.ops, namespace), name).default
        functions[name] = Function(declared, operator, launchers.get(name, operator))
    return operators, functions


def _checking(declared: signature.Signature, launcher: quick.Launcher) -> quick.Launcher:
    def launch(*arguments: Any) -> None:
        declared.check(arguments[: len(declared.parameters)])
        launcher(*arguments)

    return launch
