"""Where KernelHub keeps its state and finds the files that it ships."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

PACKAGE = Path(__file__).resolve().parent
# A wheel carries templates/, static/ and examples/ inside the package; a checkout has them beside it.
ASSETS = PACKAGE / "assets" if (PACKAGE / "assets").is_dir() else PACKAGE.parent
LEAST_FREE = 128 << 20


class HomeError(Exception):
    pass


def home() -> Path:
    """The folder that holds all local state. Only its owner may enter a new one."""
    folder = Path(os.environ.get("KERNELHUB_HOME") or "~/.local/share/kernelhub").expanduser().resolve()
    with suppress(OSError):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not (os.path.isdir(folder) and os.access(folder, os.W_OK | os.X_OK)):
        raise HomeError(f"{folder} is no folder that this user can make or write in. Set KERNELHUB_HOME to one.")
    return folder


def shortage(folder: Path) -> str:
    """Empty unless its disk is as good as full."""
    free = shutil.disk_usage(folder).free
    return f"The disk of KERNELHUB_HOME is full: {free >> 20} MiB are free." if free < LEAST_FREE else ""


def write_private(path: Path, text: str) -> None:
    """Replace a file in one step with one that only its owner can read."""
    draft = path.with_name(f"{path.name}.{os.getpid()}")
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "w") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
