import itertools
import math

from hypothesis import given, settings
from hypothesis import strategies as st

from apps.memory.recipes.indexing import Index, Variable, flatten, unflatten

SIZES = {"a": 5, "b": 6, "c": 4}
STEPS = st.lists(st.tuples(st.sampled_from(["//", "%", "*", "+"]), st.integers(1, 24)), max_size=5)


@settings(derandomize=True, max_examples=150, deadline=None)
@given(st.tuples(*[st.integers(0, 24)] * 3), st.integers(-9, 9), STEPS, STEPS)
def test_simplified_indices_equal_plain_arithmetic(factors, offset, first, second):
    def run(values):
        start = values[0] * factors[0] + values[1] * factors[1] + values[2] * factors[2] + offset
        ends = [
            eval("(" * len(steps) + "start" + "".join(f"{op}{n})" for op, n in steps), {"start": start})
            for steps in (first, second)
        ]
        return ends[0] + ends[1]

    index = run([Index.over(name, size) for name, size in SIZES.items()])
    for values in itertools.product(*map(range, SIZES.values())):
        assert index.offset <= index.at(dict(zip(SIZES, values, strict=True))) == run(values) <= index.high


def test_a_reshape_and_its_inverse_cancel():
    shape = (3, 5, 7, 2)
    flat = Index.over("i", math.prod(shape))
    assert flatten(unflatten(flat, shape), shape) == flat


def test_lanes_stay_contiguous_only_if_they_divide_the_last_dimension():
    flat, lane = Index.over("item", 30) * 4 + Index.over("k", 4), Variable("k", 4)
    assert [index.stride(lane) for index in unflatten(flat, (15, 8))] == [0, 1]
    assert [index.stride(lane) for index in unflatten(flat, (20, 6))] == [None, None]
