from apps.memory.terms import Memory
from benchmarks.memory_simulation import simulate


def test_in_a_simulation_htam_learns_the_order_and_beats_memory_without_history(db):
    modes = (Memory.HTAM, Memory.NO_HISTORY, Memory.FLAT)
    htam, *others = (simulate(mode, seed=0, directions=4, runs=18, steps=4) for mode in modes)
    assert htam.in_order > 0.5 > max(other.in_order for other in others)  # By chance, one move in four.
    assert htam.speedup > 1.15 * max(other.speedup for other in others)
