"""The parameters that a kernel declares with `tunable`, read and rewritten without running it."""

import ast
from collections.abc import Iterator


def settings(source: str) -> set[str]:
    """Such as "BLOCK=256": the values that are in force."""
    return {_setting(call, 1) for call in _calls(ast.parse(source))}


def variants(source: str) -> Iterator[tuple[str, str]]:
    """Each file that differs in one parameter, after the setting that sets it apart."""
    lines = source.encode().splitlines(keepends=True)  # ast counts columns in bytes.
    for call in _calls(ast.parse(source)):
        start = len(b"".join(lines[: call.lineno - 1])) + call.col_offset
        end = len(b"".join(lines[: (call.end_lineno or 1) - 1])) + (call.end_col_offset or 0)
        for index in range(2, len(call.args)):
            arguments = [call.args[0], call.args[index], *call.args[1:index], *call.args[index + 1 :]]
            rewritten = ast.unparse(ast.Call(call.func, arguments, []))
            yield _setting(call, index), source.encode()[:start].decode() + rewritten + source.encode()[end:].decode()


def _calls(tree: ast.AST) -> Iterator[ast.Call]:
    for node in ast.walk(tree):
        match node:
            case ast.Call(
                ast.Name("tunable") | ast.Attribute(attr="tunable"), [ast.Constant(str()), _, *_] as arguments, []
            ) if not any(isinstance(argument, ast.Starred) for argument in arguments):
                yield node


def _setting(call: ast.Call, index: int) -> str:
    return f"{ast.unparse(call.args[0])[1:-1]}={ast.unparse(call.args[index])}"
