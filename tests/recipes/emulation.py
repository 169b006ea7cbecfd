"""Runs generated CUDA kernels on the CPU: each thread of a block is a coroutine, which yields at every barrier."""

import re
from pathlib import Path
from types import SimpleNamespace

from kernelhub import runtime
from kernelhub.runtime import signature

HEADER = Path(__file__).with_name("emulation.h").read_text()
ASSEMBLY = {
    r'asm\("cvt\.f32\.f16.*': "x = __builtin_bit_cast(_Float16, bits);",
    r'asm\("cvt\.rn\.f16\.f32.*': "bits = __builtin_bit_cast(uint16_t, _Float16(x));",
    r"uint32_t address = __cvta.*\n.*\n.*": "place[(block - int(blockIdx.x % 8)) * CLUSTER_FLOATS] = value;",
    r'asm volatile\("barrier.cluster.arrive.*\);': "",
    r'asm volatile\("barrier.cluster.wait.*\);': "__syncthreads();",
    r'asm volatile\("cp.async.ca.*': "__builtin_memcpy(to, from, 16);",
    r'asm volatile\("(cp|fence|wgmma|").*\);': ";",
    r"(?s)const uint64_t descriptor.*?descriptor\)\);": "multiply(d, a.at, b, place);",
    r"extern __shared__ (.*) patch\[\]": r"static \1 patch[1 << 14]",
    r"__shared__ __align__\(16\) float hidden\[.*": "float* hidden = cluster_memory[blockIdx.x % 8];",
}
# A misaligned vector access, which a GPU refuses, stops the process here too.
FLAGS = ["-O1", "-fsanitize=alignment", "-fsanitize-undefined-trap-on-error", "-fno-strict-aliasing", "-w"]


def cuda(source, flags=()):
    entries, signatures = [], signature.read(source, "cuda")
    for pattern, statement in ASSEMBLY.items():
        source = re.sub(pattern, statement, source)
    for kernel in signatures:
        declared = ", ".join(f"{p.type}{'*' * p.pointer} {p.name}" for p in kernel.parameters)
        passed = ", ".join(p.name for p in kernel.parameters)
        cluster = re.search(rf"__cluster_dims__\((\d+)[^{{]*\b{kernel.name}\(", source)
        entries.append(
            f"void {kernel.name}({declared}, int grid, int block, bool meets) "
            f"{{ gpu::launch(grid, block, {cluster[1] if cluster else 1}, meets, "
            f"[=] {{ gpu::{kernel.name}({passed}); }}); }}"
        )
    library = runtime.cpp(f"{HEADER}\nnamespace gpu {{\n{source}\n}}\n" + "\n".join(entries), FLAGS)

    def launcher(name):
        body = source[source.index(f" {name}(") :].partition("\n}\n")[0]
        meets = bool(re.search(r"sync|across<", body))
        return lambda *arguments, grid, block, shared=0: getattr(library, name)(*arguments, grid, block, meets)

    return SimpleNamespace(**{kernel.name: launcher(kernel.name) for kernel in signatures})
