from apps.memory.recipes import composing
from apps.memory.recipes.client import Recipe
from tests.recipes.support import SHIPPED, task, traced

ROWS, CHAIN, POOL = (SHIPPED[f"generated_{kind}_kernel"] for kind in ("row", "elementwise", "pooling"))


def wrapper(slug, stage, condition):
    body = f"program.wrap('{slug}', 'def {slug}(f): return f') if {condition} else program"
    return Recipe(slug, f"STAGE = {stage}\ndef apply(program): return {body}")


EARLY, LATE = wrapper("early", 2, "not program.wrappers"), wrapper("late", 3, "not program.wrappers")
FOLLOWER = wrapper("follower", 8, "program.wrappers")


def test_only_recipes_that_find_work_come_along():
    assert composing.composed(traced(task("(2 * x).softmax(1)", (8, 64))), [], ROWS, [CHAIN, POOL]) == [ROWS]
    both = traced(task("x.softmax(1), F.max_pool2d(2 * y, 2)", (8, 64), (2, 4, 32, 32)))
    assert composing.composed(both, [], ROWS, [CHAIN, POOL]) == [ROWS, POOL]


def test_a_recipe_that_needs_another_comes_along_behind_it():
    program = traced(task("x.softmax(1)", (8, 64)))
    assert composing.composed(program, [], ROWS, [FOLLOWER, LATE, EARLY]) == [ROWS, EARLY, FOLLOWER]


def test_a_recipe_that_a_rival_leaves_nothing_is_tried_in_its_place():
    program = traced(task("x.softmax(1)", (8, 64)))
    assert composing.displaced(program, [EARLY, ROWS], [LATE, CHAIN, Recipe("broken", "1 / 0")]) == {"late": EARLY}
    assert composing.composed(program, [EARLY, ROWS], LATE, []) == [ROWS, LATE]


def test_a_recipe_that_weighs_its_rivals_itself_is_not_displaced():
    sure = Recipe("sure", f"WEIGHS_RIVALS = True\n{EARLY.source}")
    assert composing.displaced(traced(task("x.softmax(1)", (8, 64))), [sure], [LATE]) == {}
