from datetime import timedelta

import pytest
from msgspec.structs import replace

from apps.benchmarks.judge.verdict import Language, Outcome, Verdict
from apps.benchmarks.models import Task, Visibility
from apps.memory.content import Content
from apps.memory.models import Direction, Evidence, Strategy
from apps.optimizer import llm, planning, results
from apps.optimizer.models import Kind, Phase, Run, RunError, Status, StepStatus, Ticket
from apps.optimizer.reports import RunReport, best_source
from tests.memory.verdicts import GPU, TASK, passed
from tests.optimizer.conftest import RECIPES, Player
from tests.optimizer.llm_server import reply


def slug(step):
    return step.strategy.strategy.slug


def test_a_recipe_builds_on_the_best_kernel_so_far(play, recipes):
    player = play(recipes=True)
    player.match(*RECIPES)
    loser, winner = player.apply(0.5), player.apply(2.0)
    player.match(*RECIPES)
    step = player.run.open_step
    assert (loser.parent, winner.parent, step.parent) == (None, None, winner)
    assert slug(step) not in (slug(loser), slug(winner))


def test_a_slow_recipe_is_tried_again_on_a_faster_parent_and_a_rejected_one_is_not(play, recipes):
    player = play(recipes=True)
    player.match(*RECIPES)
    slow, _, winner = player.apply(0.9), player.apply("wrong"), player.apply(2.0)
    player.match(*RECIPES)
    again = player.apply(1.5)
    assert (slug(again), again.parent) == (slug(slow), winner)
    assert player.run.phase == Phase.WRITE
    assert player.run.open_step.parent == winner


def test_only_recipes_that_match_are_tried(play, recipes):
    player = play(recipes=True)
    player.match("recipe_b")
    assert slug(player.apply(1.0)) == "recipe_b"
    assert player.run.phase == Phase.WRITE


def test_a_writer_is_not_sent_after_what_a_recipe_has_tried(play, recipes):
    Strategy.objects.filter(slug="recipe_b").update(prior=1.0)
    Direction.objects.filter(slug="fusion").update(prior=1.0)
    player = play(recipes=True)
    player.match("recipe_b")
    player.apply(1.0)
    assert "## Strategy `recipe_b`" not in player.run.open_step.prompt
    assert "## Strategy `recipe_b`" in play().run.open_step.prompt


def test_the_recipe_phase_is_bounded(play, recipes, monkeypatch):
    monkeypatch.setattr(planning, "MAX_RECIPE_STEPS", 2)
    player = play(recipes=True)
    player.match(*RECIPES)
    player.apply(1.0), player.apply(1.0)
    assert player.run.phase == Phase.WRITE


def test_a_run_without_an_llm_says_that_it_used_recipes_alone(play):
    player = play(model="", recipes=True)
    player.match()
    assert player.run.phase == Phase.CONFIRM
    assert player.run.notes == ["No LLM is configured for this run, so it used recipes alone."]


def test_a_rejection_gets_one_repair_before_the_strategy_is_blamed(play):
    player = play()
    first = player.write("off by one")
    assert not Evidence.objects.exists()
    repair = player.write("still off")
    assert (repair.repairs, repair.strategy) == (first, first.strategy)
    assert "off by one" in repair.prompt
    assert first.kernel.source.strip() in repair.prompt
    assert Evidence.objects.get().child == repair.evaluation
    assert player.run.open_step.repairs is None
    assert player.run.open_step.strategy != first.strategy


def test_a_bug_that_a_repair_fixes_does_not_count_against_the_idea(play):
    player = play()
    player.write("typo"), player.write(2.0)
    assert Evidence.objects.get().gain == pytest.approx(0.693, abs=0.001)


def test_a_gain_across_a_change_of_software_is_no_evidence(play):
    player, upgraded = play(), replace(GPU, stack="a later torch")
    first = player.write(2.0, device=upgraded)  # Only the reference was timed on the other stack.
    assert player.run.notes == []
    player.write(4.0)
    third = player.write(8.0)
    assert [row.child for row in Evidence.objects.order_by("id")] == [first.evaluation, third.evaluation]
    assert player.run.notes == [
        "The device's software changed during this run, so the speedups of its steps may not compare."
    ]


