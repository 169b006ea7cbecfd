"""Source and tables on their way in from people, and out to them."""

import ast
import csv
import io
import re
from collections.abc import Iterable, Sequence

from django.http import HttpResponse
from django.utils.http import content_disposition_header
from django.utils.text import slugify

# The coding line of PEP 263, which counts on the first two lines only.
CODING_LINE = re.compile(r"\A((?:[ \t\f]*(?:#.*)?\n)??[ \t\f]*#.*?coding[:=][ \t]*)[-\w.]+", re.ASCII)
FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n")


def pasted(text: str) -> str:
    """Text that is already decoded, with the newlines and byte order mark treated as Python treats a file's."""
    return io.StringIO(text.removeprefix("\ufeff"), newline=None).read()


def title(source: str) -> str:
    """The first line of the docstring of a file that parses."""
    line = (ast.get_docstring(ast.parse(source)) or "").partition("\n")[0]
    return line.strip()[:200] if line.isprintable() else ""


def source_file(source: str, name: str) -> HttpResponse:
    content = CODING_LINE.sub(r"\1utf-8", source)
    return _attachment(content, "text/x-python", f"{slugify(name).replace('-', '_').strip('_') or 'kernel'}.py")


def csv_file(name: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> HttpResponse:
    """A spreadsheet takes a cell that starts with an apostrophe as text, never as a formula."""
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(header)
    writer.writerows([f"'{cell}" if _is_formula(cell) else cell for cell in row] for row in rows)
    return _attachment(text.getvalue(), "text/csv", f"{name}.csv")


def _is_formula(cell: object) -> bool:
    return isinstance(cell, str) and cell.lstrip(" ").startswith(FORMULA_STARTS)


def _attachment(content: str, kind: str, filename: str) -> HttpResponse:
    headers = {"Content-Disposition": content_disposition_header(True, filename)}
    return HttpResponse(content, content_type=f"{kind}; charset=utf-8", headers=headers)
