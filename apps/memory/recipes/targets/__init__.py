"""The two languages that kernels are generated in, and the C helpers that they share."""

import re
from pathlib import Path


def helpers(language: str, code: str) -> str:
    """The paragraphs of the language's header and of the shared one that `code` needs."""
    folder = Path(__file__).parent
    prelude, *paragraphs = "\n".join((folder / f"{name}.h").read_text() for name in (language, "shared")).split("\n\n")
    kept: list[str] = []
    for paragraph in reversed(paragraphs):  # A paragraph uses only those before it.
        names = re.findall(
            r"^(?:template <.*> )?(?:INLINE \S+(?: N>)?|struct(?: alignas\(.*\))?) (\w+)", paragraph, re.M
        )
        if re.search(rf"\b(?:{'|'.join(names)})\b", "\n".join([code, *kept])):
            kept.insert(0, paragraph.strip())
    return "\n\n".join([prelude, *kept])
