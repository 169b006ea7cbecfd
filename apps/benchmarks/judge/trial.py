"""One verdict, from vetting the task to profiling the kernel."""

import contextlib
import time
from collections.abc import Iterator
from pathlib import Path

import torch
from msgspec.structs import replace

from apps.benchmarks.judge import devices, driver, source, vetting
from apps.benchmarks.judge.accuracy import Accuracy
from apps.benchmarks.judge.counters import METRICS
from apps.benchmarks.judge.faults import Crowded, Fault, Mismatch, Rejected, Unavailable
from apps.benchmarks.judge.pair import Pair, Side
from apps.benchmarks.judge.party import Host
from apps.benchmarks.judge.timing import Stopwatch
from apps.benchmarks.judge.verdict import Facts, Job, KernelTime, Outcome, Timing, Verdict

SMALL_TASK = 64 << 20
PATIENCE_SECONDS = 60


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


def _is_gpu_free() -> bool:
    with contextlib.suppress(Crowded), _crowding():
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info()
        return free > 0.85 * total
    return False


class Trial:
    def __init__(self, host: Host, job: Job, folder: Path, caches: dict[str, Path]) -> None:
        self.host, self.job, self.folder, self.caches = host, job, folder, caches
        self.verdict = Verdict(Outcome.CORRECT, language=source.language(job.kernel or ""), extension=job.extension)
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
        if not self.host.gate.memory.is_exclusive:
            self.host.gate.take_memory(alone=True)
        # A task with small tensors holds no lock on the memory, and yet may fill it for a while.
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not _is_gpu_free() and time.monotonic() < deadline:
            time.sleep(0.2)
            self.host.patrol()
        try:
            with _crowding():
                self._attempt(frugal=True)
        except Crowded as crowded:
            raise crowded.fault from crowded

    def _attempt(self, *, frugal: bool) -> None:
        with self._phase("start"):
            pair = Pair(self.host, self.job, self.caches["kernel"], frugal=frugal)
            self._note(device=pair.info)
        with self._phase("vet"):
            facts = vetting.vet(pair)
            self._note(facts=facts)
        if pair.host.gpu or facts.compulsory_bytes < SMALL_TASK:
            torch.set_num_threads(1)
        with self._phase("check"):
            accuracy = self._check(pair, facts)
        torch.set_num_threads(1)  # Idle OpenMP threads spin, and would take cores from the call being timed.
        stopwatch = Stopwatch(pair, facts, accuracy.sensitive, accuracy.check_timed)
        with self._phase("warm up"):
            stopwatch.warm_up()
        with contextlib.ExitStack() as stack:
            with self._phase("wait"):
                stack.enter_context(self.host.gate.timing())
            with self._phase("time"):
                timing = stopwatch.run()
                pair.kernel.party.check_limits()
            with self._phase("profile"):
                ceilings = devices.ceilings(pair.info, self.folder)
                kernels = self._kernels(pair)
        if self.job.kernel is None:
            timing = replace(timing, kernel_ms=timing.eager_ms, low=1.0, high=1.0)
        if self.job.compile_baseline:
            with self._phase("torch.compile"):
                timing = self._with_compiled(pair, facts, accuracy, timing)
        self._note(
            speedup=timing.eager_ms / timing.kernel_ms,
            speedup_vs_compile=timing.compile_ms and timing.compile_ms / timing.kernel_ms,
            timing=timing,
            profile=devices.profile(kernels, timing.kernel_ms, facts, self.job, ceilings),
        )

    def _check(self, pair: Pair, facts: Facts) -> Accuracy:
        """With the weights that the seed gives; failing that, with the reference's, by name or by shape."""
        accuracy = Accuracy(pair, facts)
        try:
            accuracy.run()
        except Mismatch as by_seed:
            if pair.kernel.weights != pair.weights or not pair.match_weights(write=False):
                raise
            pair.copy_weights, accuracy = True, Accuracy(pair, facts)
            pair.new_weights(1.0)
            try:
                accuracy.run()
            except Mismatch as by_name:
                raise min(by_name, by_seed, key=lambda mismatch: mismatch.error) from None
        self._note(probes=accuracy.results())
        return accuracy

    def _kernels(self, pair: Pair) -> list[KernelTime]:
        """A host may forbid profiling, which is no fault of the kernel's."""
        with contextlib.suppress(Rejected, Crowded):
            found: list[KernelTime] = pair.kernel.ask("profile", list[KernelTime])
            return [
                replace(item, name=item.name[:160].replace("\0", ""), counters=_sane(item.counters))
                for item in found
                if 0 <= item.ms < 1e9 and 0 <= item.occupancy <= 1 and item.launches > 0
            ]
        return []

    def _with_compiled(self, pair: Pair, facts: Facts, accuracy: Accuracy, timing: Timing) -> Timing:
        """torch.compile takes the kernel's place. It is a baseline, so its values are not checked."""
        pair.kernel.party.close()
        pair.kernel, pair.copy_weights = Side(self.host, pair.reference.job, "compiled", self.caches["compiled"]), False
        stopwatch = Stopwatch(pair, facts, accuracy.sensitive, None)
        try:
            stopwatch.warm_up()
            with self.host.gate.timing():
                compiled = stopwatch.run()
            # Each was timed beside eager, which carries the one over to the other's conditions.
            return replace(timing, compile_ms=compiled.kernel_ms * timing.eager_ms / compiled.eager_ms)
        except (Rejected, Crowded) as fault:
            reason = str(fault.fault if isinstance(fault, Crowded) else fault)
            return replace(timing, compile_error=reason.replace("The kernel", "torch.compile", 1)[:500])

    def _note(self, **findings: object) -> None:
        self.verdict = replace(self.verdict, **findings)

    @contextlib.contextmanager
    def _phase(self, name: str) -> Iterator[None]:
        start = time.monotonic()
        try:
            yield
        finally:
            self.seconds[name] = round(self.seconds.get(name, 0) + time.monotonic() - start, 3)
