"""Runs `kernelhub` as a user would: in a process of its own, on a home of its own."""

import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

KERNELHUB = Path(sys.executable).with_name("kernelhub")
PATIENCE = 300


def until(condition, seconds=PATIENCE):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"{condition} did not come true"
        time.sleep(0.05)
    return result


def those(processes, condition):
    """Any process can end between being listed and being asked."""
    found = []
    for process in processes:
        with suppress(psutil.NoSuchProcess, psutil.AccessDenied):
            if condition(process):
                found.append(process)
    return found


def kill(processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()


def processes_of(home):
    """Commands and their forks name the home in their environment; the database and the judge work inside it."""
    return those(
        psutil.process_iter(),
        lambda each: each.environ().get("KERNELHUB_HOME") == str(home) or Path(each.cwd()).is_relative_to(home),
    )


def kill_database(home):
    server = psutil.Process(int((home / "postgres" / "data" / "postmaster.pid").read_text().split()[0]))
    kill([server, *server.children()])


class Command:
    def __init__(self, home, *arguments, environment=None, quiet=False):
        self._quiet = quiet
        inherited = {name: value for name, value in os.environ.items() if name != "DATABASE_URL"}
        self._folder = tempfile.TemporaryDirectory()
        self._out, self._err = (Path(self._folder.name, name) for name in ("out", "err"))
        with self._out.open("w") as out, self._err.open("w") as err:
            self.process = subprocess.Popen(
                [KERNELHUB, *map(str, arguments)],
                env=inherited | {"KERNELHUB_HOME": str(home)} | (environment or {}),
                cwd=self._folder.name,
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=err,
                start_new_session=True,
            )

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.interrupt()
        if exception[0] or not self._quiet:
            print(self.stdout, self.stderr, file=sys.stderr)  # pytest shows this if the test fails.
        self._folder.cleanup()

    @property
    def stdout(self):
        return self._out.read_text()

    @property
    def stderr(self):
        return self._err.read_text()

    def expect(self, pattern):
        def match():
            ended = self.process.poll() is not None
            found = re.search(pattern, self.stdout + self.stderr)
            assert found or not ended, f"It ended without printing {pattern!r}:\n{self.stderr}"
            return found

        return until(match)

    def forks(self):
        """The web and queue processes: all that still run the command's own program."""
        root = psutil.Process(self.process.pid)
        return those(root.children(recursive=True), lambda child: child.cmdline() == root.cmdline())

    def wait(self):
        return self.process.wait(PATIENCE)

    def interrupt(self):
        """As Ctrl-C does: to the whole process group."""
        if self.process.poll() is None:
            os.killpg(self.process.pid, signal.SIGINT)
        return self.wait()


def run(home, *arguments, environment=None):
    with Command(home, *arguments, environment=environment) as command:
        return subprocess.CompletedProcess(arguments, command.wait(), command.stdout, command.stderr)


@contextmanager
def hub(home, *arguments, **options):
    """`kernelhub up` on a free port. The command gets `url`; `expect(r"http\\S+/join/\\S+")` finds the admin's link."""
    with Command(home, "up", "--port", 0, *arguments, **options) as command:
        command.url = command.expect(r"running at (http\S+)/")[1]
        yield command
