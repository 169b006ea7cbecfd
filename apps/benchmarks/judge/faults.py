"""The ways in which a verdict ends early."""

from apps.benchmarks.judge.verdict import Outcome


class Fault(Exception):
    outcome: Outcome


class TaskError(Fault):
    outcome = Outcome.TASK_ERROR


class Rejected(Fault):
    outcome = Outcome.REJECTED


class Mismatch(Rejected):
    """Wrong values, which may only mean that the kernel does not hold the reference's weights yet."""

    def __init__(self, message: str, error: float) -> None:
        super().__init__(message)
        self.error = error


class Crowded(Exception):
    """The device ran out of memory or was busy. `fault` stands if that happens again with nothing else on it."""

    def __init__(self, fault: Exception) -> None:
        self.fault = fault


class Killed(Exception):
    """A sandbox was ended by a signal that was not ours. An operator or the host may have sent it."""


class Unavailable(Exception):
    """This host cannot judge at present."""
