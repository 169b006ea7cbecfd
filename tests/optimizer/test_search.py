from decimal import Decimal

import pytest

from apps.benchmarks.models import Task, Visibility
from apps.memory.models import Evidence
from apps.optimizer import planning, trajectories, tuning
from apps.optimizer.models import Phase
from apps.optimizer.policies import Node, Policy, choose
from tests.memory.verdicts import TASK, passed
from tests.optimizer.llm_server import reply

TUNABLE = """\
# Größe
WARPS, BLOCK = runtime.tunable('WARPS', 4, 8), tunable(
    'BLOCK', 256, 128, 512,
)
class ModelNew: ...
"""
REFERENCE = Node(0, 0, passed(1.0), written=False)


def test_a_variant_moves_one_value_to_the_front_and_changes_nothing_else():
    variants = dict(tuning.variants(TUNABLE))
    assert list(variants) == ["WARPS=8", "BLOCK=128", "BLOCK=512"]
    assert variants["WARPS=8"] == TUNABLE.replace("4, 8", "8, 4")
    assert tuning.settings(variants["BLOCK=512"]) == {"WARPS=4", "BLOCK=512"}


@pytest.mark.parametrize("call", ["tunable()", "tunable(name, 1, 2)", "tunable('A', *values, 2)", "tunable('A', 1)"])
def test_what_cannot_be_read_without_running_it_is_not_swept(call):
    assert not list(tuning.variants(call))


def test_a_sweep_tries_each_value_once_and_keeps_what_wins(play):
    player = play(max_steps=1)
    player.answer(reply(TUNABLE))
    player.judge(2.0)
    steps = [player.judge(outcome) for outcome in (3.0, "out of bounds", 4.0)]
    assert [(step.setting, step.parent.number) for step in steps] == [
        ("WARPS=8", 1),
        ("BLOCK=128", 2),
        ("BLOCK=512", 2),
    ]
    assert player.run.phase == Phase.CONFIRM
    assert tuning.settings(planning.next_to_confirm(player.run).kernel.source) == {"WARPS=8", "BLOCK=512"}
    assert (player.run.tokens, Evidence.objects.count()) == (120, 1)


def test_a_sweep_is_bounded(play):
    player = play(max_steps=1)
    player.answer(reply(f"N = tunable('N', {', '.join(map(str, range(50)))})\nclass ModelNew: ..."))
    for _ in range(1 + planning.MAX_SWEEP_STEPS):
        player.judge(2.0)
    assert player.run.phase == Phase.CONFIRM


def test_the_candidates_of_one_reply_are_all_judged_and_cost_one_step(play):
    player = play(max_steps=2, candidates=2)
    assert "2 different ways" in player.run.open_step.prompt
    sources = [player.source() for _ in range(3)]
    player.answer("".join(map(reply, sources)))
    first, second = player.judge("wrong"), player.judge(2.0)
    assert ([first.kernel.source, second.kernel.source], second.variant_of) == (sources[:0:-1], first)
    following = player.run.open_step
    assert (following.number, following.parent, following.repairs) == (3, second, None)


def test_no_step_starts_past_the_budget_of_money(play, settings):
    settings.LLM_PRICE, player = (1000, 5000), play(max_cost=Decimal("0.3"))
    player.write(1.0), player.write(1.0)
    assert (player.run.cost, player.run.notes) == (Decimal("0.4"), ["The budget of $0.3 is spent."])


def test_a_budget_of_money_is_never_spent_at_unknown_prices(play, server):
    player = play(max_cost=1)
    player.call_llm()
    assert not server.requests
    assert "KERNELHUB_LLM_PRICE" in player.run.notes[0]


def stuck(tries):
    """A leader from which every try has failed, and a rival of another kind that is nearly as fast."""
    rivals = [Node(1, 0, passed(3.0, launches=1), 1.0), Node(2, 0, passed(2.6, launches=8), 0.95)]
    return [REFERENCE, *rivals, *(Node(3 + number, 1, None, -0.1) for number in range(tries))]


@pytest.mark.parametrize("policy", Policy)
def test_every_policy_starts_from_the_reference_and_then_prefers_the_fastest(policy):
    assert (choose(policy, [REFERENCE]), choose(policy, stuck(0))) == (0, 1)


@pytest.mark.parametrize(("policy", "parent"), [("greedy", 1), ("bandit", 2), ("tree", 2), ("elites", 2)])
def test_only_greedy_stays_with_a_leader_that_leads_nowhere(policy, parent):
    assert choose(Policy(policy), stuck(4)) == parent


@pytest.mark.parametrize("policy", Policy)
def test_a_run_never_continues_from_a_rejected_kernel(play, policy):
    player = play(policy=policy, max_steps=8)
    for outcome in (2.0, "wrong", "wrong", 0.5, 2.1, "wrong", 3.0):
        player.write(outcome)
    assert {step.parent.verdict for step in player.run.steps.exclude(parent=None)} == {"correct"}


def test_trajectories_hold_a_teams_work_only_when_that_team_is_named(play, team):
    private = Task.objects.create(name="Private", team=team, visibility=Visibility.TEAM).revise(TASK)
    step = play().write(2.0)
    play(private).write(3.0)
    (move,) = trajectories.moves(None)
    assert (move.prompt, move.reply, move.kernel, move.step.speedup) == (step.prompt, step.reply, step.kernel.source, 2)
    assert [move.task for move in trajectories.moves(team)] == ["Norm", "Private"]