def test_a_duplicate_shares_the_first_verdict_and_adds_no_evidence(play):
    player = play()
    first = player.write(2.0)
    player.answer(reply(first.kernel.source))
    second = player.judge(None)
    assert (second.status, second.evaluation) == (StepStatus.DUPLICATE, first.evaluation)
    assert Evidence.objects.count() == 1


def test_evidence_goes_to_the_strategy_that_the_reply_names_and_to_its_transition(play):
    player = play()
    first = player.write(2.0, "fuse_b")
    second = player.write(4.0)
    assert [(row.revision, row.previous) for row in Evidence.objects.order_by("id")] == [
        (Strategy.objects.get(slug="fuse_b").current, None),
        (second.strategy, first.direction),
    ]


@pytest.mark.parametrize(
    ("mode", "advised", "remembered", "moves"),
    [("htam", 1, 1, 1), ("frozen", 1, 0, 1), ("no-history", 1, 1, 0), ("flat", 1, 1, 0), ("none", 0, 0, 0)],
)
def test_each_memory_mode_reads_and_writes_what_it_says(play, mode, advised, remembered, moves):
    player = play(memory_mode=mode)
    player.write(2.0)
    step = player.run.open_step
    assert step.prompt.count("# Direction:") == advised
    assert Evidence.objects.count() == remembered
    assert len((step.terms or {}).get("moves", [])) == moves


def test_a_reply_that_names_no_strategy_is_evidence_for_none(play):
    player = play()
    player.write(2.0), player.write("Wrong."), player.write("Wrong again.")
    assert [(row.gain > 0, row.strategy) for row in Evidence.objects.order_by("id")] == [(True, None), (False, None)]


@pytest.mark.parametrize(("outcome", "said"), [("The output is None.", True), (2.0, False)])
def test_a_kernel_that_was_cut_off_and_fails_is_said_to_be_cut_off(play, outcome, said):
    player = play()
    cut = llm.Completion(f"```python\n{player.source()}", truncated=True)
    player.store(lambda run: results.store_reply(run, run.open_step, cut))
    assert ("cut off" in player.judge(outcome).reason, "was cut off" in player.run.open_step.prompt) == (said, said)


def test_a_bare_file_may_begin_with_the_lines_that_the_prompt_asks_for(play):
    player = play()
    player.answer(f"Strategy: fuse_b\nIdea: Fuse it all.\n\n{(source := player.source())}")
    assert (slug(step := player.judge(2.0)), step.idea, step.kernel.source) == ("fuse_b", "Fuse it all.", source)


@pytest.mark.parametrize(
    ("replies", "steps", "lost"), [(0, 1, True), (0, 3, True), (1, 6, True), (1, 2, False), (2, 2, False)]
)
def test_a_run_knows_when_the_llms_failures_ended_its_writing(play, replies, steps, lost):
    player = play(max_steps=steps)
    for _ in range(replies):
        player.write(2.0)
    while player.run.phase == Phase.WRITE:
        player.store(lambda run: results.store_silence(run, run.open_step, llm.ProviderError("Oops.")))
    assert player.run.lost_its_writer == lost
    assert ("3 times in a row" in str(player.run.notes)) == (steps >= 3)


def test_a_run_that_ran_out_of_time_did_not_lose_its_writer(play):
    player = play(max_seconds=600)
    player.write(2.0, "fuse_a")
    Run.objects.update(started_at=player.run.created_at - timedelta(seconds=700))
    player.store(lambda run: results.store_silence(run, run.open_step, llm.ProviderError("Oops.")))
    player.confirm(2.0)
    assert (player.run.status, player.run.lost_its_writer) == (Status.FINISHED, False)


def test_recipes_still_run_without_memory(play, recipes):
    player = play(recipes=True, memory_mode="none")
    player.match(*RECIPES)
    assert {slug(player.apply(1.0)) for _ in RECIPES} == set(RECIPES)


