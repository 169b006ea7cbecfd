"""A running sum or product along the last dimension, in one kernel with the elementwise work around it."""

import math

import torch

from apps.memory.recipes.graph import Node, Program, Stage, aten, blank
from apps.memory.recipes.indexing import Index, unflatten
from apps.memory.recipes.lowering import is_float
from apps.memory.recipes.primitives import cast, template, wide
from apps.memory.recipes.scopes import Scope

STAGE = Stage.SPECIAL
OPERATIONS = {"cumsum": ("+", "0.0f"), "cumprod": ("*", "1.0f")}
KERNEL = """\
__shared__ float warps[2][{warps}];
const Int row = blockIdx.x;
float carried = {neutral};
for (Int step = 0; step < {steps}; ++step) {{
const Int turn = step * {threads} + threadIdx.x;
[[maybe_unused]] const Int chunk = {chunk};
float running[{lanes}];
for (int k = 0; k < {lanes}; ++k) running[k] = {neutral};
if (turn < {chunks}) {{
@
}}
for (int k = 1; k < {lanes}; ++k) running[k] {sign}= running[k - 1];
float through = running[{lanes} - 1];
for (int apart = 1; apart < 32; apart *= 2) {{
const float earlier = __shfl_up_sync(~0u, through, apart);
if (threadIdx.x % 32 >= apart) through {sign}= earlier;
}}
if (threadIdx.x % 32 == 31) warps[step % 2][threadIdx.x / 32] = through;
float before = __shfl_up_sync(~0u, through, 1), tile = {neutral};
if (threadIdx.x % 32 == 0) before = {neutral};
__syncthreads();
for (int warp = 0; warp < {warps}; ++warp) {{
if (warp == threadIdx.x / 32) before {sign}= tile;
tile {sign}= warps[step % 2][warp];
}}
for (int k = 0; k < {lanes}; ++k) running[k] = carried {sign} (before {sign} running[k]);
carried {sign}= tile;
if (turn < {chunks}) {{
@
}}
}}"""


def apply(program: Program) -> Program:
    return program.rewrite(rule) if program.on_gpu else program


def rule(node: Node) -> Node | None:
    if flips_last(node) and node.source.op == "template" and flips_last(inner := node.source.source):
        scanned = node.source
        if scanned["writer"] is scan and not scanned["backwards"]:
            return template(scan, scanned.meta, self=inner.source, kind=scanned["kind"], backwards=True)
    if node.op == "cat" and (result := exclusive(node)):
        return result
    if node.op not in OPERATIONS or not is_float(node) or not node.rank or node["dim"] % node.rank != node.rank - 1:
        return None
    scanned = template(scan, blank(node.shape, torch.float32), self=wide(node.source), kind=node.op, backwards=False)
    return cast(scanned, node.dtype)


def exclusive(node: Node) -> Node | None:
    """Zeros before a running sum might as well stand before what it sums."""
    zeros, scanned = node["tensors"][0], node["tensors"][-1]
    if len(node["tensors"]) != 2 or node["dim"] % node.rank != node.rank - 1 or zeros.op not in ("zeros", "zeros_like"):
        return None
    if scanned.args.get("writer") is not scan or scanned["kind"] != "cumsum" or scanned["backwards"]:
        return None
    if node.dtype != torch.float32:
        return None
    shifted = aten.cat([aten.zeros(zeros.shape, dtype=node.dtype, device=node.meta.device), scanned.source], -1)
    return template(scan, blank(node.shape, node.dtype), self=shifted, kind="cumsum", backwards=False)


def flips_last(node: Node) -> bool:
    return node.op == "flip" and [dim % node.rank for dim in node["dims"]] == [node.rank - 1]


def scan(kernel, node: Node, finish) -> None:
    length, (sign, neutral) = node.shape[-1], OPERATIONS[node["kind"]]
    rows, lanes = node.numel // length, math.gcd(length, 4)
    chunks = length // lanes
    warps = min(-(-chunks // 32), 8 if rows >= 512 else 32)
    flat = Index.over("row", rows) * length + Index.over("chunk", chunks) * lanes + Index.over("k", lanes)
    position, reading, writing = unflatten(flat, node.shape), *(Scope(kernel, lanes, node.numel) for _ in range(2))
    slot = "running[0]" if lanes == 1 else f"running[{lanes - 1} - k]" if node["backwards"] else "running[k]"
    value = reading.value(node.source, position)
    reading.body.append(f"{slot} = {value};")
    finish(writing, position, slot)
    sizes = {"warps": warps, "threads": 32 * warps, "steps": -(-chunks // (32 * warps)), "chunks": chunks}
    chunk = f"{chunks - 1} - turn" if node["backwards"] else "turn"
    text = KERNEL.format(sign=sign, neutral=neutral, lanes=lanes, chunk=chunk, **sizes)
    kernel.compose(text, [reading, writing], blocks=rows, threads=32 * warps)
