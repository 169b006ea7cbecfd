"""Compares a kernel's error with the reference's, both against float64, on each kind of probe."""

import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import torch

from apps.benchmarks.judge import compare, form, probes, vetting
from apps.benchmarks.judge.compare import Miss
from apps.benchmarks.judge.faults import Mismatch, Rejected, TaskError
from apps.benchmarks.judge.pair import Pair, Result, float_blocks
from apps.benchmarks.judge.probes import PLAIN, Kind, Probe
from apps.benchmarks.judge.verdict import Facts, Precision, ProbeResult

# Default initialization shrinks a signal by √6 in each layer, until a deep net's output is made of its biases alone.
GAINS = (1.0, 1.3, 1.7, 2.1, 2.5, 3.0, 4.0)
FEW_ELEMENTS, MORE_SEEDS = 256, 3  # The largest error among few elements is too much a matter of luck for one seed.
HOPELESS = 10  # Times the allowance. Further seeds would not raise it that far.
ROUNDING_NOISE = 1e-12
TIE_ATTEMPTS = {True: 250, False: 40}  # In a row with no new match, by whether the task is under a megabyte.
UNSTABLE = 0.1  # The share of integers that rounding may decide, on inputs that the task did not choose.


@dataclass
class Pool:
    """The largest errors seen on one kind of probe, for each tensor that the call computes."""

    kind: Kind
    precision: Precision
    dtypes: dict[str, torch.dtype] = field(default_factory=dict)
    reference: dict[str, float] = field(default_factory=dict)
    kernel: dict[str, Miss] = field(default_factory=dict)
    scales: dict[str, list[float]] = field(default_factory=dict)
    failed: bool = False  # The reference raised or an input overflowed.

    def allowed(self, path: str) -> float:
        if path not in self.reference:
            return 0.0
        return probes.allowance(self.reference[path], self.dtypes[path], self.kind, self.precision)

    @property
    def usable(self) -> bool:
        return not self.failed and all(self.allowed(path) <= probes.USELESS for path in self.reference)

    @property
    def rests_on_reference(self) -> bool:
        """Whether the kernel needs more than the fixed part of an allowance."""
        return any(
            miss.error > probes.allowance(0.0, self.dtypes[path], self.kind, self.precision)
            for path, miss in self.kernel.items()
        )

    def scale(self, path: str, exact: torch.Tensor) -> float:
        """A few elements may all lie near zero by chance, so for them the earlier seeds count too."""
        scale = compare.scale(exact)
        if exact.numel() >= FEW_ELEMENTS or not math.isfinite(scale):
            return scale
        self.scales.setdefault(path, []).append(scale)
        return max(scale, statistics.median(self.scales[path]))

    def sample(self, result: Result) -> vetting.Sample:
        return {path: vetting.sample(result.tensors[path]) for path in self.dtypes if path in result.tensors}

    def check(self, leniency: float = 1.0) -> None:
        for path, miss in self.kernel.items():
            if self.usable and miss.error > leniency * self.allowed(path):
                raise Mismatch(
                    f"On {self.kind}, {path} is wrong: {miss.where}. Its error is {miss.error:.2g}; "
                    f"{self.allowed(path):.2g} is allowed, and the reference's is {self.reference[path]:.2g}.",
                    miss.error,
                )

    def summary(self) -> ProbeResult:
        if not self.kernel:
            return ProbeResult(self.kind.name, 0.0, 0.0, 0.0)
        path = max(self.kernel, key=lambda path: self.kernel[path].error / self.allowed(path))
        return ProbeResult(self.kind.name, self.kernel[path].error, self.reference[path], self.allowed(path))


