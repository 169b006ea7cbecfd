import json
import socket
import time

import pytest
from django.core import serializers

from apps.memory.models import State
from apps.optimizer import llm
from apps.optimizer.models import Phase, Status, StepStatus
from tests.optimizer.llm_server import KEY, MODEL, Response, completion, failure, reply

KERNEL = reply("class ModelNew: ...")
AT_ONCE = {"Retry-After": "0.01"}
STRATEGY = {"title": "Hoist the invariant", "when": "A loop recomputes it.", "steps": ["Move it out."]}


def test_a_request_holds_the_key_and_no_parameter_that_a_model_might_refuse(server):
    server.script = [completion("Answer", reasoning_content="Hmm")]
    assert llm.complete(llm.from_environment(), "Question") == llm.Completion("Answer", "Hmm", 100, 20)
    assert server.requests == [{"model": MODEL, "messages": [{"role": "user", "content": "Question"}]}]
    assert server.keys == [f"Bearer {KEY}"]


def test_configured_options_go_into_the_request(server, settings):
    settings.LLM_OPTIONS, server.script = {"reasoning_effort": "high"}, ["Answer"]
    llm.complete(llm.from_environment(), "Question")
    assert server.requests[0]["reasoning_effort"] == "high"


def test_missing_usage_is_estimated(server):
    server.script = [completion("y" * 40, usage=None)]
    answer = llm.complete(llm.from_environment(), "x" * 400)
    assert (answer.prompt_tokens, answer.completion_tokens) == (100, 10)


def test_a_rate_limit_is_waited_out(server):
    server.script = [failure(429, "Slow down.", headers=AT_ONCE), "Answer"]
    assert llm.complete(llm.from_environment(), "Question").text == "Answer"


@pytest.mark.parametrize("body", ["<html>Sign in</html>", "null", {"choices": []}, {"error": "Overloaded"}])
def test_an_answer_that_is_no_completion_is_shown(server, body):
    server.script = [Response(body)]
    with pytest.raises(llm.ProviderError, match="other than a reply") as caught:
        llm.complete(llm.from_environment(), "Question")
    assert (body if isinstance(body, str) else json.dumps(body)) in str(caught.value)


def test_a_server_that_is_down_is_named_as_the_cause(monkeypatch):
    monkeypatch.setattr(llm, "RETRIES", 0)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("OPENAI_BASE_URL", f"http://127.0.0.1:{closed.getsockname()[1]}/v1")
        with pytest.raises(llm.ProviderError, match="Connection refused"):
            llm.complete(llm.from_environment(), "Question")


def test_a_reply_may_come_in_parts(server):
    server.script = [completion([{"type": "thinking", "thinking": []}, *[{"type": "text", "text": "ab"}] * 2])]
    assert llm.complete(llm.from_environment(), "Question").text == "abab"


def test_a_stalled_server_is_given_up_on(server, settings, monkeypatch):
    monkeypatch.setattr(llm, "RETRIES", 0)
    settings.LLM_TIMEOUT, server.script = 0.1, [lambda prompt: time.sleep(1) or "Late"]
    with pytest.raises(llm.ProviderError, match="timed out"):
        llm.complete(llm.from_environment(), "Question")


@pytest.mark.parametrize("key", [f"{KEY}\nmore", f"{KEY}é"])
def test_a_key_that_cannot_be_sent_is_not_shown(server, monkeypatch, key):
    monkeypatch.setenv("OPENAI_API_KEY", key)
    with pytest.raises(llm.Refused, match="OPENAI_API_KEY") as caught:
        llm.complete(llm.from_environment(), "Question")
    assert KEY not in str(caught.value)


def test_a_reply_is_stored_before_the_device_is_asked_for(server, play):
    server.script, player = [KERNEL + "\0\ud800"], play()
    assert player.run.ticket.queue == f"llm:{MODEL}"
    player.call_llm()
    step = player.run.open_step
    assert (step.reply, step.status, step.evaluation) == (KERNEL + "??", StepStatus.JUDGING, None)
    assert (player.run.ticket.queue, player.run.tokens) == (f"device:{player.run.device_id}", 120)


def test_a_bad_key_ends_the_writing_with_the_providers_words_and_without_the_key(server, play):
    server.script, player = [failure(401, f"Incorrect API key provided: {KEY}")], play()
    player.call_llm()
    assert (player.run.phase, player.run.is_active) == (Phase.CONFIRM, True)
    assert "Incorrect API key provided" in player.run.notes[0]
    assert KEY not in serializers.serialize("json", [player.run, *player.run.steps.all()])


