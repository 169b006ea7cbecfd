"""Verdicts as the judge words them, for tests of what memory makes of one."""

from apps.benchmarks.judge.verdict import (
    Bottleneck,
    DeviceInfo,
    Facts,
    Language,
    Outcome,
    Profile,
    TensorInfo,
    Timing,
    Verdict,
)

TASK = "class Model: ...\ndef get_inputs(): ...\n"
GPU = DeviceInfo("cuda:0", "cuda", "H100", "torch", 80 << 30, 132, 50 << 20, "sm_90")
OLDER_GPU = DeviceInfo("cuda:0", "cuda", "A100", "torch", 80 << 30, 108, 40 << 20, "sm_80")
CPU = DeviceInfo("cpu", "cpu", "Xeon", "torch", 8 << 30, 2, 30 << 20, "AVX512")


def passed(
    speedup,
    *,
    device=GPU,
    operators=("native_layer_norm", "add"),
    dtype="float32",
    bottleneck=Bottleneck.BANDWIDTH,
    bandwidth=0.3,
    launches=3,
    kernels=(),
    language=Language.PYTORCH,
):
    tensors = [TensorInfo([4096, 1024], dtype)]
    return Verdict(
        Outcome.CORRECT,
        speedup=speedup,
        language=language,
        device=device,
        facts=Facts(tensors, tensors, dtype, dict.fromkeys(operators, 1), 0, 32 << 20, 0),
        timing=Timing(1 / speedup, 1.0, 0.98 * speedup, 1.02 * speedup, 100, 0, 0, "fine"),
        profile=Profile(list(kernels), launches, 0.0, 1e11, 0.0, bandwidth, 0.0, 0.1, bottleneck),
    )


def failed(reason):
    return Verdict(Outcome.REJECTED, reason)
