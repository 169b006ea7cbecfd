"""How much of this process's cores other programs take. A CPU cannot be had to oneself, as a GPU can."""

import os
import time

import psutil

LEAST_SECONDS = 0.2  # The kernel counts in ticks of 10 ms.


class Crowding:
    def __init__(self, *own: int) -> None:
        self.own = [psutil.Process(pid) for pid in (os.getpid(), *own)]
        self.began, self.before = time.monotonic(), self._others_seconds()

    def cores(self) -> float:
        """Their mean number since this was made."""
        return (self._others_seconds() - self.before) / max(time.monotonic() - self.began, LEAST_SECONDS)

    def _others_seconds(self) -> float:
        allowed = os.sched_getaffinity(0)
        cores = [core for number, core in enumerate(psutil.cpu_times(percpu=True)) if number in allowed]
        busy = sum(core.user + core.nice + core.system for core in cores)
        return busy - sum(sum(process.cpu_times()[:2]) for process in self.own)
