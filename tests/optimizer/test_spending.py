import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from decimal import Decimal

import pytest
from django.core import serializers
from django.db import connection

from apps.accounts.models import Team
from apps.optimizer import calls, llm
from apps.optimizer.models import Charge, LanguageModel, Phase
from apps.optimizer.models.charges import OverBudget, payer
from tests.optimizer.llm_server import KEY, MODEL, LlmServer, failure, reply

KERNEL = reply("class ModelNew: ...")
OTHER_KEY = "sk-other-71c0e5d2a9"
HOUR = timedelta(hours=1)


@pytest.fixture
def budget(team, settings, monkeypatch):
    """A dollar a month. A request can cost $0.40, and the scripted ones cost $0.02."""
    monkeypatch.setattr(calls, "WAIT_SECONDS", 0)
    settings.LLM_PRICE, settings.LLM_OPTIONS, team.monthly_budget = (0, 1000), {"max_tokens": 400}, 1
    team.save()
    return team


def test_a_team_is_charged_what_a_reply_cost_and_stops_where_the_next_might_not_fit(budget, server, play):
    Charge.objects.create(team=budget, dollars=Decimal("0.59"))
    server.script, first, second = [KERNEL], play(), play()
    first.call_llm(), second.call_llm()
    assert (Charge.objects.total(), len(server.requests), second.run.phase) == (Decimal("0.61"), 1, Phase.CONFIRM)
    assert "$0.39 left of its $1.00 for this month, and the next request could cost $0.40" in second.run.notes[0]


def test_last_months_spending_does_not_count(budget, server, play):
    Charge.objects.create(team=budget, dollars=5, created_at=budget.created_at.replace(day=1) - 24 * HOUR)
    server.script = [KERNEL]
    play().call_llm()
    assert len(server.requests) == 1


def test_a_run_waits_for_the_requests_that_hold_the_rest_of_the_budget(budget, server, play):
    held, player = Charge.objects.reserve(budget, "another run", Decimal("0.9"), HOUR), play()
    server.script = [KERNEL]
    player.call_llm()
    assert (server.requests, player.run.notes) == ([], [])
    held.settle(Decimal("0.1"))
    player.call_llm()
    assert player.run.open_step.kernel


def test_a_request_whose_worker_died_stays_charged(budget):
    Charge.objects.reserve(budget, "run 1", Decimal("0.6"), HOUR)
    with pytest.raises(OverBudget):
        Charge.objects.reserve(budget, "run 1", Decimal("0.6"), HOUR)


def test_a_refused_request_costs_nothing(budget, server, play):
    server.script = [failure(401, "No.")]
    play().call_llm()
    assert (len(server.requests), Charge.objects.total()) == (1, 0)


def test_a_request_that_timed_out_stays_charged(budget, server, play, settings, monkeypatch):
    monkeypatch.setattr(llm, "RETRIES", 0)
    settings.LLM_TIMEOUT, server.script = 0.05, [lambda prompt: time.sleep(1) or KERNEL]
    play().call_llm()
    assert Charge.objects.filter(open_until=None).total() == Decimal("0.4")


def test_a_request_that_timed_out_counts_against_a_runs_own_budget(server, play, settings, monkeypatch):
    monkeypatch.setattr(llm, "RETRIES", 0)
    settings.LLM_PRICE, settings.LLM_OPTIONS = (0, 10), {"max_tokens": 1000}
    settings.LLM_TIMEOUT, server.script = 0.05, [lambda prompt: time.sleep(1) or KERNEL]
    (player := play(max_cost=Decimal("0.005"))).call_llm()
    assert (player.run.cost, player.run.phase, player.run.lost_its_writer) == (Decimal("0.01"), Phase.CONFIRM, False)


def test_under_a_budget_every_reply_has_a_limit_and_a_price(budget, server, play, settings):
    settings.LLM_PRICE, settings.LLM_OPTIONS, server.script = (1, 1), {}, [KERNEL]
    play().call_llm()
    settings.LLM_PRICE, unpriced = None, play()
    unpriced.call_llm()
    assert [request["max_tokens"] for request in server.requests] == [llm.USUAL_REPLY_TOKENS]
    assert "KERNELHUB_LLM_PRICE" in unpriced.run.notes[0]


