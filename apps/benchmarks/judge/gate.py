"""How the verdicts of one host share a device. The locks are files, so they end with their holder."""

import fcntl
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


class FairLock:
    """Whoever wants this lock alone closes a turnstile first, so that a stream of sharers cannot starve them."""

    def __init__(self, path: Path) -> None:
        self._lock = path.open("a")
        self._turnstile = path.with_name(f"{path.name}.turnstile").open("a")
        self.is_exclusive = self.is_held = False

    def share(self) -> None:
        fcntl.flock(self._turnstile, fcntl.LOCK_SH)
        fcntl.flock(self._lock, fcntl.LOCK_SH)
        fcntl.flock(self._turnstile, fcntl.LOCK_UN)
        self.is_exclusive, self.is_held = False, True

    def take(self) -> None:
        self.release()
        fcntl.flock(self._turnstile, fcntl.LOCK_EX)
        fcntl.flock(self._lock, fcntl.LOCK_EX)
        self.is_exclusive = self.is_held = True

    def release(self) -> None:
        fcntl.flock(self._lock, fcntl.LOCK_UN)
        fcntl.flock(self._turnstile, fcntl.LOCK_UN)
        self.is_exclusive = self.is_held = False

    def is_wanted(self) -> bool:
        if self.is_exclusive:
            return False
        try:
            fcntl.flock(self._turnstile, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        fcntl.flock(self._turnstile, fcntl.LOCK_UN)
        return False


class Gate:
    """Timing takes the clock, and other verdicts pause meanwhile.

    A large task takes the memory until its end, a middling one shares it, and a small one does without.
    """

    def __init__(self, folder: Path, device: str) -> None:
        (folder / "locks").mkdir(exist_ok=True)
        self.memory = FairLock(folder / "locks" / f"{device}.memory")
        self.clock = FairLock(folder / "locks" / f"{device}.clock")
        self.clock.share()

    def take_memory(self, *, alone: bool) -> None:
        self.clock.release()
        self.memory.take() if alone else self.memory.share()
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
