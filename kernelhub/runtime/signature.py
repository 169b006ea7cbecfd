"""Reads the entry points of a CUDA or C++ source, and checks arguments against them."""

import ctypes
import operator
import re
from dataclasses import dataclass
from typing import Any

import torch

_HALF, _BFLOAT = torch.float16, torch.bfloat16
# An empty tuple admits every dtype. C++ has no portable 16-bit floats, so they pass as their bits.
POINTEES: dict[str, tuple[torch.dtype, ...]] = {
    "void": (),
    **dict.fromkeys(["float", "float2", "float4"], (torch.float32,)),
    **dict.fromkeys(["double", "double2"], (torch.float64,)),
    **dict.fromkeys(["half", "__half", "half2", "__half2", "_Float16"], (_HALF,)),
    **dict.fromkeys(["__nv_bfloat16", "nv_bfloat16", "__nv_bfloat162", "nv_bfloat162"], (_BFLOAT,)),
    **dict.fromkeys(["uint16_t", "unsigned short"], (torch.uint16, _HALF, _BFLOAT)),
    **dict.fromkeys(["int16_t", "short"], (torch.int16,)),
    **dict.fromkeys(["int", "int32_t"], (torch.int32,)),
    **dict.fromkeys(["unsigned", "unsigned int", "uint32_t"], (torch.uint32, torch.int32)),
    **dict.fromkeys(["long", "long long", "int64_t"], (torch.int64,)),
    **dict.fromkeys(["unsigned long", "unsigned long long", "uint64_t"], (torch.uint64, torch.int64)),
    **dict.fromkeys(["int8_t", "char", "signed char"], (torch.int8,)),
    **dict.fromkeys(["uint8_t", "unsigned char"], (torch.uint8, torch.bool)),
    **dict.fromkeys(["uint2", "uint4", "int2", "int4"], ()),
    "bool": (torch.bool,),
}
SCALARS: dict[str, Any] = {
    "float": ctypes.c_float,
    "double": ctypes.c_double,
    "bool": ctypes.c_bool,
    **dict.fromkeys(["int", "int32_t"], ctypes.c_int32),
    **dict.fromkeys(["unsigned", "unsigned int", "uint32_t"], ctypes.c_uint32),
    **dict.fromkeys(["long", "long long", "int64_t", "ptrdiff_t"], ctypes.c_int64),
    **dict.fromkeys(["unsigned long", "unsigned long long", "uint64_t", "size_t"], ctypes.c_uint64),
}

_NOT_CODE = re.compile(r'//[^\n]*|/\*.*?\*/|"(?:\\.|[^"\\\n])*"|^[ \t]*#(?:\\\n|[^\n])*', re.S | re.M)
_ATTRIBUTE = re.compile(r"\b(?:__launch_bounds__|__cluster_dims__|__maxnreg__|__attribute__)\s*\(")
_DEFINITION = re.compile(r"(?P<before>[^;{}]*?)\bvoid\s+(?:__global__\s+)?(?P<name>\w+)\s*\((?P<list>[^()]*)\)\s*\{")
_QUALIFIER = re.compile(r"\b(?:const|volatile|__restrict__|__restrict|__grid_constant__)\b|\bstd::")


@dataclass(frozen=True)
class Parameter:
    name: str
    type: str
    pointer: bool
    written: bool

    @property
    def ctype(self) -> Any:
        return ctypes.c_void_p if self.pointer else SCALARS[self.type]

    @property
    def schema_type(self) -> str:
        if self.pointer:
            return "Tensor"
        return {"float": "float", "double": "float", "bool": "bool"}.get(self.type, "int")


