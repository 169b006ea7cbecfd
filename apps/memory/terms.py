"""Every number behind one piece of advice. A step stores them, so that its page can say why."""

from enum import StrEnum

from msgspec import Struct


class Memory(StrEnum):
    """How a run uses memory."""

    HTAM = "htam"
    FROZEN = "frozen"  # Reads as `htam` does, and leaves nothing behind.
    NO_HISTORY = "no-history"
    FLAT = "flat"
    NONE = "none"

    @property
    def learns(self) -> bool:
        return self not in (Memory.FROZEN, Memory.NONE)


class MoveTerms(Struct, frozen=True):
    direction: str
    title: str
    gain: float
    attention: float


class DirectionTerms(Struct):
    slug: str
    title: str
    fit: float
    nearness: float
    value: float
    history: float
    exploration: float
    evidence: float  # The weight behind `value`.
    masked: str = ""  # Why it could not be chosen.

    @property
    def score(self) -> float:
        return self.fit + self.nearness + self.value + self.history + self.exploration


class StrategyTerms(Struct, frozen=True):
    slug: str
    title: str
    revision: int
    predicates: float
    nearness: float
    value: float
    exploration: float
    evidence: float

    @property
    def score(self) -> float:
        return self.predicates + self.nearness + self.value + self.exploration


class Terms(Struct, frozen=True):
    mode: Memory
    chosen: str
    bottleneck: str
    outcomes: int  # Rows of evidence consulted.
    moves: list[MoveTerms]
    directions: list[DirectionTerms]  # Best first.
    strategies: list[StrategyTerms]
