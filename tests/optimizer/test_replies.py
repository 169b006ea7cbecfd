import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from apps.benchmarks.judge.source import SourceError
from apps.optimizer import replies

GOOD = "class ModelNew:\n    final = True\n"
DRAFT = "class ModelNew:\n    final = False\n"


@pytest.mark.parametrize(
    "text",
    [
        GOOD,
        f"```python\n{GOOD}```",
        f"```\n{GOOD}```",
        f"~~~py\n{GOOD}~~~",
        f"```python\n{GOOD}",
        f"<answer>\n```python\n{GOOD}```\n</answer>",
        f"```python\n{GOOD}```".replace("\n", "\r\n"),
        "1. The file:\n\n   ```python\n   class ModelNew:\n       final = True\n   ```",
        f"```python\n{DRAFT}```\nOr better:\n```python\n{GOOD}```\nUse it so:\n```python\nmodel = ModelNew()\n```",
        f"```cuda\n__global__ void k() {{}}\n```\n```python\n{GOOD}```",
        f"<think>\n```python\n{DRAFT}</think>```python\n{GOOD}```",
    ],
)
def test_the_kernel_is_found_however_a_model_wraps_it(text):
    assert replies.kernels(text)[0] == GOOD


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("", "no code"),
        ("I would fuse the two.", "no code"),
        ("```python\nclass Model: ...\n```", "no code"),
        (f"<think>\n```python\n{DRAFT}```", "no code"),
        ("```python\nclass ModelNew(\n```", "SyntaxError on line 1"),
        ("x" * 2_000_000, "the limit is"),
    ],
    ids=range(6),
)
def test_a_reply_without_a_kernel_is_refused_with_the_cause(text, reason):
    with pytest.raises(SourceError, match=reason):
        replies.kernels(text)


@pytest.mark.parametrize("line", ["Strategy: one_pass", "**Strategy:** `one_pass`", "## STRATEGY: One_Pass."])
def test_the_named_strategy_is_read_through_markdown(line):
    assert replies.strategy(f"Well.\n{line}\nMore.") == "one_pass"


@settings(derandomize=True, database=None, deadline=None)
@given(st.text("`~a \n<>#-"))
def test_nothing_in_a_text_can_close_its_fence(text):
    assert replies.blocks(replies.fenced(text))[:-1] == [text.rstrip() + "\n"]
