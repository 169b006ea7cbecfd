"""Several recipes in one step, and recipes that want the same operator. This runs in the sandbox."""

from collections.abc import Sequence
from typing import Any

from apps.memory.recipes import engine
from apps.memory.recipes.client import Recipe
from apps.memory.recipes.graph import Program, Stage
from apps.memory.recipes.tracing import trace

# These replace a library's operator each in a way of its own, so the first to take it need not be the best.
RIVALS = (Stage.SPECIAL, Stage.PRECISION)


def matching(data: Any, device: str) -> tuple[list[str], list[str], str]:
    """The candidates that would change the kernel, those that would but for a rival, and why there is no graph."""
    request = engine._read(data, device)
    program, applied = trace(request.job), request.applied
    found = engine.changing(program, applied, request.candidates)
    others = [recipe for recipe in request.candidates if recipe.slug not in found]
    return found, list(displaced(program, applied, others)), program.no_graph


def write(data: Any, device: str) -> tuple[str, list[str]]:
    """The kernel file with the first candidate and any of the others, and the slugs of all that it applies."""
    request = engine._read(data, device)
    program = trace(request.job)
    recipes = composed(program, request.applied, request.candidates[0], request.candidates[1:])
    return engine.kernel_file(program, recipes), [recipe.slug for recipe in recipes]


def displaced(program: Program, applied: Sequence[Recipe], idle: Sequence[Recipe]) -> dict[str, Recipe]:
    """For each of these idle recipes that has one, the applied rival that has taken all its work."""
    found = {}
    for rival in (recipe for recipe in applied if engine._rank(recipe)[0] in RIVALS):
        if getattr(engine._module(rival), "WEIGHS_RIVALS", False):
            continue
        rest = [recipe for recipe in applied if recipe != rival]
        for slug in engine.changing(program, rest, [recipe for recipe in idle if _is_rival(recipe)]):
            found[slug] = rival
    return found


def composed(program: Program, applied: Sequence[Recipe], first: Recipe, along: Sequence[Recipe]) -> list[Recipe]:
    """`first` takes the place of a rival that leaves it nothing. Of `along`, those that find work in their turn."""
    has_rivals = _is_rival(first) and any(map(_is_rival, applied))
    is_idle = has_rivals and not engine.changing(program, applied, [first])
    rival = displaced(program, applied, [first]).get(first.slug) if is_idle else None
    recipes, waiting = [*(recipe for recipe in applied if recipe != rival), first], engine.in_order(along)
    while waiting and (slugs := engine.changing(program, recipes, waiting)):
        turn = [recipe.slug for recipe in waiting].index(slugs[0])
        recipes, waiting = [*recipes, waiting[turn]], waiting[turn + 1 :]
    return recipes


def _is_rival(recipe: Recipe) -> bool:
    try:
        return engine._rank(recipe)[0] in RIVALS
    except Exception:  # noqa: BLE001 - A recipe that cannot be loaded must not hide the others.
        return False
