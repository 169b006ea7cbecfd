"""Times a kernel against the reference, on new values at every call, by a clock that neither can touch."""

import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy
import torch

from apps.benchmarks.judge import devices, form
from apps.benchmarks.judge.faults import Crowded, Mismatch, Rejected, Unavailable
from apps.benchmarks.judge.guest import Called
from apps.benchmarks.judge.layout import Block, Layout
from apps.benchmarks.judge.pair import Pair, Result, Side
from apps.benchmarks.judge.probes import Kind, Probe
from apps.benchmarks.judge.verdict import Facts, Timing

FEWEST_CALLS, MOST_CALLS = 20, 200
EXTRA_SECONDS = 1.5  # Spent on more calls, while the interval is wide or the clocks disagree.
WANTED_INTERVAL = 0.03
AGREEMENT = 0.1
KEPT_BYTES, KEPT_RESULTS = 1 << 29, 8
SPOTS = 4096
BUSY_SECONDS = 8e-4  # A change of process costs a fraction of this, and a time slice more.

Check = Callable[[Probe, Result, Result], None]
Spots = dict[Block, torch.Tensor]


@dataclass(frozen=True)
class Reading:
    fine: float  # Milliseconds around the call, by the party's own timer.
    outer: float  # By the arbiter's, from letting the party run to holding its output.


@dataclass(frozen=True)
class Estimate:
    kernel_ms: float
    eager_ms: float
    low: float
    high: float
    agreed: bool


def estimate(kernel: list[Reading], reference: list[Reading]) -> Estimate:
    """The kernel's own timer counts only if the arbiter's clock, less an empty call, bears it out.

    An empty call is what the arbiter sees of the reference's calls beyond their own time. The kernel has no say in it.
    """
    fine, outer = numpy.array([(reading.fine, reading.outer) for reading in kernel]).T
    eager, empty = numpy.array([(reading.fine, reading.outer - reading.fine) for reading in reference]).T
    seen = outer - numpy.median(empty)
    agreed = bool(numpy.median(seen) <= (1 + AGREEMENT) * numpy.median(fine))
    times = fine if agreed else seen
    draws = numpy.random.default_rng(0).integers(len(fine), size=(400, len(fine)))
    resolution = max(float(numpy.median(empty[draws], axis=1).std()), 1e-4)  # No shorter time can be borne out.
    ratios = numpy.median(eager[draws], axis=1) / numpy.maximum(numpy.median(times[draws], axis=1), resolution)
    low, high = numpy.quantile(ratios, [0.025, 0.975]).tolist()
    return Estimate(max(float(numpy.median(times)), resolution), float(numpy.median(eager)), low, high, agreed)


