"""Spells pooling as a short loop over each window, which takes in the elementwise work on both sides."""

import math
import re
from functools import partial

from apps.memory.recipes.graph import Node, Program, Stage, aten
from apps.memory.recipes.lowering import is_float
from apps.memory.recipes.primitives import cast, over_windows, wide, window

STAGE = Stage.SPECIAL
MOST_TAPS = 512
WIDEST_STRIDE = 8  # Beyond this, neighbouring threads share no sector.


def apply(program: Program) -> Program:
    return program.rewrite(partial(rule, program.on_gpu))


def rule(on_gpu: bool, node: Node) -> Node | None:
    named = re.fullmatch(r"(max|avg|adaptive_avg|adaptive_max)_pool([123])d", node.op)
    if not named or not is_float(node):
        return None
    x, count = wide(node.source), int(named[2])
    sizes = node.shape[-count:]
    if named[1] == "adaptive_avg" and set(sizes) == {1}:
        return cast(aten.mean(x, list(range(x.rank - count, x.rank)), True), node.dtype)
    if named[1] not in ("max", "avg"):
        return None

    def each(values: int | list[int]) -> list[int]:
        values = [values] if isinstance(values, int) else list(values)
        return values * count if len(values) == 1 else values

    taps, padding = each(node["kernel_size"]), each(node["padding"])
    geometry = {
        "stride": each(node["stride"] or taps),
        "padding": padding,
        "dilation": each(node.args.get("dilation", 1)),
    }
    if math.prod(taps) > MOST_TAPS or (on_gpu and geometry["stride"][-1] > WIDEST_STRIDE):
        return None
    if named[1] == "max":
        return cast(over_windows("amax", window(x, sizes, taps, -math.inf, **geometry), count), node.dtype)
    if node["ceil_mode"] or (any(padding) and not node["count_include_pad"]):
        return None  # The divisor then differs from window to window.
    divisor = node.args.get("divisor_override") or math.prod(taps)
    return cast(over_windows("sum", window(x, sizes, taps, 0.0, **geometry), count) / divisor, node.dtype)
