"""Source text as lines of escaped, highlighted HTML."""

import difflib
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import pygments
from django.utils.safestring import SafeString
from pygments.formatters.html import HtmlFormatter
from pygments.lexer import bygroups, inherit, using
from pygments.lexers.c_like import CudaLexer
from pygments.lexers.python import PythonLexer
from pygments.lexers.special import TextLexer
from pygments.token import Name, Punctuation, String

# Lexing and matching lines both take seconds on the largest files that the hub accepts.
MAX_HIGHLIGHTED = 100_000


class KernelLexer(PythonLexer):
    """Python, with the sources that a kernel file declares through the runtime shown as C++."""

    tokens = {
        "root": [
            (
                r'(cuda|cpp)(\(\s*)([rf]*""")((?s:.*?))(""")',
                bygroups(Name, Punctuation, String, using(CudaLexer), String),
            ),
            inherit,
        ]
    }


LEXERS = {"python": KernelLexer, "cuda": CudaLexer, "cpp": CudaLexer, "text": TextLexer}


class DiffLine(NamedTuple):
    kind: str  # "same", "added", "removed" or "gap"
    before: int | None
    after: int | None
    html: SafeString


@lru_cache(maxsize=64)
def lines(source: str, language: str = "python") -> tuple[SafeString, ...]:
    lexer = LEXERS[language] if len(source) <= MAX_HIGHLIGHTED else TextLexer
    html = pygments.highlight(source, lexer(stripnl=False), HtmlFormatter(nowrap=True))
    return tuple(SafeString(line) for line in html.removesuffix("\n").split("\n"))


def diff(before: str, after: str, language: str = "python") -> Iterator[DiffLine]:
    """The changed lines, with three lines of context."""
    old, new = lines(before, language), lines(after, language)
    for index, hunk in enumerate(difflib.SequenceMatcher(None, old, new).get_grouped_opcodes()):
        if index:
            yield DiffLine("gap", None, None, SafeString("⋯"))
        for change, old_start, old_end, new_start, new_end in hunk:
            if change == "equal":
                shift = new_start - old_start
                yield from (DiffLine("same", n + 1, n + shift + 1, old[n]) for n in range(old_start, old_end))
            else:
                yield from (DiffLine("removed", n + 1, None, old[n]) for n in range(old_start, old_end))
                yield from (DiffLine("added", None, n + 1, new[n]) for n in range(new_start, new_end))
