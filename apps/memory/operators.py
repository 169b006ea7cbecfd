"""The family that each ATen operator belongs to."""

import re
from collections.abc import Iterable
from enum import StrEnum


class Family(StrEnum):
    MATMUL = "matmul"
    CONVOLUTION = "convolution"
    ATTENTION = "attention"
    NORM = "norm"
    SOFTMAX = "softmax"
    REDUCTION = "reduction"
    POOLING = "pooling"
    SCAN = "scan"
    ELEMENTWISE = "elementwise"
    LOSS = "loss"
    RECURRENT = "recurrent"
    INDEXING = "indexing"
    LAYOUT = "layout"
    SORT = "sort"


# The first match wins. None marks allocation and bookkeeping, which say nothing about a task.
PATTERNS: list[tuple[Family | None, str]] = [
    (None, r"(new_)?(empty|zeros?|ones|full)(_\w+)?|fill|arange|scalar_tensor|local_scalar_dense|lift_fresh|detach"),
    (Family.ATTENTION, r".*(attention|transformer).*"),
    (Family.RECURRENT, r".*(lstm|gru|rnn).*"),
    (Family.LOSS, r".*(_loss|cross_entropy).*|kl_div"),
    (Family.SOFTMAX, r".*softmax.*"),
    (Family.NORM, r".*(batch|layer|group|instance|rms|weight)_norm.*"),
    (Family.CONVOLUTION, r".*(convolution|conv(_transpose|_depthwise|_dilated)?[123]d).*"),
    (Family.POOLING, r".*pool.*"),
    (Family.MATMUL, r"(add|baddb|addb|b|int_|scaled_|grouped_)?mm(_activation)?|(add)?mv|v?dot|matmul|einsum|.*linear"),
    (Family.SCAN, r"(log)?cum(sum|prod|max|min).*"),
    (Family.SORT, r"(arg)?sort|topk|kthvalue|(nan)?median|unique.*|searchsorted"),
    (Family.REDUCTION, r"(nan)?(sum|mean)|prod|(a|arg)?(max|min)|aminmax|(var|std)(_mean)?|any|all|logsumexp"),
    (Family.REDUCTION, r"(linalg_vector_|frobenius_)?norm|count_nonzero|trace|\w*dist(_forward)?"),
    (Family.INDEXING, r"(unsafe_)?index.*|gather|scatter.*|embedding.*|take|masked_select|nonzero|one_hot"),
    (Family.INDEXING, r"upsample.*|grid_sampler.*"),
    (Family.LAYOUT, r"cat|stack|clone|copy|contiguous|flip|roll|repeat.*|tri[lu]|im2col|col2im|\w*(pad|shuffle)\w*"),
]


def family(name: str) -> Family | None:
    bare = name.removeprefix("aten.").removeprefix("aten::").split(".")[0].strip("_")
    return next((found for found, pattern in PATTERNS if re.fullmatch(pattern, bare)), Family.ELEMENTWISE)


def families(names: Iterable[str]) -> frozenset[Family]:
    return frozenset(found for name in names if (found := family(name)))
