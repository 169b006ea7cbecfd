"""Runs all the steps of an LSTM or GRU layer in one kernel, whose blocks hold the recurrent weights in registers."""

from functools import cache

import torch

from apps.memory.recipes.graph import Node, Program, Stage, aten, blank
from apps.memory.recipes.primitives import permute, stored, template

STAGE = Stage.SPECIAL
BLOCKS = 8  # In a cluster. As many threads share a hidden unit, and each sends the result to one block.
CLUSTERS = 14  # That an H100 runs at once, at the least.
MOST_ITEMS, WIDEST = 4, 256
PLAIN = (0, 1, 2)
GATES = {"lstm": 4, "gru": 3}
CELLS = {
    "lstm": """\
carried[item] = sigmoid(given[item][1] + sums[1]) * carried[item]
+ sigmoid(given[item][0] + sums[0]) * tanh32(given[item][2] + sums[2]);
fresh[item] = sigmoid(given[item][3] + sums[3]) * tanh32(carried[item]);""",
    "gru": """\
const float proposed = tanh32(given[item][2] + sigmoid(given[item][0] + sums[0]) * sums[2]);
fresh[item] = carried[item] = proposed + sigmoid(given[item][1] + sums[1]) * (carried[item] - proposed);""",
}
KERNEL = """\
constexpr int WIDTH = {width}, GATES = {gates}, ITEMS = {items}, BATCH = {batch}, WAYS = {ways}, STEPS = {steps};
__shared__ __align__(16) float hidden[2 * ITEMS * WIDTH];
const int part = threadIdx.x % 8, unit = blockIdx.x % 8 * (WIDTH / 8) + threadIdx.x / 8;
const int way = blockIdx.x / 8 % WAYS, first = min(int(blockIdx.x / 8 / WAYS * ITEMS), BATCH - ITEMS);
Pack<float, 4> weights[GATES][WIDTH / 32];
float bias[GATES], given[ITEMS][GATES], carried[ITEMS], fresh[ITEMS];
#pragma unroll
for (int gate = 0; gate < GATES; ++gate) {{
const int row = (way * GATES + gate) * WIDTH + unit;
bias[gate] = {bias}[row];
#pragma unroll
for (int j = 0; j < WIDTH / 32; ++j) weights[gate][j] = load<4>({weight} + row * WIDTH + j * 32 + part * 4);
}}
auto fetch = [&](int step) {{
const Int time = way ? STEPS - 1 - step : step;
#pragma unroll
for (int i = 0; i < ITEMS * GATES; ++i) {{
const Int item = time * BATCH + first + i / GATES;
given[i / GATES][i % GATES] = {projected}[((item * WAYS + way) * GATES + i % GATES) * WIDTH + unit];
}}
}};
#pragma unroll
for (int item = 0; item < ITEMS; ++item) {{
const int row = (({layer} * WAYS + way) * BATCH + first + item) * WIDTH;
hidden[item * WIDTH + threadIdx.x] = {hidden}[row + threadIdx.x];
carried[item] = {carried}[row + unit];
}}
cluster_arrive();
fetch(0);
cluster_wait();
#pragma unroll 1
for (int step = 0; step < STEPS; ++step) {{
#pragma unroll
for (int item = 0; item < ITEMS; ++item) {{
float sums[GATES] = {{}};
#pragma unroll
for (int j = 0; j < WIDTH / 32; ++j) {{
const auto last = load<4>(hidden + (step % 2 * ITEMS + item) * WIDTH + j * 32 + part * 4);
#pragma unroll
for (int i = 0; i < GATES * 4; ++i) sums[i / 4] = fmaf(weights[i / 4][j].at[i % 4], last.at[i % 4], sums[i / 4]);
}}
#pragma unroll
for (int gate = 0; gate < GATES; ++gate) sums[gate] = across<8, plus>(sums[gate]) + bias[gate];
{cell}
}}
#pragma unroll
for (int item = 0; item < ITEMS; ++item) {{
cluster_store(hidden + ((step + 1) % 2 * ITEMS + item) * WIDTH + unit, part, fresh[item]);
}}
cluster_arrive();  // Global memory is touched after this, so that the barrier does not wait for it.
const Int time = way ? STEPS - 1 - step : step;
#pragma unroll
for (int item = 0; item < ITEMS; ++item) {{
if (part == 0) out0[((time * BATCH + first + item) * WAYS + way) * WIDTH + unit] = fresh[item];
}}
if (step + 1 < STEPS) fetch(step + 1);
cluster_wait();
}}
#pragma unroll
for (int item = 0; item < ITEMS; ++item) {{
if (part == 0) out0[((Int(STEPS) * BATCH + first + item) * WAYS + way) * WIDTH + unit] = carried[item];
}}"""


