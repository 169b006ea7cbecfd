"""Installs an exported wheel where KernelHub cannot be imported, and runs its self-test. It needs no network.

python -m benchmarks.export_check RUN_OR_WHEEL [--skip CHECK]... [--json]
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

# By default an idle OpenMP thread spins for milliseconds, and glibc gives freed memory back, to fault on it again.
AS_JUDGED = {"GOMP_SPINCOUNT": "3000", "MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**31 - 1)}
ISOLATED = """\
import runpy, sys
sys.modules.update(kernelhub=None, apps=None)
runpy.run_module(sys.argv.pop(1), run_name="__main__")
"""


def exported(run: str, folder: str) -> Path:
    command = [sys.executable, "-c", "from kernelhub.cli import main; main()", "export", run, "--out", folder, "--json"]
    done = subprocess.run(command, stdout=subprocess.PIPE)
    if done.returncode:
        sys.exit(done.returncode)
    return Path(json.loads(done.stdout)["wheel"])


def main(subject: str, *options: str) -> int:
    with tempfile.TemporaryDirectory() as folder:
        wheel = exported(subject, folder) if subject.isdigit() else Path(subject).resolve()
        offline = ["--no-index", "--no-deps", "--no-compile", "--disable-pip-version-check", "--quiet"]
        subprocess.run([sys.executable, "-m", "pip", "install", *offline, "--target", folder, wheel], check=True)
        command = [sys.executable, "-c", ISOLATED, wheel.name.partition("-")[0], *options]
        return subprocess.run(command, cwd=folder, env={**AS_JUDGED, **os.environ}).returncode


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]) if sys.argv[1:] else __doc__)
