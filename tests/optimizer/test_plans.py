import copy
import json

import pytest
from django.template.loader import render_to_string
from msgspec.structs import replace

from apps.benchmarks.judge.verdict import TensorInfo
from apps.optimizer import plans, replies, results
from apps.optimizer.models import Run, RunError, StepStatus, Ticket
from tests.memory.verdicts import CPU, GPU, passed
from tests.optimizer.conftest import Player
from tests.optimizer.llm_server import MODEL, reply

H100 = replace(GPU, shared_memory=232_448)
ATTENTION = passed(1.0, operators=("bmm", "_softmax"))
FACTS = replace(ATTENTION.facts, outputs=[TensorInfo([1000, 512], "float32")])
EXAMPLE = json.loads(replies.plan(render_to_string("prompts/plan.md")))
KERNEL = reply("class ModelNew: ...")


def changed(path, value):
    plan = copy.deepcopy(EXAMPLE)
    *way, last = path.split()
    place = plan["launches"][1]
    for key in way:
        place = place[int(key) if key.isdigit() else key]
    place[last] = value
    return json.dumps(plan)


def said(plan):
    return f"Strategy: fuse_b\nIdea: Keep the scores in registers.\n```json\n{plan}\n```\n"


GOOD, BAD = said(json.dumps(EXAMPLE)), said(changed("axes row tiles", 15))


@pytest.fixture
def attend(library, revision, device):
    def attend(**options):
        player = Player(Run.objects.start(revision, device, **{"model": MODEL, "recipes": False} | options))
        player.store(results.store_baseline, replace(ATTENTION, facts=FACTS))
        return player

    return attend


@pytest.mark.parametrize("device", [H100, CPU])
def test_the_plan_that_the_prompt_shows_passes(device):
    assert plans.faults(json.dumps(EXAMPLE), FACTS, device) == []


@pytest.mark.parametrize(
    ("path", "value", "fault"),
    [
        ("axes row tiles", 15, "take 16 tiles of 64, not 15"),
        ("axes row size", 1024, "has 512000 elements, but its shape covers 524288"),
        ("buffers h_tile shape", [2, "row", 1024], "262144 bytes of shared memory, and there are 232448"),
        ("buffers h_tile shape", ["depth"], "`depth`, which is no axis"),
        ("buffers sums bytes", 16, "256 registers a thread. Each of 128 threads can have 255"),
        ("buffers output0 space", "shared", "is in global memory"),
        ("threads", 2048, "1024 threads at most"),
        ("stages 0 writes", [], "`h_tile` is read before it is written"),
        ("stages 2 writes", [], "Nothing writes `output0`"),
        ("threads", "many", "cannot be read"),
    ],
)
def test_each_fault_of_a_plan_is_named(path, value, fault):
    assert fault in " ".join(plans.faults(changed(path, value), FACTS, H100))


def test_a_large_block_has_fewer_registers_for_each_thread():
    plan = changed("threads", 1024).replace('"column"], "bytes": 4}, "output0"', '"column", 9], "bytes": 4}, "output0"')
    assert "72 registers a thread. Each of 1024 threads can have 64" in plans.faults(plan, FACTS, H100)[0]


def test_shared_memory_does_not_outlast_its_launch():
    later = {"name": "next", "stages": [{"do": "use it", "reads": ["h_tile"]}]}
    plan = json.dumps({"launches": [*EXAMPLE["launches"], later]})
    assert plans.faults(plan, FACTS, H100) == ["next: `h_tile` is read before it is written."]


@pytest.mark.parametrize(
    ("operators", "planned"),
    [
        ({"_scaled_dot_product_flash_attention": 1}, True),
        ({"addmm": 2, "gelu": 1}, True),
        ({"addmm": 1, "gelu": 1}, False),
        ({"_softmax": 1}, False),
    ],
)
def test_only_multi_stage_tasks_are_planned(operators, planned):
    assert plans.is_multi_stage(replace(FACTS, operators=operators)) == planned


def test_an_llm_corrects_its_plan_and_then_codes_it_all_in_one_step(attend, server):
    server.script, player = [BAD, GOOD, KERNEL], attend()
    for _ in range(3):
        player.call_llm()
    first, second, third = server.prompts
    assert "Write no code yet" in first
    assert "not 15" in second.removeprefix(first)
    assert third.removeprefix(second).endswith("End with the whole file in one ```python block.")
    step = player.run.steps.get()
    assert (step.status, step.tokens, player.run.tokens) == (StepStatus.JUDGING, 360, 360)
    assert (step.strategy.strategy.slug, step.idea) == ("fuse_b", "Keep the scores in registers.")
    assert [(plan.prompt, plan.reply) for plan in step.plans.all()] == [(first, BAD), (second, GOOD)]


@pytest.mark.parametrize(("answers", "error"), [([BAD, BAD], "No plan passed"), ([GOOD, GOOD], "holds no code")])
def test_planning_cannot_go_on_for_ever(attend, answers, error):
    player = attend()
    for answer in answers:
        player.answer(answer)
    assert error in player.judge(None).reason


def test_no_code_is_asked_for_past_the_budget(attend):
    player = attend(max_tokens=100)
    player.answer(GOOD)
    assert (player.run.steps.get().status, player.run.phase) == (StepStatus.FAILED, "confirm")


def test_an_agent_may_have_its_plan_checked_first_without_a_worker(attend):
    run = attend(writer="agent", model="").run
    run.answer(1, GOOD)
    assert (run.awaited_step.label, Ticket.objects.exists()) == ("step1-2", False)
    assert "It passed its check" in run.awaited_step.prompt
    with pytest.raises(RunError, match="that plan already"):
        run.answer(1, GOOD)


def test_an_agents_plan_and_code_take_one_round_trip_and_the_repair_hears_of_the_plans_fault(attend):
    player = attend(writer="agent", model="")
    player.run.answer(1, BAD + KERNEL)
    player.judge("The last rows are wrong.")
    assert "A fault in its plan: scores: `row`" in player.run.awaited_step.prompt
    assert "# Plans" not in player.run.awaited_step.prompt
