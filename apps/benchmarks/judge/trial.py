"""One verdict, from vetting the task to profiling the kernel."""

import contextlib
import re
import time
from collections.abc import Iterator
from pathlib import Path

import torch
from msgspec.structs import replace

from apps.benchmarks.judge import checking, devices, driver, source, summary
from apps.benchmarks.judge.checking import Case, Checked
from apps.benchmarks.judge.counters import METRICS
from apps.benchmarks.judge.devices import Ceilings
from apps.benchmarks.judge.faults import Crowded, Fault, Rejected, Unavailable
from apps.benchmarks.judge.guest import Called
from apps.benchmarks.judge.pair import Pair
from apps.benchmarks.judge.party import Host
from apps.benchmarks.judge.probes import PLAIN, Probe
from apps.benchmarks.judge.timing import Check, Stopwatch
from apps.benchmarks.judge.verdict import Facts, Job, KernelTime, Outcome, Precision, Timing, Verdict

SMALL_TASK = 64 << 20
PATIENCE_SECONDS = 60
PRODUCTS = re.compile(r"mm$|addmm|matmul|^_?(tri)?linear$|attention|transformer|cdist|euclidean")


def _sane(counted: dict[str, float]) -> dict[str, float]:
    return {name: round(value, 1) for name, value in counted.items() if name in METRICS and 0 <= value < 1e18}


@contextlib.contextmanager
def _crowding() -> Iterator[None]:
    """The arbiter itself can run out of GPU memory, even as it starts CUDA."""
    try:
        yield
    except RuntimeError as error:
        if driver.OUT_OF_MEMORY not in str(error):
            raise
        raise Crowded(Unavailable("Too little GPU memory is free to compare the kernel with the reference.")) from error


def _free_share() -> float:
    with contextlib.suppress(Crowded), _crowding():
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info()
        return free / total
    return 0.0


