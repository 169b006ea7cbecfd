"""Times a kernel against the reference, on new values at every call, by a clock that neither can touch."""

import math
import os
import secrets
import statistics
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager

import torch

from apps.benchmarks.judge import devices, form
from apps.benchmarks.judge.accuracy import Accuracy
from apps.benchmarks.judge.clocks import Estimate, Reading, estimate, with_placement
from apps.benchmarks.judge.crowding import Crowding
from apps.benchmarks.judge.faults import Crowded, Mismatch, Rejected, Unavailable
from apps.benchmarks.judge.guest import Called
from apps.benchmarks.judge.layout import Block, Layout
from apps.benchmarks.judge.pair import Pair, Result, Side
from apps.benchmarks.judge.probes import Probe
from apps.benchmarks.judge.verdict import Timing

FEWEST_CALLS, MOST_CALLS, CALLS_ON_A_CORE = 20, 200, 5
EXTRA_SECONDS = 1.2  # More calls are begun for this long, while the interval is wide or the clocks disagree.
WANTED_INTERVAL = 0.02
KEPT_BYTES, KEPT_RESULTS = 1 << 29, 8
BATCH_MS, LARGEST_BATCH, BATCHES, CHECKED_IN_BATCH = 5.0, 48, 3, 6
SPARE_MEMORY = 1 / 12  # For a batch, or for the inputs of decoy calls.
SHORT_MS, VERY_SHORT_MS = 10.0, 2.0  # Calls that follow one decoy call, and two.
SPOTS = 4096
BUSY_SECONDS = 8e-4  # A change of process costs a fraction of this, and a time slice more.
BUSY_CORES = 0.5

Check = Callable[[Probe, Result, Result], None]
Spots = dict[Block, torch.Tensor]


