"""Turns the readings of two clocks into a time that can be believed."""

from dataclasses import dataclass, replace

import numpy

AGREEMENT = 1.1
UNDISTURBED = 0.2  # A busy host only ever adds to the arbiter's readings, so they are compared at this quantile.
PLACEMENT_MS, PLACEMENT_SHARE = 0.1, 0.2


@dataclass(frozen=True)
class Reading:
    fine: float  # Milliseconds around the call, by the party's own timer.
    outer: float  # By the arbiter's, from letting the party run to holding its output.


@dataclass(frozen=True)
class Estimate:
    kernel_ms: float
    eager_ms: float
    empty_ms: float
    low: float
    high: float
    agreed: bool


def estimate(kernel: list[Reading], reference: list[Reading], sustained_ms: float = 0.0) -> Estimate:
    """The kernel's own timer counts only if the arbiter's clock bears it out, on single calls and over a batch.

    An empty call is what the arbiter sees of the reference's calls beyond their own time. The kernel has no say in it.
    No time is believed that is shorter than the uncertainty of that, or than a call's share of the batch.
    """
    fine, outer = numpy.array([(reading.fine, reading.outer) for reading in kernel]).T
    eager, empty = numpy.array([(reading.fine, reading.outer - reading.fine) for reading in reference]).T
    draws = numpy.random.default_rng(0).integers(len(fine), size=(400, len(fine)))
    resolution = max(float(numpy.quantile(empty[draws], UNDISTURBED, axis=1).std()), 1e-4)
    empty_ms = float(numpy.quantile(empty, UNDISTURBED))
    seen = max(float(numpy.quantile(outer, UNDISTURBED)) - empty_ms, sustained_ms, resolution)
    agreed = bool(seen <= AGREEMENT * numpy.median(fine))
    times = fine if agreed else numpy.maximum(outer - numpy.median(empty), seen)
    ratios = numpy.median(eager[draws], axis=1) / numpy.maximum(numpy.median(times[draws], axis=1), resolution)
    low, high = numpy.quantile(ratios, [0.025, 0.975]).tolist()
    return Estimate(float(numpy.median(times)), float(numpy.median(eager)), empty_ms, low, high, agreed)


def with_placement(found: Estimate) -> Estimate:
    """On a CPU the same code is steadily faster in one process than in another. More calls cannot show that."""
    factor = 1 + min(PLACEMENT_MS / min(found.kernel_ms, found.eager_ms), PLACEMENT_SHARE)
    return replace(found, low=found.low / factor, high=found.high * factor)