def test_a_teams_strategy_reaches_only_prompts_that_the_team_alone_can_read(play, owner, reviewer, team):
    reviewer.teams.add(team)
    secret = Content("Trade secret", "Always.", ["Do it."], prior=1.0)
    Strategy.objects.propose(Direction.objects.get(slug="fusion"), secret, author=owner, team=team).promote(reviewer)
    private = Task.objects.create(name="Private", team=team, visibility=Visibility.TEAM).revise(TASK)
    assert "Trade secret" in play(private).run.open_step.prompt
    assert "Trade secret" not in play().run.open_step.prompt


def test_prompts_begin_alike_so_that_providers_can_cache_them(play):
    player = play()
    first = player.write(2.0)
    stable = first.prompt.partition("# The kernel to beat")[0]
    assert TASK.strip() in stable
    assert player.run.open_step.prompt.startswith(stable)


def test_a_hint_reaches_later_prompts_as_it_was_typed(play):
    player = play()
    player.run.add_hint("Try <float4> & {{ tiles }}\0")
    player.write(1.0)
    assert "Try <float4> & {{ tiles }}" in player.run.open_step.prompt


def test_no_step_starts_past_the_budget_of_tokens(play):
    player = play(max_tokens=200)
    player.write(1.0), player.write(1.0)
    assert (player.run.phase, player.run.tokens) == (Phase.CONFIRM, 240)
    assert player.run.notes == ["The budget of 200 tokens is spent."]


def test_no_step_starts_past_the_budget_of_time(play):
    player = play(max_seconds=60)
    Run.objects.update(started_at=player.run.created_at - timedelta(seconds=61))
    player.write(2.0)
    assert player.run.phase == Phase.CONFIRM


def test_a_run_stops_early_at_the_bandwidth_of_its_gpu(play):
    player = play()
    player.write(3.0, bandwidth=0.97)
    assert player.run.phase == Phase.CONFIRM
    assert "97%" in player.run.notes[0]


def test_a_kernel_that_cannot_be_reading_all_its_inputs_is_not_at_the_limit(play):
    player = play()
    player.write(3.0, bandwidth=4.0)
    assert player.run.phase == Phase.WRITE


@pytest.mark.parametrize("second_time", ["flaky", 1.0])
def test_a_winner_that_does_not_hold_gives_way_to_the_next_best(play, second_time):
    player = play(max_steps=2)
    good, lucky = player.write(2.0, "fuse_a"), player.write(5.0, "fuse_b")
    player.confirm(second_time)
    player.confirm(1.9)
    assert (player.run.status, player.run.result.kernel, player.run.result.speedup) == ("finished", good.kernel, 1.9)
    assert [row.child for row in Evidence.objects.all()] == [good.evaluation]
    assert f"Step {lucky.number}" in player.run.notes[0]


def test_a_run_says_that_its_winner_was_timed_on_a_busy_host(play):
    player, verdict = play(max_steps=1), passed(2.0)
    step = player.write(2.0)
    player.store(results.store_confirmation, step, replace(verdict, timing=replace(verdict.timing, disturbed=True)))
    assert "Other programs were busy" in player.run.notes[0]


def test_the_reference_is_kept_if_nothing_is_faster(play):
    player = play(max_steps=2)
    player.write(0.5), player.write(1.01)
    assert planning.next_to_confirm(player.run) is None
    player.confirm(1.0)
    assert (player.run.status, player.run.result.kernel) == (Status.FINISHED, None)
    namespace = {}
    exec(best_source(player.run), namespace)
    assert issubclass(namespace["ModelNew"], namespace["Model"])


def test_a_disqualified_kernel_is_neither_parent_nor_winner(play, reviewer):
    player = play(max_steps=3)
    honest, cheat = player.write(2.0), player.write(9.0)
    cheat.evaluation.disqualify(reviewer, "It caches.")
    player.write(0.5)
    assert player.run.best_step == planning.next_to_confirm(player.run) == honest


def test_a_run_continues_from_a_persons_kernel_even_if_that_is_slow(play, revision):
    player = play(incumbent=revision.add_kernel("class ModelNew:\n    mine = True\n"))
    first = player.judge(0.8)
    assert (first.writer, player.run.open_step.parent) == ("person", first)
    assert "mine = True" in player.run.open_step.prompt


