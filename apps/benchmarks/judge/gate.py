"""How the verdicts of one host share a device. The locks are files, so they end with their holder."""

import fcntl
import os
import secrets
import time
from collections import deque
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

SEATS = 16


class FairLock:
    """Whoever wants this lock alone closes a turnstile first, so that a stream of sharers cannot starve them."""

    def __init__(self, path: Path) -> None:
        self._lock = path.open("a")
        self._turnstile = path.with_name(f"{path.name}.turnstile").open("a")
        self.is_exclusive = False

    def share(self) -> None:
        fcntl.flock(self._turnstile, fcntl.LOCK_SH)
        fcntl.flock(self._lock, fcntl.LOCK_SH)
        fcntl.flock(self._turnstile, fcntl.LOCK_UN)
        self.is_exclusive = False

    def take(self) -> None:
        self.release()
        fcntl.flock(self._turnstile, fcntl.LOCK_EX)
        fcntl.flock(self._lock, fcntl.LOCK_EX)
        self.is_exclusive = True

    def release(self) -> None:
        fcntl.flock(self._lock, fcntl.LOCK_UN)
        fcntl.flock(self._turnstile, fcntl.LOCK_UN)
        self.is_exclusive = False

    def is_wanted(self) -> bool:
        if self.is_exclusive:
            return False
        try:
            fcntl.flock(self._turnstile, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        fcntl.flock(self._turnstile, fcntl.LOCK_UN)
        return False


class Seats:
    """Equal parts of a device's memory. Only one waiter gathers at a time, so a large wish is not starved."""

    def __init__(self, path: Path) -> None:
        self._seats = [path.with_name(f"{path.name}.{number}").open("a") for number in range(SEATS)]
        self._turnstile = path.with_name(f"{path.name}.turnstile").open("a")
        self._held: set[int] = set()

    @property
    def count(self) -> int:
        return len(self._held)

    @property
    def is_exclusive(self) -> bool:
        return self.count == SEATS

    def take(self, count: int) -> None:
        """Whoever has some already may add free ones out of turn, but waits with none: two could block each other."""
        if self._held and self._gather(count):
            return
        self.release()
        fcntl.flock(self._turnstile, fcntl.LOCK_EX)
        while not self._gather(count):
            time.sleep(0.01)
        fcntl.flock(self._turnstile, fcntl.LOCK_UN)

    def release(self) -> None:
        while self._held:
            fcntl.flock(self._seats[self._held.pop()], fcntl.LOCK_UN)

    def _gather(self, count: int) -> bool:
        for number, seat in enumerate(self._seats):
            if self.count < count:
                with suppress(BlockingIOError):
                    fcntl.flock(seat, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    self._held.add(number)
        return self.count >= count


class Cores:
    """A tour of the host's cores, in a secret order. It passes over those on which another device is being timed."""

    def __init__(self, folder: Path, cores: Collection[int]) -> None:
        self.folder, self.tour = folder, deque(secrets.SystemRandom().sample(sorted(cores), len(cores)))

    @contextmanager
    def take_next(self) -> Iterator[int]:
        """With every core taken, it waits for one."""
        for passed in range(len(self.tour) + 1):
            self.tour.rotate()
            with (self.folder / f"core.{self.tour[0]}").open("a") as lock:
                try:
                    fcntl.flock(lock, fcntl.LOCK_EX | (fcntl.LOCK_NB if passed < len(self.tour) else 0))
                except BlockingIOError:
                    continue
                yield self.tour[0]
                return


class Gate:
    """Timing takes the clock, and other verdicts pause meanwhile. A verdict keeps its part of the memory to its end."""

    def __init__(self, folder: Path, device: str) -> None:
        (folder / "locks").mkdir(exist_ok=True)
        self.memory = Seats(folder / "locks" / f"{device}.memory")
        self.clock = FairLock(folder / "locks" / f"{device}.clock")
        self.cores = Cores(folder / "locks", os.sched_getaffinity(0))
        self.clock.share()

    def take_memory(self, seats: int = SEATS) -> None:
        self.clock.release()
        self.memory.take(seats)
        self.clock.share()

    def give_way(self) -> None:
        self.clock.release()
        self.clock.share()

    @contextmanager
    def timing(self) -> Iterator[None]:
        self.clock.take()
        try:
            yield
        finally:
            self.clock.share()
