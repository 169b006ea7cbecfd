"""No benchmark touches the hub of whoever runs it."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def own_home(kept: Path | None = None) -> Iterator[Path]:
    """From now on this process and its children use this home, by default a temporary one, and its database."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        os.environ["KERNELHUB_HOME"] = str(kept or folder)
        os.environ.pop("DATABASE_URL", None)
        yield kept or Path(folder)
