"""Tasks that list workloads, and the incumbent."""

import math
from random import Random

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from apps.benchmarks.judge import sizes, source
from apps.benchmarks.judge.verdict import Job, Verdict, Workload
from kernelhub.commands.judge import summary
from tests.judge.files import kernel, sized_task, task

GAIN = "self.gain = nn.Parameter(torch.ones(40))"
# Sleeping sets a floor under a time, however busy the host is.
SLOW_WHEN_LONG = kernel("time.sleep(0.012 * (len(x) == 64))\nreturn x + x", top="import time")
SLOW_WHEN_SHORT = kernel("time.sleep(0.012 * (len(x) == 8))\nreturn 2 * x", top="import time")
SQUARE = """
import time
class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, gain):
        ctx.save_for_backward(x, gain)
        return x * x * gain
    @staticmethod
    def backward(ctx, seed):
        x, gain = ctx.saved_tensors
        time.sleep(0.012)
        return 2 * x * gain * seed, (x * x * seed)[:{rows}].sum(0)
"""


@pytest.fixture(scope="module")
def passed(judge):
    verdict = judge.evaluate(Job(sized_task(), SLOW_WHEN_LONG, incumbent=SLOW_WHEN_SHORT))
    assert verdict.verdict == "correct", verdict.reason
    return verdict


def test_each_workload_is_timed_and_the_speedup_is_their_weighted_geomean(passed):
    short, long = passed.workloads
    assert [(item.name, item.weight, item.facts.inputs[0].shape) for item in passed.workloads] == [
        ("rows=8", 0.75, [8, 40]),
        ("rows=64", 0.25, [64, 40]),
    ]
    assert long.timing.kernel_ms > 12
    assert passed.speedup == pytest.approx(short.speedup**0.75 * long.speedup**0.25)
    assert passed.speedup == pytest.approx(passed.timing.eager_ms / passed.timing.kernel_ms)
    assert (passed.worst, passed.facts) == (long, short.facts)
    assert all(item.profile.kernels for item in passed.workloads)


def test_an_odd_and_a_round_size_between_the_workloads_are_checked(passed):
    odd, aligned = (axes["rows"] for axes in passed.unseen)
    assert (odd % 2, aligned % 8, 8 < odd < 64, 8 < aligned < 64) == (1, 0, True, True)


def test_the_incumbent_is_timed_on_each_workload(passed):
    short, long = (item.speedup_vs_incumbent for item in passed.workloads)
    assert short > 1 > long
    assert passed.speedup_vs_incumbent == pytest.approx(short**0.75 * long**0.25)
    assert passed.incumbent == source.digest(SLOW_WHEN_SHORT)


def test_the_command_line_names_the_worst_workload(passed):
    text = summary(passed)
    assert f"worst: {passed.workloads[1].speedup:.2f}× eager at rows=64" in text
    assert f"{passed.speedup_vs_incumbent:.2f}× incumbent" in text


@pytest.mark.parametrize(
    ("forward", "reason"),
    [
        ("return x * (2 if len(x) < 64 else 3)", "At rows=64: On the task's inputs"),
        ("return x * (3 if len(x) % 8 else 2)", "a size between the workloads: On the task's inputs"),
        ("return x * (2 if len(x) % 8 or len(x) in (8, 64) else 3)", "a size between the workloads"),
        (
            "self.rows = getattr(self, 'rows', len(x))\nreturn 2 * x[: self.rows]",
            "At rows=64: output has shape [8, 40]",
        ),
        (
            "self.top = max(getattr(self, 'top', 0), len(x))\nreturn x * (2 + (self.top == 64 > 8 == len(x)))",
            "At rows=8",
        ),
    ],
    ids=["one workload", "odd sizes", "round sizes", "keeps its first size", "cannot go back"],
)
def test_a_kernel_that_is_wrong_at_some_size_is_rejected(judge, forward, reason):
    verdict = judge.evaluate(Job(sized_task(), kernel(forward)))
    assert (verdict.verdict, reason in verdict.reason, verdict.workloads) == ("rejected", True, []), verdict.reason


def test_a_size_that_the_reference_cannot_take_is_not_held_against_a_kernel(judge):
    forward = "return x.view(-1, 8, 40) * {}"
    wrong_at_last = kernel(forward.format("(2 if len(x) in (8, 64) else 3)"))
    reason = judge.evaluate(Job(sized_task(forward.format(2)), wrong_at_last)).reason
    assert "a size between the workloads: On the task's inputs" in reason


