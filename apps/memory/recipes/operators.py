"""Elementwise operators as C expressions over floats, the same for CUDA and C++. A bool is 0 or 1."""

import math
import re

import torch

from apps.memory.recipes.graph import Node

COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
EXPRESSIONS = {
    "add": "{self} + {alpha} * {other}",
    "sub": "{self} - {alpha} * {other}",
    "rsub": "{other} - {alpha} * {self}",
    "mul": "{self} * {other}",
    "multiply": "{self} * {other}",
    "div": "{self} / {other}",
    "true_divide": "{self} / {other}",
    "addcmul": "{self} + {value} * {tensor1} * {tensor2}",
    "neg": "-{self}",
    "abs": "fabsf({self})",
    "square": "{self} * {self}",
    "reciprocal": "1.0f / {self}",
    "sqrt": "sqrtf({self})",
    "rsqrt": "rsqrt32({self})",
    "exp": "exp32({self})",
    "expm1": "expm1_32({self})",
    "log": "log32({self})",
    "log1p": "log1p32({self})",
    "tanh": "tanh32({self})",
    "erf": "erf32({self})",
    "sign": "float({self} > 0) - float({self} < 0)",
    "maximum": "larger({self}, {other})",
    "minimum": "smaller({self}, {other})",
    "clamp_min": "larger({self}, {min})",
    "clamp_max": "smaller({self}, {max})",
    "clamp": "clamp({self}, {min}, {max})",
    "clip": "clamp({self}, {min}, {max})",
    "hardtanh": "clamp({self}, {min_val}, {max_val})",
    "relu": "larger({self}, 0.0f)",
    "relu6": "clamp({self}, 0.0f, 6.0f)",
    "leaky_relu": "{self} > 0 ? {self} : {self} * {negative_slope}",
    "elu": "{scale} * ({self} > 0 ? {self} : {alpha} * expm1_32({input_scale} * {self}))",
    "selu": "1.05070099f * ({self} > 0 ? {self} : 1.67326324f * expm1_32({self}))",
    "sigmoid": "sigmoid({self})",
    "log_sigmoid": "smaller({self}, 0.0f) - log1p32(exp32(-fabsf({self})))",
    "silu": "{self} * sigmoid({self})",
    "hardsigmoid": "clamp({self} + 3.0f, 0.0f, 6.0f) * (1.0f / 6.0f)",
    "hardswish": "{self} * clamp({self} + 3.0f, 0.0f, 6.0f) * (1.0f / 6.0f)",
    "softplus": "{self} * {beta} > {threshold} ? {self} : log1p32(exp32({self} * {beta})) / {beta}",
    "mish": "mish({self})",
    "gelu": "gelu({self})",
    "where": "{condition} != 0 ? {self} : {other}",
    "masked_fill": "{mask} != 0 ? {value} : {self}",
    "logical_not": "float({self} == 0)",
    "binade": "binade({self})",
    **{name: f"float({{self}} {symbol} {{other}})" for name, symbol in COMPARISONS.items()},
}
POWERS = {
    1: "{self}",
    2: "{self} * {self}",
    3: "{self} * {self} * {self}",
    4: "({self} * {self}) * ({self} * {self})",
    0.5: "sqrtf({self})",
    -0.5: "rsqrt32({self})",
    -1: "1.0f / {self}",
    -2: "1.0f / ({self} * {self})",
}
CASTS = {
    torch.float32: "{self}",
    torch.float16: "from_half(to_half({self}))",
    torch.bfloat16: "from_bfloat(to_bfloat({self}))",
    torch.bool: "float({self} != 0)",
}
ABSENT = {"min": -math.inf, "max": math.inf}
COSTLY = re.compile(r"(?<!rsqrt)32\(|\b(?:sigmoid|mish|gelu|gelu_tanh)\(")
# The first value, and how the next is taken in.
REDUCTIONS = {"sum": (0.0, "plus"), "amax": (-math.inf, "larger"), "amin": (math.inf, "smaller")}


def pattern(node: Node) -> str | None:
    """The node's expression with its arguments' names in braces, if it is elementwise and we can compute it."""
    if not representable(node) or node.args.get("rounding_mode"):
        return None
    if node.op == "pow":
        return POWERS.get(node["exponent"])
    if node.op == "_to_copy":
        return CASTS[node.dtype]
    if node.dtype == torch.bool and node.op not in (*COMPARISONS, "logical_not", "mul"):
        return None
    if node.op == "gelu" and node["approximate"] == "tanh":
        return "gelu_tanh({self})"
    if node.op == "div" and not isinstance(node["other"], Node) and 1e-30 < abs(node["other"]) < 1e30:
        return "{self} * (1.0f / {other})"
    return EXPRESSIONS.get(node.op)


def representable(node: Node) -> bool:
    """Whether our kernels can hold the node and its inputs."""
    metas = [node.meta, *(source.meta for source in node.inputs)]
    return all(isinstance(meta, torch.Tensor) and meta.dtype in CASTS and meta.numel() for meta in metas)


def expression(node: Node, operands: dict[Node, str]) -> str:
    def text(name: str) -> str:
        value = node[name]
        return operands[value] if isinstance(value, Node) else number(ABSENT[name] if value is None else value)

    filled = re.sub(r"\{(\w+)\}", lambda match: text(match[1]), pattern(node) or "")
    return re.sub(r"(?<![\w.])1\.0f \* ", "", filled)


def number(value: float) -> str:
    if math.isnan(value):
        return "NAN"
    text = "INFINITY" if abs(value) > torch.finfo(torch.float32).max else f"{abs(float(value))!r}f"
    return f"(-{text})" if value < 0 else text


def costly(node: Node) -> bool:
    return bool(COSTLY.search(pattern(node) or ""))
