"""Where a kernel stands: its operators, sizes, dtype, bottleneck and device, and all that as a vector."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, get_args

from apps.benchmarks.judge.verdict import Bottleneck, Language, Verdict
from apps.memory.content import Applies, Dtype, Kind
from apps.memory.operators import Family, families

if TYPE_CHECKING:
    from apps.benchmarks.models import Evaluation

Vector = list[float]

# The length of each part of the vector, which is how far apart it can put two situations.
OPERATORS, BOTTLENECK, DTYPE, DEVICE = 1.0, 0.5, 0.25, 0.6
SIZES = 6
DIMENSIONS = len(Family) + len(Bottleneck) + len(get_args(Dtype)) + len(get_args(Kind)) + SIZES


@dataclass(frozen=True)
class Situation:
    operators: frozenset[Family]
    dtype: str
    bottleneck: Bottleneck
    kind: str
    device: str  # The model's name.
    architecture: int = 0  # 90 for sm_90; 0 on a CPU.
    language: Language = Language.PYTORCH
    bytes: int = 0
    flops: int = 0
    row: int = 1  # The last axis of the largest input.
    launches: int = 1
    registers: int = 0
    spills: bool = False
    bandwidth_share: float = 0.0
    compute_share: float = 0.0
    gradients: bool = False

    @classmethod
    def of(cls, verdict: Verdict, *, gradients: bool = False) -> "Situation":
        facts, profile, device = verdict.facts, verdict.profile, verdict.device
        if not (facts and profile and device):
            raise ValueError("Only a correct verdict, with its profile, describes a situation.")
        own = [kernel for kernel in profile.kernels if kernel.own]
        largest = max((tensor.shape for tensor in facts.inputs), key=math.prod, default=[])
        digits = "".join(filter(str.isdigit, device.architecture))
        return cls(
            operators=families(facts.operators),
            dtype=facts.dtype,
            bottleneck=profile.bottleneck,
            kind=device.kind,
            device=device.name,
            architecture=int(digits or 0) if device.kind == "cuda" else 0,
            language=verdict.language,
            bytes=facts.compulsory_bytes,
            flops=facts.flops,
            row=largest[-1] if largest else 1,
            launches=profile.launches,
            registers=max((kernel.registers for kernel in own), default=0),
            spills=any(kernel.spill_bytes for kernel in own),
            bandwidth_share=profile.bandwidth_share,
            compute_share=profile.compute_share,
            gradients=gradients,
        )

    @classmethod
    def at(cls, evaluation: "Evaluation") -> "Situation":
        return cls.of(evaluation.report, gradients=evaluation.revision.gradients)

    @cached_property
    def vector(self) -> Vector:
        """Sizes are rounded, so that timing noise does not make a new situation of an old one."""
        sizes = [
            (_octaves(self.bytes) - 24) / 16,
            (_octaves(self.flops / max(self.bytes, 1)) - 3) / 12,
            (_octaves(self.row) - 9) / 20,
            (_octaves(self.launches) - 2) / 8,
            (_quarters(self.bandwidth_share) - 0.25) / 2,
            (_quarters(self.compute_share) - 0.25) / 2,
        ]
        return _categories(self.operators, {self.bottleneck: 1}, [self.dtype], [self.kind]) + sizes

    @property
    def families(self) -> list[Family]:
        return sorted(self.operators)

    def saturates(self, resource: str, limit: float) -> bool:
        return {"bandwidth": self.bandwidth_share, "compute": self.compute_share}.get(resource, 0) >= limit


def predicates(situation: Situation) -> Applies:
    """Where a technique that won in this situation may be expected to apply again."""
    return Applies(
        devices=["cuda" if situation.kind == "cuda" else "cpu"],
        operators=sorted(situation.operators - {Family.ELEMENTWISE, Family.LAYOUT} or situation.operators),
        gradients=situation.gradients,
    )


def expected(applies: Applies) -> Vector:
    """The middle of the situations that these predicates allow."""
    bottlenecks = dict.fromkeys(applies.bottlenecks or Bottleneck, 1.0)
    operators = {*applies.operators, *applies.alongside}
    return _categories(operators, bottlenecks, applies.dtypes, applies.devices) + [0.0] * SIZES


def fitting(fit: Mapping[Bottleneck, float]) -> Vector:
    return _categories([], fit, [], []) + [0.0] * SIZES


def _categories(
    operators: Collection[Family],
    bottlenecks: Mapping[Bottleneck, float],
    dtypes: Collection[str],
    kinds: Collection[str],
) -> Vector:
    total = sum(bottlenecks.values()) or 1
    # A task has all of its operators at once, so that part has a fixed length. The others are alternatives.
    each = OPERATORS / math.sqrt(len(operators) or 1)
    return [
        *((each if item in operators else 0.0) if operators else OPERATORS / len(Family) for item in Family),
        *(BOTTLENECK * bottlenecks.get(item, 0) / total for item in Bottleneck),
        *_spread(DTYPE, get_args(Dtype), dtypes),
        *_spread(DEVICE, get_args(Kind), kinds),
    ]


def _spread(length: float, choices: Collection[str], chosen: Collection[str]) -> Vector:
    chosen = set(chosen or choices)
    return [length / len(chosen) if choice in chosen else 0.0 for choice in choices]


def _octaves(size: float) -> int:
    return round(math.log2(max(size, 1)))


def _quarters(share: float) -> float:
    return round(4 * min(share, 1)) / 4