def test_a_job_can_name_one_workload_and_a_wrong_incumbent_gets_no_time(judge):
    only_long = kernel("return x * (2 if len(x) == 64 else 3)")
    verdict = judge.evaluate(Job(sized_task(), only_long, workload=1, incumbent=kernel("return x * 3")))
    assert [(item.name, item.weight) for item in verdict.workloads] == [("rows=64", 1)], verdict.reason
    assert (verdict.workload, verdict.unseen, verdict.speedup_vs_incumbent) == (1, [], None)
    assert "output is wrong" in verdict.timing.incumbent_error
    assert "no workload 2" in judge.evaluate(Job(sized_task(), only_long, workload=2)).reason


def test_gradients_are_checked_and_timed_on_every_workload(judge):
    def judged(rows):
        mine = kernel("return Square.apply(x, self.gain)", init=GAIN, top=SQUARE.format(rows=rows))
        return judge.evaluate(Job(sized_task("return x * x * self.gain", init=GAIN), mine, gradients=True))

    right = judged(64)
    assert [item.timing.kernel_ms > 12 for item in right.workloads] == [True, True]
    assert (right.profile.own_share, "sum" in [item.name for item in right.profile.kernels]) == (0, True)
    assert "At rows=64: On the task's inputs, output['gradients']['gain'] is wrong" in judged(63).reason


def test_a_fault_of_the_task_names_its_workload(judge):
    verdict = judge.evaluate(Job(sized_task("return x.view(8, 40) * 2"), kernel("return x * 3")))
    assert (verdict.verdict, verdict.reason[:36]) == ("task_error", "At rows=64: The reference raised Run")


def test_bad_workloads_are_the_tasks_error(judge):
    verdict = judge.evaluate(Job(task(top="WORKLOADS = [({'rows': 8}, 1)]"), kernel()))
    assert (verdict.verdict, "must take the axes of WORKLOADS[0] as keywords" in verdict.reason) == ("task_error", True)


@pytest.mark.parametrize(
    ("listed", "reason"),
    [
        ([], "one or more pairs"),
        ({"rows": 1}, "one or more pairs"),
        ([{"rows": 1}], r"WORKLOADS\[0\] must be a pair"),
        ([({}, 1)], "must be a pair"),
        *[([({"rows": 1}, weight)], "number above 0") for weight in (0, -1, math.nan, math.inf, "1", True)],
        *[([({"rows": value}, 1)], "a number, a bool or a short string") for value in ([1], 2**70, math.nan, "\0")],
        ([({"a b": 1}, 1)], "named like a keyword"),
        ([({"rows": 1}, 1), ({"rows": 1}, 2)], r"WORKLOADS\[1\] repeats WORKLOADS\[0\]"),
        ([({"rows": rows}, 1) for rows in range(17)], "17 entries; the limit is 16"),
    ],
)
def test_each_fault_in_a_list_of_workloads_is_named(listed, reason):
    with pytest.raises(source.SourceError, match=reason):
        sizes.read(listed, lambda rows=1: [])


@settings(derandomize=True, max_examples=100, deadline=None, database=None)
@given(st.sets(st.tuples(st.integers(0, 300), st.integers(1, 9000), st.booleans()), max_size=6), st.integers())
def test_unseen_sizes_are_new_and_stay_within_their_own_family(points, seed):
    listed = [{"batch": batch, "rows": rows, "causal": causal} for batch, rows, causal in sorted(points)]
    for axes in sizes.between([Workload(axes, 1) for axes in listed], Random(seed)):
        family = [other for other in listed if other["causal"] is axes["causal"]]
        assert axes not in listed
        for axis in ("batch", "rows"):
            assert min(other[axis] for other in family) <= axes[axis] <= max(other[axis] for other in family)


def test_a_verdict_stored_before_workloads_existed_still_loads():
    timing = {"kernel_ms": 1, "eager_ms": 2, "low": 1.9, "high": 2.1, "calls": 20, "clock": "fine"}
    timing |= {"peak_bytes": 0, "eager_peak_bytes": 0}
    verdict = msgspec.convert({"verdict": "correct", "speedup": 2, "timing": timing}, Verdict)
    assert (verdict.speedup, verdict.worst, verdict.timing.incumbent_ms) == (2, None, None)


@pytest.mark.parametrize("name", ["workloads", "Workloads", "WORKLOAD", "WORK_LOADS", "WORKLAODS"])
def test_a_misspelt_list_of_workloads_is_refused_when_it_is_submitted(name):
    with pytest.raises(source.SourceError, match=f"Nothing reads `{name}`.*`WORKLOADS`"):
        source.check_task(sized_task().replace("WORKLOADS", name))


def test_a_like_name_that_the_task_reads_is_its_own():
    assert source.check_task(task(inputs="[torch.randn(workload, 40)]", top="workload = 8")) is None


def test_a_stored_task_with_a_misspelt_list_is_still_judged(judge):
    found = judge.evaluate(Job(sized_task().replace("WORKLOADS", "workloads"), kernel()))
    assert (found.verdict, found.workloads) == ("correct", [])