class Stopwatch:
    def __init__(self, pair: Pair, accuracy: Accuracy, check: Check | None) -> None:
        self.pair, self.kinds, self.check = pair, accuracy.sensitive, check
        self.flusher = devices.Flusher(pair.info)
        self.call_bytes = max(accuracy.facts.compulsory_bytes - accuracy.facts.weight_bytes, 1)
        has_room = self.call_bytes <= pair.info.memory * SPARE_MEMORY
        self.can_repeat = bool(pair.host.gpu) and has_room and not accuracy.changes_inputs
        self.quickest = {pair.kernel: math.inf, pair.reference: math.inf}
        self.kept: list[Spots] = []
        self.pinned: list[Spots] = []
        self.offset = secrets.randbits(30)
        self.delays: list[float] = []
        self.rounds = 0

    def warm_up(self) -> None:
        """Calls that are checked but not timed. Their results all stay alive, to show a kernel that reuses memory."""
        pair, count = self.pair, min(max(KEPT_BYTES // self.call_bytes, 2), KEPT_RESULTS)
        pair.frugal = False
        if pair.host.gpu and pair.host.gate.memory.is_exclusive:
            pair.reference.trim(results=True)
            pair.kernel.trim(results=True)
        for number in range(count):
            self._round(keep=count - 1, timed=False)
            if number == 0 and count == KEPT_RESULTS:
                pair.kernel.ask("pin")
                self.pinned = self.kept[-1:]

    def run(self) -> Timing:
        """The caller has the device to itself."""
        self._settle()
        crowding = Crowding(self.pair.kernel.party.pid, self.pair.reference.party.pid)
        readings = self._rounds()
        deadline = time.monotonic() + EXTRA_SECONDS
        while True:
            ours, theirs = [reading for reading, _ in readings], [reading for _, reading in readings]
            found = estimate(ours, theirs)
            is_sharp = found.agreed and found.high - found.low < WANTED_INTERVAL * found.low
            if is_sharp or len(readings) >= MOST_CALLS or time.monotonic() > deadline:
                break
            readings += self._rounds()
        if self.pair.host.gpu and statistics.median(self.delays) > BUSY_SECONDS:
            self._blame()
        with self._on_next_core():
            found = estimate(ours, theirs, self._sustained(found) if self.check else 0.0)
        if not self.pair.host.gpu:
            found = with_placement(found)
        return Timing(
            kernel_ms=found.kernel_ms,
            eager_ms=found.eager_ms,
            low=found.low,
            high=found.high,
            calls=len(readings),
            peak_bytes=self.pair.kernel.ask("peak", int),
            eager_peak_bytes=self.pair.reference.ask("peak", int),
            clock="fine" if found.agreed else "arbiter",
            empty_call_ms=found.empty_ms,
            disturbed=not self.pair.host.gpu and crowding.cores() > BUSY_CORES,
        )

    def eager_with_tf32(self) -> float:
        """Milliseconds for the reference with TF32 matrix products. The caller has the device to itself."""
        reference, times = self.pair.reference, []
        before = reference.ask("allow_tf32", bool, allowed=True)
        for _ in range(2):
            with self._on_next_core():
                calls = [self._eager_ms(number) for number in range(1 + CALLS_ON_A_CORE)]
            times += calls[1:]  # The first warms the core, and loads cuBLAS's kernels.
        reference.ask("allow_tf32", bool, allowed=before)
        return statistics.median(times)

    def _eager_ms(self, number: int) -> float:
        drawn = self.pair.draw(Probe(self.kinds[number % len(self.kinds)]), hold=self._is_warmed)
        if self._is_warmed:
            self._warm(self.pair.reference)
            self._mimic_fill(drawn)
        return self._call(self.pair.reference, False)[0].fine

    def _round(self, *, keep: int = 1, timed: bool = True) -> tuple[Reading, Reading]:
        pair, number = self.pair, self.rounds
        self.rounds += 1
        probe = Probe(self.kinds[number // 2 % len(self.kinds)])
        self.kept = self.kept[-keep:]
        is_warmed, calls = timed and self._is_warmed, {}
        drawn = pair.draw(probe, hold=is_warmed)
        room = pair.make_room(drawn, moved=number % 3 == 0, keep=keep, hold=is_warmed)
        if not is_warmed:
            pair.fill(room, drawn)
        for side in (pair.kernel, pair.reference) if number % 2 else (pair.reference, pair.kernel):
            if is_warmed:
                self._warm(side)
                if side is pair.kernel:
                    pair.fill(room, drawn)  # Only now: a kernel never runs untimed on values that it has yet to answer.
                else:
                    self._mimic_fill(drawn)
            calls[side] = self._call(side, not timed)
            self.quickest[side] = min(self.quickest[side], calls[side][0].fine)
        (ours, got, spots), (theirs, expected, _) = calls[pair.kernel], calls[pair.reference]
        if self.check:
            self._check_finished(spots)
            self._check_kept(got.layout)
            self._check_values(probe, got, expected)
        return ours, theirs

    @property
    def _is_warmed(self) -> bool:
        """A launch from cold caches takes up to twice as long, and follows the load on the host's memory."""
        return self.can_repeat and min(self.quickest.values()) < SHORT_MS

    def _warm(self, side: Side) -> None:
        if self.quickest[side] < VERY_SHORT_MS:
            side.ask("decoy", is_last=False)
        side.ask("decoy", is_last=True)

    def _mimic_fill(self, drawn: Layout) -> None:
        """Copying inputs cools the host's caches a little, so the reference's call follows a copy too."""
        reference = self.pair.reference
        with reference.accessed():
            for block in drawn.blocks:
                self.flusher.absorb(reference.memory.read(block))
        devices.synchronize(self.pair.info.kind)

    def _call(self, side: Side, poison: bool) -> tuple[Reading, Result, Spots]:
        start = self._start(side, "call", poison=poison)
        called: Called = side.party.listen(Called)
        outer, spots = self._stop(side, start, called.layout.blocks)
        return Reading(called.nanoseconds / 1e6, outer), side.read(called.layout), spots

    def _sustained(self, single: Estimate) -> float:
        """Milliseconds for each call of a batch. A kernel could hide work in an empty call's time, but only once."""
        room = self.pair.info.memory * SPARE_MEMORY // self.call_bytes
        count = int(min(math.ceil(BATCH_MS / single.kernel_ms), LARGEST_BATCH, room))
        best = math.inf
        for _ in range(BATCHES if count > 1 else 0):  # The first also pays for new memory.
            best = min(best, (self._batch(count) - single.empty_ms) / count)
            if best <= single.kernel_ms:
                break
        return best if count > 1 else 0.0

    def _batch(self, count: int) -> float:
        pair, kernel = self.pair, self.pair.kernel
        probes = [Probe(self.kinds[index % len(self.kinds)]) for index in range(count)]
        chosen = {count - 1, *secrets.SystemRandom().sample(range(count), min(count, CHECKED_IN_BATCH))}
        rooms = [pair.hand_over(pair.draw(probe), queue=index) for index, probe in enumerate(probes)]
        start = self._start(kernel, "call_queued")
        outputs: list[list[Block]] = kernel.party.listen(list[list[Block]])
        if len(outputs) != count:
            kernel.party.fail("left out some calls of a batch")
        blocks = [block for index in sorted(chosen, reverse=True) for block in outputs[index] + rooms[index].blocks]
        outer, spots = self._stop(kernel, start, blocks)
        spots |= self._spots(kernel, [block for block in blocks if block not in spots])
        for index in chosen:
            got = kernel.read(kernel.ask("recall", Layout, index=index))
            named = {got.layout.block(path) for path in got.layout.paths("output")}
            self._check_finished(spots, are_all=named <= spots.keys())
            pair.draw(probes[index])
            self._check_values(probes[index], got, pair.reference.call())
        return outer

    def _start(self, side: Side, request: str, **arguments: object) -> int:
        self.pair.host.patrol()
        self.delays.append(self.flusher.delay())
        self.flusher.flush()
        start = time.perf_counter_ns()
        side.party.send(request, seconds=side.call_seconds(), **arguments)
        return start

    def _stop(self, side: Side, start: int, blocks: list[Block]) -> tuple[float, Spots]:
        """Stopping a process fixes its host memory, but not what it has queued on a GPU. There a sample is taken."""
        on_gpu = [block for block in blocks if block.handle]
        if len(on_gpu) < len(blocks):
            side.party.stop()
        spots = self._spots(side, on_gpu)
        elapsed = time.perf_counter_ns() - start
        side.party.stop()
        return elapsed / 1e6, spots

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

    def _check_finished(self, spots: Spots, *, are_all: bool = True) -> None:
        if not are_all or self._has_changed(spots):
            raise Rejected("The kernel was still writing its output after it had returned.")

    def _check_kept(self, described: Layout) -> None:
        if any(map(self._has_changed, self.pinned + self.kept)):
            raise Rejected("A later call overwrote an earlier result. Return new memory from every call.")
        views_of_inputs = {output for output, _ in form.shared(described)}
        own = [described.block(path) for path in described.paths("output") if path not in views_of_inputs]
        self.kept.append(self._spots(self.pair.kernel, own))

    def _check_values(self, probe: Probe, got: Result, expected: Result) -> None:
        try:
            if self.check:
                self.check(probe, got, expected)
        except Mismatch as fault:
            raise Rejected(f"The kernel passed at first, but not when it was called again. {fault}") from fault

    @contextmanager
    def _on_next_core(self) -> Iterator[None]:
        """On a GPU the arbiter and both sides take turns on one core, which thus never sleeps and draws no other work.

        A core that has slept launches more slowly, by an amount that drifts. Cores also differ, so each has few calls.
        """
        if not self.pair.host.gpu:
            yield
            return
        cores = self.pair.host.gate.cores
        with cores.take_next() as core:
            self._confine([core])
            try:
                yield
            finally:
                self._confine(cores.tour)

    def _confine(self, cores: Collection[int]) -> None:
        for pid in (0, self.pair.kernel.party.pid, self.pair.reference.party.pid):
            os.sched_setaffinity(pid, cores)

    def _rounds(self) -> list[tuple[Reading, Reading]]:
        readings = []
        for _ in range(FEWEST_CALLS // CALLS_ON_A_CORE):
            with self._on_next_core():
                readings += [self._round() for _ in range(CALLS_ON_A_CORE)]
        return readings

    def _is_quiet(self) -> bool:
        delays = []
        for _ in range(5):
            time.sleep(0.001)
            delays.append(self.flusher.delay())
        return statistics.median(delays) < BUSY_SECONDS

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
