"""Where KernelHub keeps its state and finds the files that it ships."""

import os
from pathlib import Path

PACKAGE = Path(__file__).resolve().parent
# A wheel carries templates/, static/ and examples/ inside the package; a checkout has them beside it.
ASSETS = PACKAGE / "assets" if (PACKAGE / "assets").is_dir() else PACKAGE.parent


def home() -> Path:
    """The folder that holds all local state. Only its owner may enter a new one."""
    folder = Path(os.environ.get("KERNELHUB_HOME") or "~/.local/share/kernelhub").expanduser().resolve()
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return folder


def write_private(path: Path, text: str) -> None:
    """Replace a file in one step with one that only its owner can read."""
    draft = path.with_name(f"{path.name}.{os.getpid()}")
    with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "w") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)
