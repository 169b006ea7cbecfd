"""The sizes between a task's workloads, and code that serves them all.

The generator knows only numbers. So it is run at three primes above the range, on a graph that export has proved the
same for every size. If the three texts differ only in numbers that grow in step with the size, those become the size.
Nothing that was assumed of a prime is false of a smaller number, given the conditions in `_scales`.
"""

import itertools
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from apps.memory.recipes.graph import Node, Program, Span, substitute
from apps.memory.recipes.indexing import divisors
from apps.memory.recipes.printing import Draft, Packer
from apps.memory.recipes.tracing import Dims, Tracer

MAX_RANGES = 8
NODES = ("inputs", "result", "effects")
PROBES, LEAST_PROBE, TRIES = 3, 64, 3
NUMBER = re.compile(r"((?<![\w.])(?<!\de[-+])\d+(?![\w.]))")
# Where C++ wants a constant: an array's length, a template's argument, an attribute or a pragma.
FIXED = re.compile(
    r"(?:\b(?:float|int|Int|bool|\w+_t) \w+(?:\[\d+\])*\[|\w<(?:\w+, )*|__\w+__\(|unroll )$|constexpr[^;]*$"
)


class Irregular(Exception):
    """The code does not follow from the size by a rule that we can write down."""


@dataclass(frozen=True)
class Line:
    """Workloads that differ in one size."""

    tracer: Tracer
    dims: Dims
    workloads: dict[int, int]  # By that size.

    def gaps(self) -> list[range]:
        gaps = [range(max(low + 1, 2), high) for low, high in itertools.pairwise(sorted(self.workloads))]
        return [gap for gap in gaps if gap]

    @property
    def greatest(self) -> Program:
        return self.tracer.program(self.workloads[max(self.workloads)])

    def shares(self, gap: range, choices: Sequence[object]) -> list[tuple[range, int]]:
        """Each size goes with the workload that is nearer to it on a logarithmic scale."""
        low, high = max(size for size in self.workloads if size < gap.start), gap.stop
        alike = choices[self.workloads[low]] == choices[self.workloads[high]]
        middle = high if alike else max(math.isqrt(low * high) + 1, gap.start)
        halves = (range(gap.start, middle), self.workloads[low]), (range(middle, high), self.workloads[high])
        return [half for half in halves if half[0]]

    def maker(self, sizes: range) -> Callable[[Span], Program] | None:
        """One export serves the whole line, unless the task takes another path somewhere along it."""
        if self.greatest.result is None:
            return None
        top = max(self.workloads)
        high = min(size for size in self.workloads if size >= sizes[-1])
        whole = self.tracer.general(self.workloads[top], self.dims, max(min(self.workloads), 2), top)
        return whole or self.tracer.general(self.workloads[high], self.dims, sizes.start, high)

    def probes(self, sizes: range) -> Iterator[list[Program]]:
        """Sets of programs to try in turn, since one set may lie on both sides of a threshold of the generator's."""
        if not (make := self.maker(sizes)):
            return
        fixed = {size for node in self.greatest.nodes for size in shape_of(node) if size}
        primes = (prime for prime in _primes(max(sizes.stop, LEAST_PROBE)) if all(size % prime for size in fixed))
        for _ in range(TRIES):
            yield [make(Span(sizes, prime)) for prime in itertools.islice(primes, PROBES)]


def lines(tracer: Tracer) -> list[Line]:
    found: dict[tuple[Dims, str], dict[int, int]] = defaultdict(dict)
    programs = [(number, tracer.program(number)) for number in range(len(tracer.workloads))]
    for (number, one), (_, other) in itertools.permutations(programs, 2):
        ours, theirs = _sizes(one), _sizes(other)
        dims = tuple(key for key in ours if ours[key] != theirs.get(key))
        if len({(ours[key], theirs.get(key)) for key in dims}) == 1 and _rest(one, dims) == _rest(other, dims):
            found[dims, _rest(one, dims)][ours[dims[0]]] = number
    return [Line(tracer, dims, workloads) for (dims, _), workloads in found.items()]


def gaps(tracer: Tracer) -> list[tuple[Line, range]]:
    return [(line, gap) for line in lines(tracer) for gap in line.gaps()][:MAX_RANGES]


def _sizes(program: Program) -> dict[tuple[int, int], int]:
    return {(at, dim): size for at, x in enumerate(program.samples) for dim, size in enumerate(getattr(x, "shape", ()))}


def _rest(program: Program, dims: Dims) -> str:
    kinds = [getattr(value, "dtype", value) for value in program.samples]
    return repr([kinds, [(key, None if key in dims else size) for key, size in _sizes(program).items()]])