def test_a_submission_is_confirmed_at_any_speed(revision, device):
    player = Player(Run.objects.submit(revision.add_kernel("class ModelNew: ..."), device))
    player.store(results.store_baseline, passed(1.0))
    player.judge(0.7)
    player.confirm(0.6)
    assert (player.run.status, player.run.result.speedup, player.run.result.confirmed) == (Status.FINISHED, 0.6, True)


def test_a_preflight_ends_with_the_baseline(revision, device):
    player = Player(Run.objects.preflight(revision, device))
    player.store(results.store_baseline, passed(1.0))
    assert (player.run.kind, player.run.status, player.run.result) == (Kind.PREFLIGHT, Status.FINISHED, None)


def test_an_agents_step_holds_no_worker_and_takes_one_reply(play):
    run = play(writer="agent", model="").run
    assert not Ticket.objects.exists()
    run.answer(run.awaited_step.number, reply("class ModelNew: ...") + "\0\ud800")
    assert run.ticket.queue == f"device:{run.device_id}"
    assert run.open_step.kernel.source == "class ModelNew: ...\n"
    with pytest.raises(RunError, match="not waiting"):
        run.answer(1, "Another.")


def test_in_flat_memory_evidence_goes_to_the_direction_of_the_strategy_that_was_applied(play):
    Strategy.objects.filter(slug="one_pass").update(prior=1.0)
    play(memory_mode="flat").write(2.0, "fuse_a")
    assert Evidence.objects.values_list("direction", "strategy__slug").get() == ("fusion", "fuse_a")


@pytest.mark.parametrize("name", ["Fuse_Rows", "_fuse_"])
def test_a_reply_can_name_an_imported_strategy_however_it_is_spelled(play, name):
    Strategy.objects.filter(slug="fuse_b").update(slug=name)
    assert slug(play().write(2.0, name)) == name


def test_strategies_that_refine_written_code_are_not_offered_for_a_reference(play):
    Strategy.objects.filter(slug="fuse_a").update(applies={"languages": ["cuda"]}, prior=1.0)
    Direction.objects.filter(slug="fusion").update(prior=1.0)
    player = play(language="cuda")
    assert slug(player.run.open_step) == "fuse_b"
    player.write(2.0, language=Language.CUDA)
    assert slug(player.run.open_step) == "fuse_a"


def test_a_loss_measured_from_a_win_that_did_not_hold_is_forgotten_with_it(play):
    player = play(max_steps=2)
    player.write(5.0), player.write(2.0)
    player.confirm(1.0)
    assert not Evidence.objects.exists()


def test_a_fault_of_the_host_while_confirming_costs_no_evidence(play):
    player = play(max_steps=1)
    step = player.write(2.0)
    player.store(results.store_confirmation, step, Verdict(Outcome.TASK_ERROR, "Out of memory."))
    assert Evidence.objects.get().child == step.evaluation


def test_a_disqualified_gain_draws_no_attention(play, reviewer):
    player = play()
    cheat = player.write(2.0)
    player.answer(reply(player.source()))
    cheat.evaluation.disqualify(reviewer, "It caches.")
    player.judge(3.0)
    assert [move["gain"] for move in player.run.open_step.terms["moves"]] == [0, 0]


def test_a_result_that_was_disqualified_is_neither_reported_nor_written(play, reviewer):
    player = play(max_steps=1)
    cheat = player.write(9.0)
    player.confirm(9.0)
    cheat.evaluation.disqualify(reviewer, "It caches.")
    run = Run.objects.get()
    report = RunReport.of(run)
    assert (report.speedup, report.speedup_vs_compile, best_source(run)) == (None, None, None)
    assert report.error == "Its kernel has been disqualified: It caches."


def test_a_reason_that_cannot_be_stored_as_it_is_does_not_stall_a_run(play, revision, device):
    player = play(max_steps=1)
    player.write(2.0)
    player.confirm("a\0b\ud800")
    refused = Player(Run.objects.start(revision, device))
    refused.store(results.store_baseline, Verdict(Outcome.TASK_ERROR, "a\0b\ud800"))
    assert (player.run.notes[0][-4:], refused.run.error) == ("a?b?", "a?b?")
