"""Which operators a kernel's time goes to. A task's other operators are no use to advise on."""

import re

from apps.benchmarks.judge.verdict import Profile
from apps.memory.operators import Family

MOST = 0.5
# What libraries and writers put in the names of such kernels. The first match wins: a convolution may be a "gemm".
NAMES = {
    Family.ATTENTION: r"attention|flash|fmha|sdpa",
    Family.RECURRENT: r"rnn|lstm|gru|recurren",
    Family.CONVOLUTION: r"conv(?!ert)|fprop|dgrad|wgrad|implicit|winograd|nchwto|nhwcto",
    Family.MATMUL: r"gemm|gemv|matmul|nvjet|cutlass|linear|(\b|_)(add|b|baddb)?mm(\b|_)",
}


def heaviest(profile: Profile, present: frozenset[Family]) -> Family | None:
    """The family among those present that takes most of the time, if one can be told by the kernels' names."""
    times = dict.fromkeys([family for family in NAMES if family in present], 0.0)
    if Family.MATMUL in present and Family.SOFTMAX in present:
        return None  # Attention that is written out: its products are not to be taken alone.
    unnamed = 0.0
    for kernel in profile.kernels:
        if named := next((family for family in times if re.search(NAMES[family], kernel.name, re.I)), None):
            times[named] += kernel.ms
        elif kernel.own:
            unnamed = max(unnamed, kernel.ms)
    if times.get(Family.CONVOLUTION) == 0:  # It has been fused into a kernel that is named after something else.
        times[Family.CONVOLUTION] = unnamed
    total = sum(kernel.ms for kernel in profile.kernels)
    return next((family for family, ms in times.items() if ms > MOST * total), None)