def shape_of(node: Node) -> tuple[int, ...]:
    return node.shape if isinstance(node.meta, torch.Tensor) else ()


def _primes(least: int) -> Iterator[int]:
    return (number for number in itertools.count(least) if divisors(number, math.isqrt(number)) == [1])


def per_call(programs: Sequence[Program]) -> list[Program]:
    """The programs at a span's probes, with the constants that depend on the size worked out at each call."""
    packer = Packer()
    new: dict[Node, Node] = {}
    if len({len(program.nodes) for program in programs}) > 1:
        raise Irregular
    for nodes in zip(*(program.nodes for program in programs), strict=True):
        fixed = all(node.constant for node in nodes) and len(set(map(packer.share, nodes))) == 1
        if nodes[0].op == "part" and not fixed:
            raise Irregular
        for node in nodes:
            new[node] = node if fixed else replace(node, args=substitute(node.args, new.__getitem__), constant=False)
    return [
        replace(program, **substitute({name: getattr(program, name) for name in NODES}, lambda x: new.get(x, x)))
        for program in programs
    ]


def general_draft(programs: Sequence[Program], drafts: Sequence[Draft]) -> Draft:
    """One draft for every size of the span, from the lowered programs at its probes. Raises Irregular."""
    first, probes, packer = drafts[0], _probes(programs), Packer()
    constants = [{name: packer.share(node) for name, node in draft.constants.items()} for draft in drafts]
    same = all(
        (draft.kernels.keys(), ours) == (first.kernels.keys(), constants[0])
        for draft, ours in zip(drafts, constants, strict=True)
    )
    if not same or not _scales(programs):
        raise Irregular
    kernels = {name: _fitted([d.kernels[name] for d in drafts], probes, "Int({})", FIXED) for name in first.kernels}
    body = general_text(["\n".join(draft.lines) for draft in drafts], programs)
    for name in [name for name, text in kernels.items() if text != first.kernels[name]]:
        kernels[name] = kernels[name].replace("NAME(\n", "NAME(\n    int64_t size,\n")
        body = body.replace(f"kernels.{name}(", f"kernels.{name}(size, ")
    at, dim = next(key for key, size in _sizes(programs[0]).items() if size != _sizes(programs[1])[key])
    return replace(first, lines=[f"size = {first.parameters[at]}.shape[{dim}]", *body.split("\n")], kernels=kernels)


def general_text(texts: Sequence[str], programs: Sequence[Program]) -> str:
    """Python, in terms of `size`. Raises Irregular."""
    return _fitted(texts, _probes(programs), "({})")


def _probes(programs: Sequence[Program]) -> list[int]:
    return [program.span.probe for program in programs if program.span]


def _scales(programs: Sequence[Program]) -> bool:
    """Whether each dimension is fixed or a multiple of the size, and no fixed one is cut from one that is not.

    A size plus one is even at every prime, and a fixed number of rows is below every probe but not below every size.
    """
    probes, growing = _probes(programs), {}
    if len({len(program.nodes) for program in programs}) > 1:
        return False
    for nodes in zip(*(program.nodes for program in programs), strict=True):
        dims = list(zip(*map(shape_of, nodes), strict=False))
        growing[nodes[0]] = [len(set(sizes)) > 1 for sizes in dims]
        if any(len(set(sizes)) > 1 and _rule(sizes, probes)[1] for sizes in dims):
            return False
    cuts = [node for node in growing if node.op == "slice"]
    return not any(growing[cut.source][cut["dim"]] and not growing[cut][cut["dim"]] for cut in cuts)


def _rule(values: Sequence[int], probes: Sequence[int]) -> tuple[int, int]:
    """The factor and the offset that give each value from its probe."""
    factor = (values[1] - values[0]) // (probes[1] - probes[0])
    offset = values[0] - factor * probes[0]
    if [factor * probe + offset for probe in probes] != list(values):
        raise Irregular
    return factor, offset


def _fitted(texts: Sequence[str], probes: Sequence[int], spelling: str, fixed: re.Pattern[str] | None = None) -> str:
    split, result = [NUMBER.split(text) for text in texts], ""
    if any(pieces[::2] != split[0][::2] for pieces in split):
        raise Irregular
    for pieces in zip(*split, strict=True):
        if len(set(pieces)) == 1:
            result += pieces[0]
            continue
        factor, offset = _rule([*map(int, pieces)], probes)
        if factor < 0 or (fixed and fixed.search(result.rpartition("\n")[2])):
            raise Irregular
        result += ("{}" if (factor, offset, fixed) == (1, 0, None) else spelling).format(
            f"{factor} * " * (factor != 1) + "size" + f" + {offset}".replace("+ -", "- ") * bool(offset)
        )
    return result
