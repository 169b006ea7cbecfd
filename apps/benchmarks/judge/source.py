"""What can be said of a task or kernel file without running it."""

import ast
import difflib
import hashlib
import importlib.util
import re
import symtable

from apps.benchmarks.judge.verdict import Language

MAX_SOURCE_BYTES = 1 << 20


class SourceError(ValueError):
    pass


def decode(data: bytes) -> str:
    """The text of a file, read as Python reads it."""
    _check_size(len(data))
    try:
        return importlib.util.decode_source(data)
    except (SyntaxError, UnicodeError, LookupError) as error:
        raise SourceError(f"Python cannot decode this file ({error}). Save it as UTF-8.") from error


def digest(source: str) -> str:
    """What identifies a kernel."""
    return hashlib.sha256(source.encode()).hexdigest()


def check_task(source: str) -> None:
    """For a task that is being submitted."""
    check_runnable(source)
    names = symtable.symtable(source, "<source>", "exec").get_identifiers()
    for name in [] if "WORKLOADS" in names else names:
        is_close = difflib.get_close_matches(name.upper(), ["WORKLOADS"], cutoff=0.85)
        if is_close and re.search(rf"(?m)^{name}\b.*=", source) and len(re.findall(rf"\b{name}\b", source)) == 1:
            raise SourceError(f"Nothing reads `{name}`. To list the task's sizes, name it `WORKLOADS`.")


def check_runnable(source: str) -> None:
    _require(source, "Model", "get_inputs")


def check_kernel(source: str) -> None:
    _require(source, "ModelNew")


def language(source: str, nesting: int = 3) -> Language:
    """The language of a kernel's own code, by what the file imports and calls."""
    try:
        nodes = list(ast.walk(ast.parse(source)))
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return Language.PYTORCH
    names = {f"{node.module}.{a.name}" for node in nodes if isinstance(node, ast.ImportFrom) for a in node.names}
    names |= {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    names |= {ast.unparse(node) for node in nodes if isinstance(node, ast.Attribute)}
    marks = {
        Language.EXTENSION: "cpp_extension",
        Language.CUDA: "runtime.cuda",
        Language.TRITON: "triton",
        Language.CPP: "runtime.cpp",
    }
    found = {kind for kind, mark in marks.items() if any(f".{mark}." in f".{name}." for name in names)}
    found |= {language(text, nesting - 1) for node in nodes if nesting and (text := _part(node))}
    return next((kind for kind in marks if kind in found), Language.PYTORCH)


def _part(node: ast.AST) -> str:
    """The kernel file that a call of the runtime's `Part` holds."""
    match node:
        case ast.Call(func=ast.Attribute(attr="Part") | ast.Name(id="Part"), args=[*_, ast.Constant(value=str(text))]):
            return text
    return ""


def _check_size(size: int) -> None:
    if size > MAX_SOURCE_BYTES:
        raise SourceError(f"The file has {size:,} bytes; the limit is {MAX_SOURCE_BYTES:,}.")


def _require(source: str, *names: str) -> None:
    _check_size(len(source.encode(errors="replace")))
    try:
        table = symtable.symtable(source, "<source>", "exec")
    except SyntaxError as error:
        place = f" on line {error.lineno}" if error.lineno else ""
        raise SourceError(
            f"{type(error).__name__}{place}: {error.msg}\n{(error.text or '').rstrip()}".strip()
        ) from error
    except (ValueError, RecursionError, MemoryError) as error:
        raise SourceError(f"Python cannot parse this file: {error}") from error
    defined = {symbol.get_name() for symbol in table.get_symbols() if symbol.is_assigned() or symbol.is_imported()}
    lines = {child.get_name(): child.get_lineno() for child in table.get_children()}
    for name in names:
        if name not in defined:
            close = difflib.get_close_matches(name, lines.keys() - {"get_init_inputs"}, n=1)
            hint = f" Is `{close[0]}` on line {lines[close[0]]} meant to be it?" if close else ""
            raise SourceError(f"The file does not define `{name}`.{hint}")