def test_a_failing_server_costs_three_steps_at_most(server, play):
    server.script, player = [failure(503, "Overloaded.", headers=AT_ONCE)] * 12, play()
    for _ in range(3):
        player.call_llm()
    assert [step.status for step in player.run.steps.all()] == [StepStatus.UNANSWERED] * 3
    assert player.run.phase == Phase.CONFIRM
    assert "Overloaded." in player.run.notes[0]


def test_a_full_context_is_asked_again_in_fewer_words(server, play):
    server.script, player = [failure(400, "This model's maximum context length is 4096 tokens."), KERNEL], play()
    player.call_llm()
    assert len(server.prompts[1]) < len(server.prompts[0])
    assert player.run.open_step.prompt == server.prompts[1]
    assert player.run.open_step.kernel


def test_a_reply_that_was_cut_off_says_so_in_the_next_prompt(server, play):
    server.script, player = [completion("```python\nclass ModelNew(", finish="length")], play()
    player.call_llm()
    assert player.judge(None).verdict == "rejected"
    assert "cut off at the model's limit" in player.run.open_step.prompt


def test_a_win_that_no_strategy_explains_becomes_a_proposal_without_code_to_run(server, play, owner):
    server.script, player = [f"```json\n{json.dumps(STRATEGY | {'recipe': 'import os'})}\n```"], play(max_steps=1)
    step = player.write(2.0, "new")
    player.confirm(2.0)
    player.call_llm()
    proposal = player.run.proposal
    assert f"+{step.kernel.source.splitlines()[1]}" in server.prompts[0]
    assert (proposal.title, proposal.state, proposal.recipe) == (STRATEGY["title"], State.PROPOSED, "")
    assert (proposal.author, proposal.cited.get().child) == (owner, step.evaluation)
    assert (player.run.status, player.run.tokens) == (Status.FINISHED, 240)


@pytest.mark.parametrize("gradients", [False, True])
def test_what_is_learned_with_gradients_is_proposed_for_such_tasks_alone(server, play, revision, gradients):
    server.script = [f"```json\n{json.dumps(STRATEGY)}\n```"]
    player = play(revision.task.revise(revision.source, gradients=gradients), max_steps=1)
    player.write(2.0, "new")
    player.confirm(2.0)
    player.call_llm()
    assert player.run.proposal.applies.get("gradients", False) is gradients


@pytest.mark.parametrize("answer", ["No idea.", '{"title": 3}', failure(400, "No.")])
def test_a_failed_distillation_leaves_the_result_standing(server, play, answer):
    server.script, player = [answer], play(max_steps=1)
    player.write(2.0, "new")
    player.confirm(2.0)
    player.call_llm()
    assert (player.run.status, player.run.result.speedup, player.run.proposal) == (Status.FINISHED, 2.0, None)
    assert "No strategy could be drawn" in player.run.notes[0]


@pytest.mark.parametrize(
    ("speedup", "named", "mode"), [(2.0, "fuse_a", "htam"), (1.08, "new", "htam"), (2.0, "new", "frozen")]
)
def test_nothing_is_distilled_from_an_explained_a_small_or_a_frozen_win(play, speedup, named, mode):
    player = play(max_steps=1, memory_mode=mode)
    player.write(speedup, named)
    player.confirm(speedup)
    assert player.run.status == Status.FINISHED


def test_an_option_that_the_server_refuses_is_left_out_and_named(server, play, settings):
    settings.LLM_OPTIONS = {"temperature": 0.2, "seed": 1}
    server.script, player = [failure(400, "Unsupported value: 'temperature' does not support 0.2."), KERNEL], play()
    player.call_llm()
    assert [sorted(request)[2:] for request in server.requests] == [["seed", "temperature"], ["seed"]]
    assert player.run.notes[0].endswith("left out: temperature.")


@pytest.mark.parametrize(
    ("complaint", "sent"),
    [
        (
            "'max_tokens' is not supported with this model. Use 'max_completion_tokens' instead.",
            "max_completion_tokens",
        ),
        ("Invalid max_tokens value, the valid range of max_tokens is [1, 8192]", "max_tokens"),
    ],
)
def test_a_limit_on_the_reply_is_renamed_or_lowered_but_never_dropped(server, settings, complaint, sent):
    settings.LLM_OPTIONS, server.script = {"max_tokens": 16384}, [failure(400, complaint), "Answer"]
    assert llm.complete(llm.from_environment(), "Question").dropped == ()
    limits = {name: server.requests[1][name] for name in llm.REPLY_LIMITS if name in server.requests[1]}
    assert limits == {sent: 8192 if sent == "max_tokens" else 16384}