@dataclass(frozen=True)
class Signature:
    name: str
    parameters: tuple[Parameter, ...]
    device: str

    @property
    def schema(self) -> str:
        """As torch.library wants it. On CUDA the last argument holds the grid, the block and the shared bytes."""
        items = [
            f"Tensor{f'(w{i}!)' if p.written else ''}? a{i}" if p.pointer else f"{p.schema_type} a{i}"
            for i, p in enumerate(self.parameters)
        ]
        return f"{self.name}({', '.join(items + ['int[] launch'] * (self.device == 'cuda'))}) -> ()"

    def check(self, arguments: tuple[Any, ...]) -> None:
        if len(arguments) != len(self.parameters):
            names = ", ".join(parameter.name for parameter in self.parameters)
            raise TypeError(f"{self.name}({names}) takes {len(self.parameters)} arguments, not {len(arguments)}")
        for parameter, value in zip(self.parameters, arguments, strict=True):
            if problem := self._tensor_problem(parameter, value) if parameter.pointer else _problem(parameter, value):
                declared = parameter.type + "*" * parameter.pointer
                raise TypeError(f"{self.name}: `{declared} {parameter.name}` {problem}")

    def _tensor_problem(self, parameter: Parameter, value: Any) -> str:
        if value is None:
            return ""
        if not isinstance(value, torch.Tensor):
            return f"needs a tensor or None, not {type(value).__name__}"
        if (dtypes := POINTEES[parameter.type]) and value.dtype not in dtypes:
            return f"was given a {value.dtype} tensor"
        if not (value.is_cuda if self.device == "cuda" else value.is_cpu):
            return f"was given a tensor on {value.device}"
        return ""


def _problem(parameter: Parameter, value: Any) -> str:
    if isinstance(value, torch.Tensor):
        return "needs a number, not a tensor"
    if parameter.schema_type != "int":
        return "" if isinstance(value, int | float) else f"needs a number, not {type(value).__name__}"
    if not isinstance(value, int):
        return f"needs an integer, not {type(value).__name__}"
    return "" if parameter.ctype(value).value == operator.index(value) else f"cannot hold {value}"


def read(source: str, device: str) -> list[Signature]:
    code = _top_level(_without_attributes(_NOT_CODE.sub(" ", source)))
    found = []
    for match in _DEFINITION.finditer(code):
        words = set(re.findall(r"\w+", match[0][: match.start("name") - match.start()]))
        is_entry = "__global__" in words if device == "cuda" else not words & {"static", "inline"}
        if is_entry and "template" not in words:
            texts = [] if match["list"].strip() in ("", "void") else match["list"].split(",")
            found.append(Signature(match["name"], tuple(_parameter(match["name"], text) for text in texts), device))
    if not found:
        wanted = "`__global__ void` function" if device == "cuda" else "`void` function that is not static or inline"
        raise ValueError(f"The source defines no top-level {wanted}. Call a template from a plain function.")
    return found


def _parameter(function: str, text: str) -> Parameter:
    *words, name = _QUALIFIER.sub(" ", text).replace("*", " ").split() or [""]
    kind, stars = " ".join(words), text.count("*")
    if stars > 1 or kind not in (POINTEES if stars else SCALARS):
        raise ValueError(
            f"{function}: cannot pass `{' '.join(text.split())}`. Parameters are named numbers "
            f"({', '.join(SCALARS)}) or pointers to {', '.join(POINTEES)}."
        )
    return Parameter(name, kind, bool(stars), bool(stars) and not re.search(r"\bconst\b", text.partition("*")[0]))


def _without_attributes(code: str) -> str:
    while match := _ATTRIBUTE.search(code):
        end, depth = match.end(), 1
        while depth and end < len(code):
            depth += {"(": 1, ")": -1}.get(code[end], 0)
            end += 1
        code = f"{code[: match.start()]} {code[end:]}"
    return code


def _top_level(code: str) -> str:
    """The code with the inside of every pair of braces removed, except for `extern "C"` blocks."""
    kept: list[str] = []
    hiding: list[bool] = []
    for piece in re.split(r"(\bextern\s*\{|[{}])", code):
        if piece == "}" and hiding:
            hiding.pop()
        if not any(hiding):
            kept.append(piece)
        if piece.endswith("{"):
            hiding.append(piece == "{")
    return "".join(kept)
