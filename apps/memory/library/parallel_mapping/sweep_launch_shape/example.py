import triton
import triton.language as tl

from kernelhub.runtime import tunable

BLOCK = tunable("BLOCK", 1024, 512, 2048, 4096)
WARPS = tunable("WARPS", 4, 8)


@triton.jit
def row_sums_kernel(x, out, cols, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    total = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, cols, BLOCK):
        c = start + tl.arange(0, BLOCK)
        total += tl.load(x + row * cols + c, mask=c < cols, other=0.0)
    tl.store(out + row, tl.sum(total))


def row_sums(x):
    out = x.new_empty(len(x))
    row_sums_kernel[(len(x),)](x.contiguous(), out, x.shape[1], BLOCK=BLOCK, num_warps=WARPS)
    return out
