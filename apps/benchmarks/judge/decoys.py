"""How many untimed calls precede a timed one on a GPU.

A launch from cold host caches takes up to twice as long, by an amount that follows the load on the host's memory.
"""

SHORT_MS = 10.0  # Above this, what cold caches add is lost in the call.
VERY_SHORT_MS = 2.0


def count(own_ms: float, other_ms: float) -> int:
    """Either both sides are warmed or neither is."""
    if min(own_ms, other_ms) >= SHORT_MS:
        return 0
    return 2 if own_ms < VERY_SHORT_MS else 1
