"""Checks on a result other than its values: structure, shapes, dtypes and side effects."""

from apps.benchmarks.judge import compare, layout
from apps.benchmarks.judge.faults import Rejected
from apps.benchmarks.judge.layout import Layout
from apps.benchmarks.judge.pair import Result


def check(got: Result, expected: Result) -> None:
    ours, theirs = got.layout, expected.layout
    if ours.trees.get("output") != theirs.trees["output"]:
        raise Rejected(f"The output is {_outline(ours)}, and the reference's is {_outline(theirs)}.")
    if ours.views.keys() != theirs.views.keys():
        raise Rejected("The kernel changed a list or dict among its inputs differently from the reference.")
    for path, tensor in expected.tensors.items():
        mine = got.tensors[path]
        for quality, a, b in (
            ("shape", list(mine.shape), list(tensor.shape)),
            ("dtype", mine.dtype, tensor.dtype),
            ("device", mine.device.type, tensor.device.type),
        ):
            if a != b:
                raise Rejected(f"{path} has {quality} {a}, and the reference's has {b}.")
    for output, source in sorted(shared(ours) ^ shared(theirs)):
        who, other = ("kernel", "reference") if (output, source) in shared(ours) else ("reference", "kernel")
        raise Rejected(f"The {who}'s {output} shares memory with {source}, and the {other}'s does not.")


def check_untouched(got: Result, expected: Result, changed: set[str]) -> None:
    for path in expected.layout.paths("input"):
        if path not in changed and (where := compare.difference(got.tensors[path], expected.tensors[path])):
            raise Rejected(f"After the call {path} is not as the reference leaves it: {where}.")


def shared(described: Layout) -> set[tuple[str, str]]:
    return {
        (output, source)
        for output in described.paths("output")
        for source in described.paths("input")
        if described.block(output).overlaps(described.block(source))
    }


def _outline(described: Layout) -> str:
    try:
        return repr(layout.rebuild(described.trees["output"], lambda path: ...)).replace("Ellipsis", "tensor")[:300]
    except (TypeError, ValueError, LookupError):
        return "malformed"