def apply(program: Program) -> Program:
    unrolled = cache(layers)

    def rule(node: Node) -> Node | None:
        return unrolled(node.source)[node["index"]] if node.op == "item" and suits(node.source) else None

    return program.rewrite(rule) if program.capability >= 90 else program


def states(node: Node) -> list[Node]:
    return node["hx"] if node.op == "lstm" else [node["hx"]]


def suits(node: Node) -> bool:
    if node.op not in GATES or "batch_first" not in node.args or not node["has_biases"]:
        return False
    (count, batch, width), ways = states(node)[0].shape, 1 + node["bidirectional"]
    plain = len(node["params"]) == 4 * count and all(x.constant and x.dtype == torch.float32 for x in node["params"])
    return plain and width % 32 == 0 and width <= WIDEST and 0 < batch * ways <= 2 * CLUSTERS * MOST_ITEMS


def layers(node: Node) -> list[Node]:
    """The output, the last hidden states and, for an LSTM, the last cells."""
    ways, swap = 1 + node["bidirectional"], [1, 0, 2] if node["batch_first"] else [0, 1, 2]
    x, given = permute(node.source, swap), [stored(state, PLAIN) for state in states(node)]
    (steps, batch), width, hidden, cells = x.shape[:2], given[0].shape[2], [], []
    for layer in range(node["num_layers"]):
        own = node["params"][4 * ways * layer : 4 * ways * (layer + 1)]
        input_weight, weight, input_bias, bias = (aten.cat(own[kind::4]) for kind in range(4))
        inputs = {"projected": stored(aten.linear(x, input_weight, input_bias), PLAIN), "weight": weight, "bias": bias}
        meta = blank([steps + 1, batch, ways * width], torch.float32)  # The row after the last step holds the cells.
        result = template(recurrence, meta, **inputs, hidden=given[0], carried=given[-1], kind=node.op, layer=layer)
        result = stored(result)
        x = aten.slice(result, 0, 0, steps)
        for way, last in enumerate([steps - 1, 0][:ways]):
            half = aten.slice(result, 2, way * width, (way + 1) * width)
            hidden.append(aten.slice(half, 0, last, last + 1))
            cells.append(aten.slice(half, 0, steps, steps + 1))
    return [permute(x, swap), aten.cat(hidden), aten.cat(cells)]


def recurrence(kernel, node: Node, finish) -> None:
    (rows, batch, _), width = node.shape, node["hidden"].shape[2]
    ways = node.shape[2] // width
    items = min(MOST_ITEMS, batch, -(-batch // (CLUSTERS // ways)))
    pointers = {name: kernel.reading(node[name]) for name in ("projected", "weight", "bias", "hidden", "carried")}
    sizes = {"width": width, "gates": GATES[node["kind"]], "items": items, "batch": batch, "ways": ways}
    text = KERNEL.format(cell=CELLS[node["kind"]], steps=rows - 1, layer=node["layer"], **sizes, **pointers)
    kernel.attributes = f"__cluster_dims__({BLOCKS}, 1, 1) "
    kernel.compose(text, [], blocks=BLOCKS * ways * -(-batch // items), threads=width)
