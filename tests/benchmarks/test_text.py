import html
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from apps.benchmarks import highlighting, text
from apps.benchmarks.examples import examples
from apps.benchmarks.judge.source import decode
from apps.benchmarks.templatetags import ui

PIECES = ["<b>", "&amp;", '"""', 'cuda("""', "#", "\n", "\n\n", "\f", "\u2028", "\t", "\\", "x = 1", "/*"]


def plain(line):
    return html.unescape(re.sub(r"</?span[^>]*>", "", line))


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(st.lists(st.sampled_from(PIECES)).map("".join))
def test_highlighting_keeps_every_line_as_it_is(source):
    lines = highlighting.lines(f"{source}\n")
    assert [plain(line) for line in lines] == source.split("\n")
    assert "<b>" not in "".join(lines)


def test_device_code_in_a_kernel_file_is_highlighted_as_cuda():
    assert '<span class="kt">float</span>' in highlighting.lines('ops = cuda("""\nfloat x;\n""")\n')[1]


def test_a_diff_numbers_both_sides():
    lines = [(line.kind, line.before, line.after) for line in highlighting.diff("a\nb\nc\n", "new\na\nc\n")]
    assert lines == [("added", None, 1), ("same", 1, 2), ("removed", 2, None), ("same", 3, 3)]


@pytest.mark.parametrize("head", ["", "# -*- coding: latin-1 -*-\n", "#!/bin/python\n# coding=cp1252\n"])
def test_a_download_reads_back_as_the_text_that_was_stored(head):
    assert decode(text.source_file(f"{head}size = 'µ'\n", "Norm").content).endswith("size = 'µ'\n")


@pytest.mark.parametrize(
    ("ms", "shown"), [(0.0123, "12.3 µs"), (0.9999, "1 ms"), (999.9, "1 s"), (2.5e6, "2,500 s"), (None, "–")]
)
def test_times_have_three_digits_and_no_exponent(ms, shown):
    assert ui.duration(ms).replace("\xa0", " ") == shown


def test_every_example_has_a_title_of_its_own():
    titles = [example.title for example in examples().values()]
    assert all(titles)
    assert len(set(titles)) == len(titles) >= 10
