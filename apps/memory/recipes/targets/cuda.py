"""Deals a kernel's elements out to threads so that each warp's accesses fall in few sectors."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from apps.memory.recipes.graph import Node, Order
from apps.memory.recipes.indexing import divisors
from apps.memory.recipes.kernel import WARP, Kernel, Plan
from apps.memory.recipes.scopes import Access, Loop, block

BLOCK, LARGEST_BLOCK = 256, 1024
BUSY_THREADS = 1 << 16
PER_THREAD = 24  # The most elements of a row, and at least half as many.
IN_REGISTERS = 64
UNROLLED = 256
CACHED = 1 << 20


def _power_of_two(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()


class Cuda:
    language, packs, unfused = "cuda", True, "--fmad=false"

    def __init__(self, exact: bool, coarse: bool) -> None:
        """`coarse` says that every result is rounded to bfloat16, which keeps fewer bits than fast math does."""
        relaxed = ["--use_fast_math", "--ftz=false"] if coarse else ["--prec-div=false"]
        self.flags = [] if exact else relaxed  # The quick division is off by two units in the last place.

    def plans(self, rough: Plan, root: Node, orders: Sequence[Order], pending: Sequence[Node]) -> Iterable[Plan]:
        if rough.length == 1:
            yield from (replace(rough, lanes=lanes) for lanes in (8, 4, 2, 1) if root.numel % lanes == 0)
            yield from self._tiles(root, orders)
        elif rough.shares_rows:
            for lanes in (lanes for lanes in (8, 4, 2, 1) if rough.length % lanes == 0):
                each = PER_THREAD if rough.rows * rough.length > PER_THREAD * BUSY_THREADS else lanes
                yield replace(rough, lanes=lanes, threads=min(LARGEST_BLOCK, _power_of_two(rough.length // each)))
                if rough.length <= 2 * IN_REGISTERS:
                    yield replace(rough, lanes=lanes)
        else:
            passes = sum(node.op == "reduce" for node in pending) + (root.numel > rough.rows * rough.after)
            most = max(1, IN_REGISTERS // rough.length) if passes > 1 and rough.length <= UNROLLED else 8
            yield from (replace(rough, lanes=n) for n in (8, 4, 2, 1) if rough.after % n == 0 and n <= most)

    def _tiles(self, root: Node, orders: Sequence[Order]) -> Iterable[Plan]:
        """Lanes along what another layout has innermost, for a transpose, or along the rows of a stencil."""
        for threads_order in orders:
            dims = [dim for dim in reversed(threads_order) if root.shape[dim] > 1]
            innermost = {next((dim for dim in reversed(other) if root.shape[dim] > 1), 0) for other in orders}
            rows = [dim for dim in dims[1:] if max(divisors(root.shape[dim], 8)) > 2][:1]
            for dim in (dim for dim in dims[1:] if dim in innermost or dim in rows):
                domain, size = (*(other for other in threads_order if other != dim), dim), root.shape[dim]
                for lanes in {max(divisors(size, 8)), *[16] * (size % 16 == 0 and dim in innermost)}:
                    yield Plan(domain, lanes, tiled=True)

    def cost(self, kernel: Kernel) -> float:
        threads = kernel.plan.threads
        warp = [{"item": t, "spot": t, "row": t // threads, "chunk": t % threads} for t in range(WARP)]
        moving = sum(_sectors(access, warp) * _weight(access) for access in kernel.accesses)
        counting = 6 * max(access.count / access.lanes for access in kernel.accesses)
        return (moving + counting) * max(1, BUSY_THREADS / (kernel.items * threads)) ** 0.5

    def keeps(self, length: int) -> bool:
        return False  # The compiler keeps a short row in registers, since its loops are unrolled.

    def over_lanes(self, lanes: int, body: list[str], clause: str) -> list[str]:
        return ["#pragma unroll", *block(f"for (Int k = 0; k < {lanes}; ++k)", body)]

    def reduction_clause(self, totals: list[tuple[str, str]]) -> str:
        return ""

    def loop(self, loop: Loop, body: list[str]) -> list[str]:
        threads = loop.kernel.plan.threads if loop.shared else 1
        steps = -(-loop.steps // threads)
        short = steps * loop.lanes <= (IN_REGISTERS if threads > 1 else UNROLLED)
        pragma = "#pragma unroll" if short else f"#pragma unroll {4 if loop.lanes > 1 else 8}"
        if threads == 1:
            return [pragma, *block(f"for (Int {loop.name} = 0; {loop.name} < {steps}; ++{loop.name})", body)]
        guarded = block(f"if (chunk < {loop.steps})", body) if loop.steps % threads else body
        step = [f"const Int chunk = step * {threads} + threadIdx.x % {threads};", *guarded]
        totals = [f"{name} = across<{threads}, {combine}>({name});" for name, combine in loop.totals]
        return [pragma, *block(f"for (Int step = 0; step < {steps}; ++step)", step), *totals]

    def frame(self, kernel: Kernel, body: list[str]) -> list[str]:
        size, threads = self.launch(kernel)[1], kernel.plan.threads
        item = f"const Int item = Int(blockIdx.x) * {size} + threadIdx.x;"
        if threads > WARP:
            return ["const Int row = blockIdx.x;", *body]
        if kernel.shares_rows:
            row = f"Int(blockIdx.x) * {size // threads} + threadIdx.x / {threads}"
            last = kernel.items - 1
            return [f"const Int row = min(Int({row}), Int({last}));  // Spare threads repeat the last row.", *body]
        if not kernel.plan.tiled:
            return [item, f"if (item >= {kernel.items}) return;", *body]
        spot = f"const Int spot = item / {WARP * kernel.groups} * {WARP} + item % {WARP};"
        group = f"[[maybe_unused]] const Int group = item / {WARP} % {kernel.groups};"
        return [item, spot, group, f"if (spot >= {kernel.spots}) return;", *body]

    def launch(self, kernel: Kernel) -> tuple[int, int]:
        if kernel.launch:
            return kernel.launch
        threads = kernel.plan.threads
        size = threads if threads > WARP else BLOCK if kernel.items * threads > BUSY_THREADS else BLOCK // 2
        return -(-kernel.items * threads // size), size

    def heading(self, kernel: Kernel) -> str:
        bounds = ", ".join(map(str, filter(None, [self.launch(kernel)[1], kernel.at_once])))
        return f"__global__ void {kernel.attributes}__launch_bounds__({bounds})"


def _weight(access: Access) -> float:
    cached = access.node.bytes < CACHED and access.count > access.node.numel
    return access.count / access.lanes / (4 if cached else 1)


def _sectors(access: Access, warp: list[dict[str, int]]) -> float:
    """What a warp pays to move all of its lanes: 32-byte sectors, 128-byte lines and instructions."""
    size = access.node.dtype.itemsize
    starts = [access.index.at(thread) * size for thread in warp]
    lines = len({start // 128 for start in starts})
    if access.packed:
        span = access.lanes * size
        sectors = len({(start + offset) // 32 for start in starts for offset in range(0, span, 16)})
        return sectors + (lines / 2 + 2) * -(-span // 16)
    repeats = access.lanes if any(variable.name == "k" for variable in access.index.variables) else 1
    return (len({start // 32 for start in starts}) + lines / 2 + 2) * repeats
