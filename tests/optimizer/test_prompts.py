import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext
from msgspec.structs import replace

from apps.benchmarks.judge.verdict import KernelTime, ProbeResult, WorkloadResult
from apps.memory.models import Revision, Strategy
from apps.memory.operators import Family
from apps.optimizer import focus, results
from apps.optimizer.models import Run
from tests.memory.verdicts import passed
from tests.optimizer.conftest import Player
from tests.optimizer.llm_server import reply


def profile(**times):
    return [KernelTime(name, ms, 1, name.startswith("own")) for name, ms in times.items()]


@pytest.mark.parametrize(
    ("times", "family"),
    [
        ({"sm90_xmma_fprop_implicit_gemm": 2, "nchwToNhwcKernel": 2, "pool": 3}, Family.CONVOLUTION),
        ({"nvjet_tst_128x256": 2, "conv": 1}, Family.MATMUL),
        ({"convert_to_half": 2, "conv": 1}, None),
        ({"own_softmax": 2, "fill": 1}, Family.CONVOLUTION),
        ({"own_softmax": 2, "conv": 1}, None),
        ({"own_gemm": 2}, Family.MATMUL),
        ({}, None),
    ],
)
def test_the_heaviest_operator_is_told_by_the_names_in_the_profile(times, family):
    present = frozenset({Family.CONVOLUTION, Family.MATMUL})
    assert focus.heaviest(passed(1.0, kernels=profile(**times)).profile, present) == family


@pytest.mark.parametrize(
    "applies", [{"operators": ["convolution"]}, {"operators": ["elementwise"], "alongside": ["convolution"]}]
)
def test_advice_is_about_the_operator_that_takes_the_time(play, applies):
    Strategy.objects.filter(slug="fuse_b").update(applies=applies, prior=0.0)
    player = play()
    player.write(2.0, "fuse_a", operators=("convolution", "add"), kernels=profile(cudnn_convolution=9, add=1))
    assert player.run.open_step.offered == [Strategy.objects.get(slug="fuse_b").current_id]


@pytest.mark.parametrize("gradients", [False, True])
def test_a_strategy_for_the_backward_pass_is_offered_only_where_that_is_judged(play, revision, gradients):
    Strategy.objects.filter(slug="fuse_b").update(applies={"gradients": True})
    step = play(revision.task.revise(revision.source, gradients=gradients)).run.open_step
    assert (Strategy.objects.get(slug="fuse_b").current_id in step.offered) == gradients


def test_a_writer_is_not_advised_what_recipes_have_done_to_its_starting_kernel(play, recipes, revision):
    source = "# The reference is above. Below, it is rewritten by: recipe_a.\nclass ModelNew: ...\n"
    player = play(incumbent=revision.add_kernel(source))
    player.judge(2.0)
    assert "## Strategy `recipe_" not in player.run.open_step.prompt
    assert "## Strategy `recipe_" in play().run.open_step.prompt


def test_a_strategy_of_another_direction_is_shown_and_gets_the_credit(play):
    player = play()
    step = player.run.open_step
    other = Strategy.objects.filter(current__in=step.offered).exclude(direction=step.direction).first()
    assert f"`{other.slug}`" in step.prompt.partition("# Other strategies")[2]
    assert player.write(2.0, other.slug).direction == other.direction


def test_only_the_leading_strategies_bring_their_examples(play):
    Revision.objects.update(example="an_example()")
    leading, _, others = play().run.open_step.prompt.partition("# Other strategies")
    assert ("an_example()" in leading, "## Strategy" in others, "an_example()" in others) == (True, True, False)


def test_a_prompt_recalls_earlier_ideas_and_shows_a_slower_sibling_with_its_time(play):
    player = play()
    player.answer("Idea: Unroll by 64.\n" + reply("class ModelNew:\n    unroll = 64"))
    player.judge(0.5)
    player.write(0.8)
    prompt = player.run.open_step.prompt
    assert "0.50× eager. Unroll by 64." in prompt
    assert "+    unroll = 64" in prompt.partition("Step 1 was slower than the kernel to beat: 2 ms")[2]


def test_a_prompt_gives_the_error_that_is_allowed_on_this_task(play):
    player = play()
    player.answer(reply(player.source()))
    verdict = replace(passed(2.0), probes=[ProbeResult("signed", 3e-4, 3e-4, 1.2e-3)])
    player.store(lambda run: results.store_verdict(run, run.open_step, verdict))
    assert "signed inputs: 0.0003, of 0.0012 allowed" in player.run.open_step.prompt


def test_a_prompt_lists_the_workloads_and_does_not_promise_fixed_shapes(play, revision, device):
    plain = passed(1.0)
    each = WorkloadResult({"tokens": 16}, 0.7, 1.0, None, None, plain.facts, [], plain.timing, plain.profile)
    player = Player(Run.objects.start(revision, device, writer="agent", recipes=False))
    player.store(results.store_baseline, replace(plain, workloads=[each]))
    assert "tokens=16, weight 0.7: float32 [4096, 1024]" in player.run.open_step.prompt
    assert ["may be compiled in" in run.open_step.prompt for run in (player.run, play().run)] == [False, True]


def test_a_search_starts_from_the_incumbent_and_says_if_it_stays_the_best(play, revision):
    revision.set_incumbent(kernel := revision.add_kernel("class ModelNew:\n    shipped = True\n"))
    player = play(max_steps=1)
    assert player.judge(2.0).kernel == kernel
    assert "shipped = True" in player.write(1.5).prompt
    verdict = replace(passed(2.0), incumbent=kernel.digest, speedup_vs_incumbent=1.01)
    player.store(results.store_confirmation, player.run.steps.first(), verdict)
    assert player.run.notes == ["No kernel was confirmed faster than the incumbent. Keep the incumbent."]


def test_a_late_step_takes_no_more_queries_than_an_early_one(play):
    player, counts = play(max_steps=9, memory_mode="none"), []
    for number in range(8):
        with CaptureQueriesContext(connection) as queries:
            player.write(2.0 + number)
        counts.append(len(queries))
    assert counts[-1] <= counts[1]
