"""Runs the task and kernel files of a wheel unchanged, where there is no KernelHub to import."""

import builtins
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from .. import toolchain
from ..binding import own_randomness

LAUNCH = re.compile(r"<<<(.*?)>>>", re.S)
DEFAULT_STREAMS = ("0", "NULL", "nullptr", "cudaStreamDefault", "cudaStreamLegacy")


def load(package: str, name: str) -> ModuleType:
    path = Path(sys.modules[package].__path__[0], f"{name}.py")
    module = ModuleType(f"{package}.{name}")
    vars(module).update(__file__=str(path), __builtins__=vars(builtins) | {"__import__": _importer(package)})
    sys.modules[module.__name__] = module
    with own_randomness(), torch.inference_mode(False):
        torch.default_generator.manual_seed(0)  # As in the judge, both files draw the same constants.
        exec(compile(path.read_text(encoding="utf-8"), path, "exec", dont_inherit=True), vars(module))
    setattr(sys.modules[package], name, module)
    return module


def _importer(package: str) -> Callable[..., ModuleType]:
    def redirected(name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
        root, dot, rest = name.partition(".")
        if level == 0 and name == "task":
            return sys.modules[f"{package}.reference"]
        name = f"{package}{dot}{rest}" if level == 0 and root == "kernelhub" else name
        return builtins.__import__(name, globals, locals, fromlist, level)

    return redirected


@contextmanager
def adapted_extensions(package: str) -> Iterator[None]:
    """Inside, `load_inline` builds in a folder of this package's, and its kernels launch on the current stream."""
    from torch.utils import cpp_extension

    original = cpp_extension.load_inline

    def load_inline(name: str, cpp_sources: Any, cuda_sources: Any = None, *args: Any, **options: Any) -> Any:
        if cuda_sources:
            texts = [cuda_sources] if isinstance(cuda_sources, str) else cuda_sources
            cuda_sources = ["#include <c10/cuda/CUDAStream.h>", *map(on_current_stream, texts)]
        with toolchain.building(toolchain.build_folder(package, name)) as folder:
            return original(name, cpp_sources, cuda_sources, *args, **options | {"build_directory": str(folder)})

    cpp_extension.load_inline = load_inline
    try:
        yield
    finally:
        cpp_extension.load_inline = original


def on_current_stream(source: str) -> str:
    def completed(launch: re.Match[str]) -> str:
        items = [""]
        for character in launch[1]:
            if character == "," and sum(map(items[-1].count, "([{")) == sum(map(items[-1].count, ")]}")):
                items.append("")
            else:
                items[-1] += character
        if len(items) < 2 or (len(items) > 3 and items[3].strip() not in DEFAULT_STREAMS):
            return launch[0]
        return f"<<<{','.join([*items, ' 0'][:3])}, c10::cuda::getCurrentCUDAStream()>>>"

    return LAUNCH.sub(completed, source)
