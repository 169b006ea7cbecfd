"""A study has a home of its own, and so its own locks on the device, unless it borrows another hub's."""

from pathlib import Path


def take_turns(home: Path, other: Path) -> None:
    locks = other.resolve() / "judge" / "locks"
    locks.mkdir(mode=0o700, parents=True, exist_ok=True)
    (home / "judge").mkdir(mode=0o700, exist_ok=True)
    (home / "judge" / "locks").symlink_to(locks)
