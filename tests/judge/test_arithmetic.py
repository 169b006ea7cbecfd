"""The error measure and the reading of the clocks, with no sandbox."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from apps.benchmarks.judge import compare
from apps.benchmarks.judge.clocks import Reading, estimate, with_placement

INF = math.inf


def error(got, exact):
    exact = torch.tensor(exact, dtype=torch.float64)
    return compare.miss(torch.tensor(got), exact, compare.scale(exact)).error


@pytest.mark.parametrize(
    ("got", "exact", "due"),
    [
        ([3.0, 5.0], [3.0, 4.0], 1 / (4 + 12.5**0.5)),
        ([0.0, 0.0], [0.0, 0.0], 0),
        ([0.0, 1e-30], [0.0, 0.0], INF),
        ([0.0, 0.0], [1e-30, 1e-30], 0.5),
        ([-INF, 3.0], [-INF, 2.0], 0.25),
        ([INF, 2.0], [-INF, 2.0], INF),
        ([math.nan, 2.0], [1.0, 2.0], INF),
        ([-1e9, 3.0], [-1e9, 2.0], 0.25),
        ([-1e9, 1000.0], [-1e9, 0.0], INF),
        ([-2e9, -1e9, 3.0], [-2e9, -1e9, 2.0], 0.25),
        ([-1e9, -1e4, 3.0], [-1e9, -1e4, 2.0], 0.25),
        ([torch.finfo().min, 3.0], [torch.finfo(torch.float64).min, 2.0], 0.25),
    ],
)
def test_the_error_of_a_worked_example(got, exact, due):
    assert error(got, exact) == pytest.approx(due)


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(st.lists(st.integers(1, 7), min_size=1, max_size=4), st.integers(1, 50), st.randoms())
def test_chunks_change_neither_the_error_nor_its_place(shape, chunk, random):
    exact = torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(chunk))
    got = exact.permute(*reversed(range(len(shape)))).contiguous().permute(*reversed(range(len(shape)))).clone()
    place = [random.randrange(size) for size in shape]
    got[tuple(place)] += 1
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(compare.CHUNK, "cpu", chunk)
        miss = compare.miss(got, exact, compare.scale(exact))
        assert compare.difference(got, exact).startswith(f"at {place} ")
    assert miss.error == pytest.approx(1 / (exact[tuple(place)].abs() + exact.square().mean().sqrt()).item())
    assert miss.where.startswith(f"at {place} ")


@pytest.mark.parametrize(
    ("claimed", "due", "agreed"), [(2.0, 2.0, True), (1.9, 1.9, True), (1.7, 2.0, False), (0, 2.0, False)]
)
def test_the_fine_timer_counts_only_within_a_tenth_of_the_arbiters_clock(claimed, due, agreed):
    found = estimate([Reading(claimed, 2.3)] * 20, [Reading(4.0, 4.3)] * 20)
    assert (found.kernel_ms, found.eager_ms, found.agreed) == (pytest.approx(due), 4.0, agreed)


def test_no_time_is_believed_below_a_calls_share_of_a_batch():
    found = estimate([Reading(0.1, 0.4)] * 20, [Reading(4.0, 4.3)] * 20, sustained_ms=0.35)
    assert (found.kernel_ms, found.agreed) == (0.35, False)


def test_no_time_is_believed_below_what_the_arbiter_can_resolve():
    noisy = [Reading(4.0, 4.3 + step / 100) for step in range(20)]
    assert estimate([Reading(0.0, 4.3 - 4)] * 20, noisy).kernel_ms > 0.01


@pytest.mark.parametrize(
    ("kernel_ms", "eager_ms", "low", "high"),
    [(0.25, 0.28, 1.12 / 1.2, 1.12 * 1.2), (1.0, 4.0, 4 / 1.1, 4.4), (20.0, 10.0, 0.5 / 1.01, 0.505)],
)
def test_a_cpus_interval_allows_for_what_differs_between_processes(kernel_ms, eager_ms, low, high):
    found = with_placement(estimate(*([Reading(ms, ms + 0.3)] * 20 for ms in (kernel_ms, eager_ms))))
    assert (found.kernel_ms, found.low, found.high) == pytest.approx((kernel_ms, low, high))
