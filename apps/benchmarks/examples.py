from functools import cache
from typing import NamedTuple

from django.conf import settings

from apps.benchmarks import text
from apps.benchmarks.judge.source import decode


class Example(NamedTuple):
    title: str
    source: str


@cache
def examples() -> dict[str, Example]:
    """The shipped tasks, by the name of their file."""
    sources = {path.stem: decode(path.read_bytes()) for path in sorted(settings.EXAMPLES_DIR.glob("*.py"))}
    return {name: Example(text.title(source), source) for name, source in sources.items()}