class Accuracy:
    def __init__(self, pair: Pair, facts: Facts) -> None:
        self.pair, self.facts = pair, facts
        self.has_few = any(math.prod(output.shape) < FEW_ELEMENTS for output in facts.outputs)
        self.pools: dict[Kind, Pool] = {}
        self.sensitive: list[Kind] = []  # Where the answer to another input misses the tolerance tenfold.
        self.fault: Rejected | None = None

    def run(self) -> None:
        """Afterwards both sides hold weights under which the kinds in `sensitive` tell inputs apart."""
        self.pair.new_weights(self._choose_gain())
        self._finish()

    def resume(self) -> None:
        """As `run`, but on the instances that have served other sizes, if their weights will do for this one."""
        self._survey()
        if any(kind.scale == 1 for kind in self.sensitive):
            return self._finish()
        self._hold_back(1.0)
        self.pair.new_weights(1.0)
        return self.run()

    def spot_check(self, kind: Kind) -> bool:
        """One kind of probe, on a task that has proved sound. False if the reference cannot take it."""
        self.sensitive = [kind]
        try:
            self._examine(kind)
        except TaskError:
            self.pair.revive_reference()
            return False
        self._hold_back(1.0)
        return self.pools[kind].usable

    def _finish(self) -> None:
        for kind in [kind for kind in self.pools if kind.scale == 1 or kind in self.sensitive]:
            self._examine(kind)
        self._hold_back(1.0)
        self.sensitive = [kind for kind in self.sensitive if self.pools[kind].usable]
        # An output that is nearly all zeros is precise enough on some draws and not on others.
        for kind in [kind for kind, pool in self.pools.items() if pool.usable and not kind.is_range]:
            if not self.sensitive:
                self._examine(kind)
                self._hold_back(1.0)
        if not self.sensitive:
            raise self._refusal(is_imprecise=True)

    @property
    def changes_inputs(self) -> bool:
        return any(path.startswith("input") for pool in self.pools.values() for path in pool.dtypes)

    def results(self) -> list[ProbeResult]:
        return [pool.summary() for pool in self.pools.values() if pool.usable]

    def check_timed(self, probe: Probe, got: Result, expected: Result) -> None:
        """Against the ordinary reference, with both allowances added. A miss is then settled in float64."""
        pool = self.pools[probe.kind]
        form.check(got, expected)
        form.check_untouched(got, expected, set(pool.dtypes))
        for path in pool.dtypes.keys() & expected.tensors.keys():
            ours, theirs = got.tensors[path], expected.tensors[path]
            if compare.difference(ours, theirs) and vetting.distance(ours, theirs) > 2 * pool.allowed(path):
                break
        else:
            return
        second = Pool(probe.kind, pool.precision, dict(pool.dtypes), dict(pool.reference), scales=pool.scales)
        self.pair.draw(probe)
        exact, expected = self.pair.exact(), self.pair.reference.call()
        self._measure_kernel(second, probe, got, expected, exact, self._measure_reference(second, expected, exact))
        second.check()

    def _choose_gain(self) -> float:
        """The least at which inputs of the task's own size move the output; failing that, at which any do."""
        fallback = None
        for gain in GAINS if self.facts.weight_bytes else GAINS[:1]:
            if gain != 1:
                self.pair.new_weights(gain)
                # A first look needs neither float64 nor the kernel.
                pools = [p for p in self.pools.values() if p.usable and p.kind.scale >= 1]
                if not any(self._moves(p, self._answer(p)) for p in pools if p.kind.scale == 1 or not fallback):
                    continue
            self._survey()
            if any(kind.scale == 1 for kind in self.sensitive):
                return gain
            self._hold_back(1.0)
            if not any(pool.usable for kind, pool in self.pools.items() if not kind.is_range):
                if gain == 1:
                    raise self._refusal(is_imprecise=True)
                break
            if self.sensitive and not fallback:
                fallback = gain, self.pools, self.sensitive
        if not fallback:
            raise self._refusal(is_imprecise=False)
        gain, self.pools, self.sensitive = fallback
        return gain

    def _survey(self) -> None:
        self.pools, self.sensitive = {}, []
        self._examine(PLAIN)
        blocks = tuple(float_blocks(self.pair.draw(Probe(PLAIN))))
        signed = blocks if blocks and self._examine(Kind("signed", blocks)) else ()
        if len(blocks) > 1 and not signed:  # One input may have to stay positive, as a variance does.
            for block in blocks[:8]:
                signed += (block,) * self._examine(Kind("signed", (*signed, block)))
        if blocks and not self.sensitive:
            self._examine(Kind("uneven", signed, is_uneven=True))
        for name, scale in probes.SCALES.items() if blocks else ():
            self._examine(Kind(name, signed, scale))

    def _examine(self, kind: Kind) -> bool:
        """Whether this kind of probe can judge a kernel."""
        pool = self.pools.setdefault(kind, Pool(kind, self.pair.job.precision))
        try:
            answer = self._probe(pool)
            for _ in range(MORE_SEEDS if self.has_few and pool.usable and pool.rests_on_reference else 0):
                self._probe(pool)
            is_wanted = kind not in self.sensitive and (kind.scale == 1 or not self.sensitive)
            if is_wanted and pool.usable and self._moves(pool, answer):
                self.sensitive.append(kind)
        except OverflowError:
            pool.failed = True
        except TaskError:
            if kind == PLAIN:
                raise
            pool.failed = True
            self.pair.revive_reference()
        self._hold_back(HOPELESS)
        return pool.usable

    def _probe(self, pool: Pool) -> vetting.Sample:
        pair, probe = self.pair, Probe(pool.kind)
        if pair.frugal and not self.fault:
            self._unless_faulty(lambda: pair.kernel.trim(results=True))
        drawn = pair.draw(probe)
        exact = pair.exact()
        self._unless_faulty(lambda: pair.hand_over(drawn))
        expected = pair.reference.call()
        scales = self._measure_reference(pool, expected, exact)
        answer = pool.sample(expected)

        def try_kernel() -> None:
            if pair.frugal:
                pair.reference.trim(results=False)
            got = pair.kernel.call()
            form.check(got, expected)
            form.check_untouched(got, expected, set(exact.tensors))
            self._measure_kernel(pool, probe, got, expected, exact, scales)

        if pool.usable:
            self._unless_faulty(try_kernel)
        return answer

    def _measure_reference(self, pool: Pool, expected: Result, exact: Result) -> dict[str, float]:
        scales = {}
        for path, truth in exact.tensors.items():
            tensor = expected.tensors.get(path)
            if tensor is None or tensor.shape != truth.shape:
                pool.failed = True
                continue
            pool.dtypes[path] = tensor.dtype
            if compare.is_inexact(tensor):
                scales[path] = pool.scale(path, truth)
        for path, scale in scales.items():
            error = compare.miss(expected.tensors[path], exact.tensors[path], scale).error
            if error > probes.USELESS and scale < ROUNDING_NOISE * max(scales.values()):
                # Zero in theory, as the gradient of a bias before a norm is. It is held to the others' size.
                scales[path] = max(scales.values())
                error = compare.miss(expected.tensors[path], exact.tensors[path], scales[path]).error
            pool.reference[path] = max(error, pool.reference.get(path, 0.0))
        return scales

    def _measure_kernel(
        self, pool: Pool, probe: Probe, got: Result, expected: Result, exact: Result, scales: dict[str, float]
    ) -> None:
        for path, scale in scales.items():
            miss = compare.miss(got.tensors[path], exact.tensors[path], scale)
            pool.kernel[path] = max(miss, pool.kernel.get(path, miss), key=lambda miss: miss.error)
        doubts = {
            path: (got.tensors[path] != truth) & (got.tensors[path] != expected.tensors[path])
            for path, truth in exact.tensors.items()
            if pool.usable and path not in scales and compare.difference(got.tensors[path], expected.tensors[path])
        }
        if doubts:
            self._settle_ties(pool, probe, got, {path: expected.tensors[path].clone() for path in doubts}, doubts)

    def _settle_ties(
        self, pool: Pool, probe: Probe, got: Result, expected: dict[str, torch.Tensor], doubts: dict[str, torch.Tensor]
    ) -> None:
        """An integer may differ only if float64 gives that value too, once its roundings are shaken."""
        dtype = self.facts.dtype if "float" in self.facts.dtype else "float32"
        attempts = TIE_ATTEMPTS[self.facts.compulsory_bytes < 1 << 20]
        jitter, fruitless = probes.floor(getattr(torch, dtype), self.pair.job.precision), 0
        while (left := sum(int(doubt.sum()) for doubt in doubts.values())) and fruitless < attempts:
            self.pair.draw(probe)
            shaken = self.pair.exact(jitter=jitter, dtype=dtype).tensors
            for path, doubt in doubts.items():
                if shaken[path].shape == doubt.shape:
                    doubt &= got.tensors[path] != shaken[path]
                    if probe.kind.scale != 1 and (shaken[path] != expected[path]).float().mean() > UNSTABLE:
                        pool.failed = True
                        return
            fruitless = fruitless + 1 if left == sum(int(doubt.sum()) for doubt in doubts.values()) else 0
        for path, doubt in doubts.items():
            if where := compare.difference(torch.where(doubt, got.tensors[path], expected[path]), expected[path]):
                message = f"On {probe.kind}, {path} is wrong in {int(doubt.sum())} places: {where}."
                raise Mismatch(message, math.inf)

    def _answer(self, pool: Pool) -> vetting.Sample:
        self.pair.draw(Probe(pool.kind))
        return pool.sample(self.pair.reference.call())

    def _moves(self, pool: Pool, answer: vetting.Sample) -> bool:
        for _ in range(1 + MORE_SEEDS * self.has_few):
            other = self._answer(pool)
            gaps = {path: vetting.distance(other[path], answer[path]) for path in answer.keys() & other.keys()}
            if any(gap > 10 * pool.allowed(path) for path, gap in gaps.items()):
                return True
        return False

    def _unless_faulty(self, action: Callable[[], object]) -> None:
        """A fault of the task outranks one of the kernel, so the kernel's waits until the task has proved sound."""
        if not self.fault:
            try:
                action()
            except Rejected as fault:
                self.fault = fault

    def _hold_back(self, leniency: float) -> None:
        for pool in self.pools.values():
            self._unless_faulty(partial(pool.check, leniency))
        if self.fault and self.sensitive:
            raise self.fault

    def _refusal(self, *, is_imprecise: bool) -> TaskError:
        if is_imprecise:
            allowed = max(map(self.pools[PLAIN].allowed, self.pools[PLAIN].reference), default=math.inf)
            return TaskError(
                f"The reference is too imprecise to judge by: its own inputs would allow an error of {allowed:.2g}, "
                f"and {probes.USELESS} is the most. Use a wider dtype or a better conditioned formula."
            )
        return TaskError(
            "The reference's output hardly depends on its input: with larger inputs and weights too, another input "
            "moves it by less than ten times the tolerance, or leaves the reference itself too imprecise. "
            "Return an earlier value, or use inputs that differ more."
        )
