"""Index arithmetic that knows its ranges, so that reshapes cancel and contiguous accesses can be recognized."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property


@dataclass(frozen=True)
class Variable:
    name: str
    size: int

    @property
    def variables(self) -> frozenset["Variable"]:
        return frozenset([self])

    def at(self, values: Mapping[str, int]) -> int:
        return min(values.get(self.name, 0), self.size - 1)


@dataclass(frozen=True)
class Digit:
    """`base / divisor % modulus`, where `base` is never negative. A modulus of 0 is none."""

    base: "Index"
    divisor: int
    modulus: int

    @property
    def size(self) -> int:
        return self.modulus or self.base.high // self.divisor + 1

    @property
    def variables(self) -> frozenset[Variable]:
        return self.base.variables

    def at(self, values: Mapping[str, int]) -> int:
        return self.base.at(values) // self.divisor % self.size


Atom = Variable | Digit
Term = tuple[Atom, int]


@dataclass(frozen=True)
class Index:
    """A sum of atoms with positive factors, and an offset."""

    terms: tuple[Term, ...] = ()
    offset: int = 0

    @staticmethod
    def over(name: str, size: int) -> "Index":
        return _sum([(Variable(name, size), 1)])

    @cached_property
    def high(self) -> int:
        return self.offset + sum(factor * (atom.size - 1) for atom, factor in self.terms)

    @cached_property
    def variables(self) -> frozenset[Variable]:
        return frozenset().union(*(atom.variables for atom, _ in self.terms))

    def __add__(self, other: "Index | int") -> "Index":
        if isinstance(other, int):
            return Index(self.terms, self.offset + other)
        return _sum([*self.terms, *other.terms], self.offset + other.offset)

    def __mul__(self, factor: int) -> "Index":
        return _sum([(atom, own * factor) for atom, own in self.terms], self.offset * factor)

    def __floordiv__(self, divisor: int) -> "Index":
        whole, rest = self.divide(divisor)
        if rest.high < divisor:
            return whole
        if step := rest.common_step(divisor):
            return whole + rest.divide(step)[0] // (divisor // step)
        if (digit := rest.digit) and digit.modulus % divisor == 0:
            return whole + _digit(digit.base, digit.divisor * divisor, digit.modulus // divisor)
        return whole + _digit(rest, divisor, 0)

    def __mod__(self, modulus: int) -> "Index":
        rest = self.divide(modulus)[1]
        if rest.high < modulus:
            return rest
        if step := rest.common_step(modulus):
            coarse, fine = rest.divide(step)
            return coarse % (modulus // step) * step + fine
        if (digit := rest.digit) and digit.modulus % modulus == 0:
            return _digit(digit.base, digit.divisor, modulus)
        return _digit(rest, 1, modulus)

    @property
    def digit(self) -> Digit | None:
        match self.terms, self.offset:
            case ((Digit() as digit, 1),), 0:
                return digit
        return None

    def divide(self, divisor: int) -> tuple["Index", "Index"]:
        """`whole` and `rest`, such that this is `whole * divisor + rest`. The rest may exceed the divisor."""
        whole = tuple((atom, factor // divisor) for atom, factor in self.terms if factor % divisor == 0)
        rest = tuple((atom, factor) for atom, factor in self.terms if factor % divisor)
        return Index(whole, self.offset // divisor), Index(rest, self.offset % divisor)

    def common_step(self, divisor: int) -> int:
        """A factor of `divisor` that the small terms cannot carry into, or 0."""
        steps = sorted({math.gcd(divisor, factor) for _, factor in self.terms} - {1}, reverse=True)
        return next((step for step in steps if self.divide(step)[1].high < step), 0)

    def stride(self, variable: Variable | None) -> int | None:
        """How far one step of the variable moves this index, or None if that varies."""
        if any(isinstance(atom, Digit) and variable in atom.variables for atom, _ in self.terms):
            return None
        return sum(factor for atom, factor in self.terms if atom == variable)

    def without(self, variable: Variable | None) -> "Index":
        return Index(tuple(term for term in self.terms if term[0] != variable), self.offset)

    def at(self, values: Mapping[str, int]) -> int:
        """The number that this is. A variable that is not given is 0."""
        return self.offset + sum(factor * atom.at(values) for atom, factor in self.terms)

    def multiple_of(self, step: int) -> bool:
        return self.divide(step)[1] == Index()


def _digit(base: Index, divisor: int, modulus: int) -> Index:
    wraps = modulus and base.high // divisor >= modulus
    return base if divisor == 1 and not wraps else _sum([(Digit(base, divisor, modulus if wraps else 0), 1)])


def _sum(terms: Iterable[Term], offset: int = 0) -> Index:
    factors: Counter[Atom] = Counter()
    for atom, factor in terms:
        factors[atom] += factor
    kept = {atom: factor for atom, factor in factors.items() if factor and atom.size > 1}
    digits = [atom for atom in kept if isinstance(atom, Digit)]
    for low, high in ((low, high) for low in digits for high in digits if low.modulus and low.base == high.base):
        if high.divisor == low.divisor * low.modulus and kept[high] == kept[low] * low.modulus:
            joined = _digit(low.base, low.divisor, low.modulus * high.modulus) * kept[low]
            others = [term for term in kept.items() if term[0] not in (low, high)]
            return _sum([*others, *joined.terms], offset + joined.offset)
    return Index(tuple(sorted(kept.items(), key=lambda term: (-term[1], _name(term[0])))), offset)


def _name(atom: Atom) -> str:
    return atom.name if isinstance(atom, Variable) else "~"


def flatten(position: Sequence[Index], shape: Sequence[int], order: Sequence[int] | None = None) -> Index:
    """Where a position lies in a dense layout. `order` lists the dimensions from slowest to fastest."""
    terms: list[Term] = []
    offset, stride = 0, 1
    for dim in reversed(range(len(shape)) if order is None else order):
        terms += [(atom, factor * stride) for atom, factor in position[dim].terms]
        offset, stride = offset + position[dim].offset * stride, stride * shape[dim]
    return _sum(terms, offset)


def unflatten(flat: Index, shape: Sequence[int], order: Sequence[int] | None = None) -> tuple[Index, ...]:
    """The inverse of `flatten`. Dimensions that `order` leaves out are at 0."""
    position, stride = [Index()] * len(shape), 1
    for dim in reversed(range(len(shape)) if order is None else order):
        position[dim] = flat // stride % shape[dim]
        stride *= shape[dim]
    return tuple(position)


def divisors(number: int, limit: int) -> list[int]:
    return [candidate for candidate in range(1, min(number, limit) + 1) if number % candidate == 0]