class Trial:
    def __init__(self, host: Host, job: Job, folder: Path, caches: dict[str, Path]) -> None:
        self.host, self.job, self.folder, self.caches = host, job, folder, caches
        self.verdict = Verdict(
            Outcome.CORRECT,
            language=source.language(job.kernel or ""),
            extension=job.extension,
            incumbent="" if job.incumbent is None else source.digest(job.incumbent),
            workload=job.workload,
        )
        self.seconds: dict[str, float] = {}

    def run(self) -> Verdict:
        try:
            try:
                with _crowding():
                    self._attempt(frugal=False)
            except Crowded:
                self._attempt_alone()
        except Fault as fault:
            outcome, reason = fault.outcome, str(fault)
            if self.job.kernel is None and outcome == Outcome.REJECTED:
                outcome, reason = Outcome.TASK_ERROR, f"The reference does not pass as its own kernel. {reason}"
            self._note(verdict=outcome, reason=reason)
        return replace(self.verdict, seconds=self.seconds)

    def _attempt_alone(self) -> None:
        self.host.dismiss()
        self.host.gate.take_memory()
        # A task with small tensors reserves no memory, and yet may fill it for a while.
        # Verdicts that wait for seats keep their CUDA contexts, so less and less is asked for.
        start = time.monotonic()
        while (waited := time.monotonic() - start) < PATIENCE_SECONDS and _free_share() < max(0.85 - waited / 10, 0.6):
            time.sleep(0.2)
            self.host.patrol()
        try:
            with _crowding():
                self._attempt(frugal=True)
        except Crowded as crowded:
            raise crowded.fault from crowded

    def _attempt(self, *, frugal: bool) -> None:
        with self._phase("start"):
            pair = Pair(self.host, self.job, self.caches, frugal=frugal)
            self._note(device=pair.info)
        with self._phase("vet"):
            cases = checking.vet(pair)
            self._note(facts=max(cases, key=lambda case: case.workload.weight).facts)
        if pair.host.gpu or max(case.facts.compulsory_bytes for case in cases) < SMALL_TASK:
            torch.set_num_threads(1)
        with self._phase("check"):
            checked = checking.check(pair, cases)
            self._note(probes=summary.worst_probes([case.accuracy.results() for case in checked]))
            unseen = checking.check_unseen(pair, checked)
        torch.set_num_threads(1)  # Idle OpenMP threads spin, and would take cores from the call being timed.
        timings, kernels, ceilings = self._measure(pair, checked)
        if self.job.kernel is None:
            timings = [replace(timing, kernel_ms=timing.eager_ms, low=1.0, high=1.0) for timing in timings]
        if self.job.incumbent is not None:
            with self._phase("incumbent"):
                timings = self._with_incumbent(pair, cases, timings)
        if self.job.compile_baseline:
            with self._phase("torch.compile"):
                timings = self._with_compiled(pair, checked, timings)
        results = [
            summary.result(case, timing, devices.profile(found, timing.kernel_ms, case.facts, self.job, ceilings))
            for case, timing, found in zip(checked, timings, kernels, strict=True)
        ]
        self.verdict = replace(summary.concluded(self.verdict, results), unseen=unseen)

    def _measure(self, pair: Pair, cases: list[Checked]) -> tuple[list[Timing], list[list[KernelTime]], Ceilings]:
        """Profiles come last: a profiler slows the later launches of its process, and may end it."""
        timings = []
        with contextlib.ExitStack() as clock:
            for case in cases:
                clock.close()
                with case.chosen(pair):
                    stopwatch = Stopwatch(pair, case.accuracy, case.accuracy.check_timed)
                    with self._phase("warm up"):
                        stopwatch.warm_up()
                    with self._phase("wait"):
                        clock.enter_context(self.host.gate.timing())
                    with self._phase("time"):
                        timing = stopwatch.run()
                        pair.kernel.party.check_limits()
                        timings.append(replace(timing, tf32_ms=self._tf32_ms(stopwatch, case.facts, timing)))
            with self._phase("profile"):
                ceilings = devices.ceilings(pair.info, self.folder)
                return timings, [self._kernels(pair, case) for case in reversed(cases)][::-1], ceilings

    def _tf32_ms(self, stopwatch: Stopwatch, facts: Facts, timing: Timing) -> float | None:
        """Convolutions and recurrent layers use TF32 by default, so only matrix products can gain."""
        if not (self.host.gpu and self.job.compile_baseline and facts.dtype == "float32"):
            return None
        can_gain = self.job.precision != Precision.RELAXED and any(map(PRODUCTS.search, facts.operators))
        return stopwatch.eager_with_tf32() if can_gain else timing.eager_ms

    def _kernels(self, pair: Pair, case: Checked) -> list[KernelTime]:
        """A host may forbid profiling, which is no fault of the kernel's."""
        with contextlib.suppress(Rejected, Crowded):
            if pair.axes != case.workload.axes:
                with case.chosen(pair):
                    pair.hand_over(pair.draw(Probe(PLAIN)))
                    pair.kernel.ask("call", Called)
            found: list[KernelTime] = pair.kernel.ask("profile", list[KernelTime])
            return [
                replace(item, name=item.name[:160].replace("\0", ""), counters=_sane(item.counters))
                for item in found
                if 0 <= item.ms < 1e9 and 0 <= item.occupancy <= 1 and item.launches > 0
            ]
        return []

    def _with_incumbent(self, pair: Pair, cases: list[Case], timings: list[Timing]) -> list[Timing]:
        """It has to pass as the kernel did, but for the unseen sizes. If it fails, the kernel's verdict stands."""
        if self.job.incumbent == self.job.kernel:
            return [replace(timing, incumbent_ms=timing.kernel_ms) for timing in timings]
        pair.replace_kernel("incumbent")
        try:
            pair.frugal = any(case.frugal for case in cases)
            pair.new_weights(1.0)
            checked = checking.check(pair, cases)
            return [
                self._beside(pair, case, timing, "incumbent_ms", case.accuracy.check_timed)
                for case, timing in zip(checked, timings, strict=True)
            ]
        except (Rejected, Crowded) as fault:
            return [replace(timing, incumbent_error=self._reason(fault, "The incumbent")) for timing in timings]

    def _with_compiled(self, pair: Pair, cases: list[Checked], timings: list[Timing]) -> list[Timing]:
        """torch.compile is a baseline, so its values are not checked."""
        pair.replace_kernel("compiled")
        found: list[Timing] = []
        try:
            for case, timing in zip(cases, timings, strict=True):
                if found:
                    pair.kernel.ask("forget_compiled")
                found.append(self._beside(pair, case, timing, "compile_ms", None))
        except (Rejected, Crowded) as fault:
            found += [
                replace(timing, compile_error=self._reason(fault, "torch.compile")) for timing in timings[len(found) :]
            ]
        return found

    def _reason(self, fault: Rejected | Crowded, baseline: str) -> str:
        """A baseline that ran out of memory beside other verdicts has not failed yet."""
        if isinstance(fault, Crowded) and not self.host.gate.memory.is_exclusive:
            raise fault
        return str(fault.fault if isinstance(fault, Crowded) else fault).replace("The kernel", baseline, 1)[:500]

    def _beside(self, pair: Pair, case: Checked, kernel: Timing, field: str, check: Check | None) -> Timing:
        """Add a baseline's time. It and the kernel were each timed beside eager, which carries one to the other."""
        with case.chosen(pair):
            stopwatch = Stopwatch(pair, case.accuracy, check)
            stopwatch.warm_up()
            with self.host.gate.timing():
                baseline = stopwatch.run()
        ms = baseline.kernel_ms * kernel.eager_ms / baseline.eager_ms
        return replace(kernel, disturbed=kernel.disturbed or baseline.disturbed, **{field: ms})

    def _note(self, **findings: object) -> None:
        self.verdict = replace(self.verdict, **findings)

    @contextlib.contextmanager
    def _phase(self, name: str) -> Iterator[None]:
        start = time.monotonic()
        try:
            yield
        finally:
            self.seconds[name] = round(self.seconds.get(name, 0) + time.monotonic() - start, 3)
