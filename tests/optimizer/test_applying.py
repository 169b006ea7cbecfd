import pytest
from msgspec.structs import replace

from apps.benchmarks.models import Task
from apps.memory import library_loader
from apps.memory.models import Evidence, Revision, Strategy
from apps.optimizer import applying, combining, results
from apps.optimizer.models import Phase, Run
from tests.memory.conftest import write_strategy
from tests.memory.verdicts import passed
from tests.optimizer.conftest import RECIPES
from tests.optimizer.test_planning import slug
from tests.recipes.support import task


def applied(step):
    return sorted(recipe.slug for recipe in combining.applied(step))


@pytest.fixture
def warm(play, recipes):
    """Earlier runs, each of which tried one recipe."""

    def warm(**outcomes):
        for name, speedups in outcomes.items():
            for speedup in speedups:
                player = play(recipes=True)
                player.match(name)
                assert player.run.open_step
                player.run.steps.update(along=[])  # The others find no work there.
                player.apply(speedup)
        player = play(recipes=True)
        player.match(*RECIPES)
        return player

    return warm


def test_priors_and_a_single_win_take_nothing_along(warm):
    Strategy.objects.update(prior=1.0)
    assert warm(recipe_a=[2.0], recipe_b=[2.0]).run.open_step.along == []


def test_proven_recipes_are_judged_as_one_kernel_and_get_no_evidence_from_it(warm):
    player = warm(recipe_a=[2.0, 2.0], recipe_b=[1.5, 1.5], recipe_c=[1.5, 1.5, 0.8, "wrong"])
    known, step = Evidence.objects.count(), player.apply(3.0)
    assert (applied(step), Evidence.objects.count()) == (["recipe_a", "recipe_b"], known)
    player.match(*RECIPES)
    assert applied(player.apply(3.0)) == RECIPES
    assert player.run.phase == Phase.WRITE


@pytest.mark.parametrize("outcome", ["wrong", 1.0])
def test_recipes_that_gain_nothing_together_are_tried_one_at_a_time(warm, outcome):
    player = warm(recipe_a=[2.0, 2.0], recipe_b=[1.5, 1.5])
    player.apply(outcome)
    assert sorted(name for _ in RECIPES for name in applied(player.apply(1.0))) == RECIPES


def test_a_recipe_that_came_along_and_has_lost_before_is_left_out_once(warm):
    player = warm(recipe_a=[2.5, 2.5], recipe_b=[1.5, 1.5, 1.5, 1.5, 0.9])
    player.apply(2.0)
    player.match()
    assert (applied(step := player.apply(2.5)), step.setting) == (["recipe_a"], "without recipe_b")
    player.match(*RECIPES[:2])
    assert (player.run.phase, player.run.open_step.parent) == (Phase.WRITE, step)


def test_a_rival_that_gave_way_is_not_among_later_kernels_recipes(play, recipes):
    player = play(recipes=True)
    player.match("recipe_a")
    player.apply(2.0)
    player.match("recipe_b")
    applying._keep(step := player.run.open_step, ["recipe_b"])
    step.save()
    assert player.apply(3.0).setting == "recipe_b in place of recipe_a"
    player.match(*RECIPES)
    assert applied(player.run.open_step) == ["recipe_b", "recipe_c"]


def test_a_clear_loss_gets_no_second_try(play, recipes):
    player = play(recipes=True)
    player.match(*RECIPES[:2])
    player.apply(0.5), player.apply(2.0)
    player.match(*RECIPES[:2])
    assert player.run.phase == Phase.WRITE


def test_a_feeble_recipe_waits_although_its_direction_leads(play, recipes, library):
    (write_strategy(library, "algorithm", "strong") / "recipe.py").write_text("# strong\n")
    library_loader.load(library)
    Strategy.objects.update(prior=0.1)
    Strategy.objects.filter(slug="strong").update(prior=0.5)
    player = play(recipes=True)
    player.match("strong", RECIPES[0])
    assert [slug(player.apply(1.0)) for _ in range(2)] == ["strong", RECIPES[0]]


def test_torch_compile_is_tried_last_whatever_its_prior(play, recipes, library):
    (write_strategy(library, "fusion", "inductor") / "recipe.py").write_text("STAGE = Stage.COMPILE\n")
    library_loader.load(library)
    Strategy.objects.filter(slug="inductor").update(prior=1.0)
    player = play(recipes=True)
    player.match("inductor", *RECIPES)
    assert [slug(player.apply(1.0)) for _ in range(4)][-1] == "inductor"


@pytest.mark.parametrize(("weights", "phase"), [(0, Phase.CONFIRM), (30 << 20, Phase.RECIPES)])
def test_recipes_stop_at_the_bandwidth_unless_algebra_could_spare_the_weights(play, recipes, weights, phase):
    player, verdict = play(recipes=True), passed(1.0, bandwidth=0.97)
    player.store(results.store_baseline, replace(verdict, facts=replace(verdict.facts, weight_bytes=weights)))
    assert player.run.phase == phase


@pytest.mark.parametrize(("body", "notes"), [("x * 2 + torch.rand_like(x)", 1), ("x * 2 + 1", 0)])
def test_a_run_says_why_its_task_has_no_graph(play, recipes, judge, body, notes):
    run = play(Task.objects.create(name="Noise").revise(task(body, (3, 4))), recipes=True).run
    applying.match(run, judge, "cpu")(run)
    assert [note.endswith("the task draws random numbers.") for note in run.notes] == [True] * notes


def test_the_sandbox_says_which_recipes_came_along(db, device, judge):
    library_loader.load()
    rows, pool, chain = (
        Revision.objects.get(strategy__slug=f"generated_{kind}_kernel") for kind in ("row", "pooling", "elementwise")
    )
    source = task("x.softmax(1), F.max_pool2d(2 * y, 2)", (8, 64), (2, 4, 32, 32))
    run = Run.objects.start(Task.objects.create(name="Two").revise(source), device)
    step = run.steps.create(number=1, writer="recipe", strategy=rows, along=[chain.pk, pool.pk])
    applying.write(run, step, judge, "cpu")(run)
    assert (step.along, step.setting) == ([pool.pk], "generated_row_kernel with generated_pooling_kernel")
    assert "rewritten by: generated_pooling_kernel, generated_row_kernel." in step.kernel.source