class Stopwatch:
    def __init__(self, pair: Pair, facts: Facts, kinds: list[Kind], check: Check | None) -> None:
        self.pair, self.kinds, self.check = pair, kinds, check
        self.flusher = devices.Flusher(pair.info)
        self.warm_ups = min(max(KEPT_BYTES // max(facts.compulsory_bytes - facts.weight_bytes, 1), 2), KEPT_RESULTS)
        self.kept: list[Spots] = []
        self.offset = secrets.randbits(30)
        self.delays: list[float] = []
        self.rounds = 0

    def warm_up(self) -> None:
        """Calls that are checked but not timed. Their results all stay alive, to show a kernel that reuses memory."""
        pair = self.pair
        pair.frugal = False
        if pair.host.gpu and pair.host.gate.memory.is_exclusive:
            pair.reference.trim(results=True)
            pair.kernel.trim(results=True)
        for _ in range(self.warm_ups):
            self._round(keep=self.warm_ups - 1, poison=True)

    def run(self) -> Timing:
        """The caller has the device to itself."""
        self._settle()
        readings = [self._round() for _ in range(FEWEST_CALLS)]
        deadline = time.monotonic() + EXTRA_SECONDS
        while True:
            found = estimate(*map(list, zip(*readings, strict=True)))
            is_sharp = found.agreed and found.high - found.low < WANTED_INTERVAL * found.low
            if is_sharp or len(readings) >= MOST_CALLS or time.monotonic() > deadline:
                break
            readings += [self._round() for _ in range(4)]
        if self.pair.host.gpu and numpy.median(self.delays) > BUSY_SECONDS:
            self._blame()
        peaks = [side.ask("peak", int) for side in (self.pair.kernel, self.pair.reference)]
        clock = "fine" if found.agreed else "arbiter"
        return Timing(found.kernel_ms, found.eager_ms, found.low, found.high, len(readings), peaks[0], peaks[1], clock)

    def _round(self, *, keep: int = 1, poison: bool = False) -> tuple[Reading, Reading]:
        pair, number = self.pair, self.rounds
        self.rounds += 1
        probe = Probe(self.kinds[number // 2 % len(self.kinds)])
        self.kept = self.kept[-keep:]
        pair.hand_over(pair.draw(probe), moved=number % 3 == 0, keep=keep)
        order = (pair.kernel, pair.reference) if number % 2 else (pair.reference, pair.kernel)
        calls = {side: self._call(side, poison) for side in order}
        (ours, got, spots), (theirs, expected, _) = calls[pair.kernel], calls[pair.reference]
        if self.check:
            try:
                self._check_kept(got.layout, spots)
                self.check(probe, got, expected)
            except Mismatch as fault:
                raise Rejected(f"The kernel passed at first, but not when it was called again. {fault}") from fault
        return ours, theirs

    def _call(self, side: Side, poison: bool) -> tuple[Reading, Result, Spots]:
        self.pair.host.patrol()
        self.delays.append(self.flusher.delay())
        self.flusher.flush()
        seconds, side.calls = side.job.timeout if side.calls else side.job.build_timeout, side.calls + 1
        start = time.perf_counter_ns()
        side.party.send("call", seconds=seconds, poison=poison)
        called: Called = side.party.receive(Called)
        # Stopping a process does not stop what it has queued on a GPU, so the clock runs until a sample is taken.
        spots = self._spots(side, [block for block in called.layout.blocks if block.handle])
        elapsed = time.perf_counter_ns() - start
        return Reading(called.nanoseconds / 1e6, elapsed / 1e6), side.read(called.layout), spots

    def _spots(self, side: Side, blocks: list[Block]) -> Spots:
        found = {}
        with side.accessed():
            for block in blocks:
                step = block.size // SPOTS | 1
                found[block] = side.memory.read(block)[self.offset % step :: step].clone()
        devices.synchronize(self.pair.info.kind)
        return found

    def _has_changed(self, spots: Spots) -> bool:
        now = self._spots(self.pair.kernel, list(spots))
        return not all(torch.equal(now[block], spots[block]) for block in spots)

    def _check_kept(self, described: Layout, spots: Spots) -> None:
        if self._has_changed(spots):
            raise Rejected("The kernel was still writing its output after it had returned.")
        if any(map(self._has_changed, self.kept)):
            raise Rejected("A later call overwrote an earlier result. Return new memory from every call.")
        views_of_inputs = {output for output, _ in form.shared(described)}
        own = [described.block(path) for path in described.paths("output") if path not in views_of_inputs]
        self.kept.append(self._spots(self.pair.kernel, own))

    def _is_quiet(self) -> bool:
        delays = []
        for _ in range(5):
            time.sleep(0.001)
            delays.append(self.flusher.delay())
        return bool(numpy.median(delays) < BUSY_SECONDS)

    def _settle(self) -> None:
        """What another verdict queued before it paused may still be running."""
        deadline = time.monotonic() + 5
        while self.pair.host.gpu and not self._is_quiet():
            if time.monotonic() > deadline:
                self._blame()
        self.delays.clear()

    def _blame(self) -> None:
        self.pair.kernel.party.close()
        if self._is_quiet():
            raise Crowded(Rejected("The kernel leaves work running on the GPU after it has returned."))
        raise Crowded(Unavailable("Another program is using the GPU, so nothing can be timed on it."))