@pytest.mark.django_db(transaction=True)
def test_requests_at_the_same_moment_cannot_overdraw_a_budget(budget):
    def reserve(number):
        try:
            return Charge.objects.reserve(budget, f"run {number}", Decimal("0.3"), HOUR)
        finally:
            connection.close()

    with ThreadPoolExecutor(12) as pool:
        assert sum(map(bool, pool.map(reserve, range(12)))) == 3


def test_a_task_of_no_team_or_of_another_is_paid_for_by_the_authors(team, owner, outsider):
    other, second = Team.objects.create(name="Audio"), Team.objects.create(name="Ads")
    owner.teams.add(second)
    assert [payer(owner, owners) for owners in (None, other, second)] == [team, team, second]
    assert [payer(outsider, None), payer(outsider, other), payer(None, other)] == [None, other, other]


@pytest.fixture
def second(db, monkeypatch):
    monkeypatch.setenv("KERNELHUB_KEY_SECOND", OTHER_KEY)
    with LlmServer() as second:
        monkeypatch.setenv("KERNELHUB_KEY_SECOND_URL", second.environment["OPENAI_BASE_URL"] + "/")
        second.row = LanguageModel.objects.create(
            name="second",
            model="vendor/large",
            base_url=second.environment["OPENAI_BASE_URL"],
            key_variable="KERNELHUB_KEY_SECOND",
            input_price=100,
            output_price=1000,
        )
        yield second


def test_a_run_uses_its_models_server_key_and_prices_and_stores_no_key(server, second, play):
    second.script, player = [f"{OTHER_KEY}\n{KERNEL}"], play(model="second")
    player.call_llm()
    assert (server.requests, second.requests[0]["model"], second.keys) == ([], "vendor/large", [f"Bearer {OTHER_KEY}"])
    assert player.run.cost == Charge.objects.total() == Decimal("0.03")
    assert OTHER_KEY not in serializers.serialize("json", [second.row, player.run, *player.run.steps.all()])


def test_a_model_without_a_key_is_not_sent_the_environments(server, second, play):
    LanguageModel.objects.update(key_variable="")
    second.script = [KERNEL]
    play(model="second").call_llm()
    assert KEY not in second.keys[0]


def test_a_key_goes_to_no_address_but_the_one_that_its_host_gave(server, second, play):
    LanguageModel.objects.update(base_url=server.environment["OPENAI_BASE_URL"])
    player = play(model="second")
    player.call_llm()
    assert (server.requests, LanguageModel.objects.served_here()) == ([], [])
    assert "KERNELHUB_KEY_SECOND_URL" in player.run.notes[0]


def test_the_headers_of_the_environments_server_go_to_no_other(server, second, play, monkeypatch):
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "Authorization: Bearer of-the-gateway")
    second.script, server.script = [KERNEL], [KERNEL]
    play(model="second").call_llm(), play().call_llm()
    assert (second.keys, server.keys) == ([f"Bearer {OTHER_KEY}"], ["Bearer of-the-gateway"])


def test_a_host_serves_only_the_models_whose_key_it_has(second, monkeypatch):
    assert LanguageModel.objects.served_here() == ["second"]
    monkeypatch.delenv("KERNELHUB_KEY_SECOND")
    assert LanguageModel.objects.served_here() == []


def test_no_row_redirects_the_environments_model(server, second, play):
    LanguageModel.objects.update(name=MODEL)
    server.script = [KERNEL]
    play().call_llm()
    assert (len(server.requests), second.requests) == (1, [])


def test_a_run_whose_model_was_removed_says_so(second, play):
    player = play(model="second")
    second.row.delete()
    player.call_llm()
    assert "no longer configured" in player.run.notes[0]


def test_a_prompt_is_cut_to_a_known_context_before_it_is_sent(second, play):
    LanguageModel.objects.update(context=1024)
    second.script, player = [KERNEL], play(model="second")
    whole = player.run.open_step.prompt
    player.call_llm()
    assert [len(prompt) < len(whole) for prompt in second.prompts] == [True]
