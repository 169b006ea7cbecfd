import json
import math

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext

from apps.benchmarks.judge.verdict import Bottleneck, KernelTime, Language
from apps.benchmarks.models import Visibility
from apps.memory import library_loader
from apps.memory.models import Annotation, Evidence, Strategy
from tests.memory.conftest import current, write_strategy
from tests.memory.verdicts import CPU, OLDER_GPU, passed


def slugs(advice):
    return [revision.strategy.slug for revision in advice.strategies]


def terms_of(advice, slug):
    return next(terms for terms in advice.terms["directions"] if terms["slug"] == slug)


def test_with_no_evidence_the_priors_choose(ask):
    advice = ask()
    assert (advice.direction.slug, slugs(advice), advice.transition) == ("fusion", ["fuse_a", "fuse_b"], None)
    assert json.loads(json.dumps(advice.terms))["chosen"] == "fusion"


def test_a_win_lifts_its_direction_and_its_strategy(ask, step):
    step(2.0, "fuse_b")
    assert slugs(ask()) == ["fuse_b", "fuse_a"]
    assert terms_of(ask(), "fusion")["value"] == pytest.approx((3 * 0.12 + math.log(2)) / 4)
    for _ in range(3):
        step(2.7, "one_pass")
    assert slugs(ask()) == ["one_pass"]


def test_what_worked_after_a_direction_is_advised_after_it(ask, step):
    for _ in range(3):
        step(2.0, "one_pass", previous="fusion")
        step(2.0, "vectorize", previous="algorithm")
    assert ask([("fusion", 0.2)]).direction.slug == "algorithm"
    assert ask([("algorithm", 0.2)]).direction.slug == "memory_access"
    assert str(ask([("fusion", 0.2)]).transition) == "fusion → algorithm"
    assert ask([("fusion", 0.2)], mode="frozen").direction.slug == "algorithm"
    assert ask([("fusion", 0.2)], mode="no-history").terms == ask(mode="no-history").terms


def test_flat_memory_ranks_strategies_across_directions_and_none_says_nothing(ask, step):
    step(2.0, "one_pass")
    assert slugs(ask(mode="flat")) == ["one_pass", "fuse_a", "fuse_b"]
    assert ask(mode="none") is None


def test_evidence_from_another_device_or_dtype_counts_for_less(ask, step):
    step(2.0, "fuse_a")
    step(2.0, "vectorize", device=OLDER_GPU)
    step(2.0, "one_pass", dtype="float16")
    weights = [terms_of(ask(), slug)["evidence"] for slug in ("fusion", "memory_access", "algorithm")]
    assert weights == pytest.approx([1, 0.5, 0.5 * math.exp(-2 * 0.25**2)])


def test_a_saturated_resource_masks_its_direction_but_not_a_matching_recipe(ask, step):
    saturated, vectorize = passed(1.0, bandwidth=0.8), Strategy.objects.get(slug="vectorize").pk
    step(2.7, "vectorize")
    assert ask().direction.slug == "memory_access"
    assert terms_of(ask(verdict=saturated), "memory_access")["masked"] == "bandwidth is saturated"
    assert ask(verdict=saturated).direction.slug != "memory_access"
    assert slugs(ask(verdict=saturated, among=[vectorize])) == ["vectorize"]


def test_strategies_already_tried_are_left_out_until_nothing_is_left(ask):
    ids = dict(Strategy.objects.values_list("slug", "pk"))
    assert slugs(ask(tried=[ids["fuse_a"]])) == ["fuse_b"]
    assert slugs(ask(tried=[ids["fuse_a"], ids["fuse_b"]])) == ["vectorize"]
    assert ask(tried=ids.values()) is None
    assert ask(among=[]) is None


OWN = {"kernels": [KernelTime("k", 1.0, 1, True, registers=128, spill_bytes=16)]}


@pytest.mark.parametrize(
    ("predicate", "holds", "fails"),
    [
        ('devices = ["cpu"]', {"device": CPU}, {}),
        ('operators = ["matmul", "scan"]', {"operators": ["addmm", "relu"]}, {"operators": []}),
        ('operators = ["matmul"]\nalongside = ["scan"]', {"operators": ["mm", "cumsum"]}, {"operators": ["mm"]}),
        ('dtypes = ["float16"]', {"dtype": "float16"}, {}),
        ('bottlenecks = ["launch"]', {"bottleneck": Bottleneck.LAUNCH}, {}),
        ('languages = ["triton"]', {"language": Language.TRITON}, {}),
        ('languages = ["cuda"]', {"language": Language.EXTENSION}, {"language": Language.CPP}),
        ("min_architecture = 90", {}, {"device": OLDER_GPU}),
        ("min_architecture = 80", {}, {"device": CPU}),
        ("min_launches = 10", {"launches": 10}, {"launches": 9}),
        ("min_registers = 96", OWN, {}),
        ("spills = true", OWN, {}),
        ("max_bandwidth_share = 0.5", {"bandwidth": 0.5}, {"bandwidth": 0.6}),
    ],
)
def test_a_strategy_is_advised_only_where_its_predicate_holds(library, ask, predicate, holds, fails):
    write_strategy(library, "fusion", "picky", applies=predicate)
    library_loader.load(library)
    assert "picky" in slugs(ask(verdict=passed(1.0, **holds)))
    assert "picky" not in slugs(ask(verdict=passed(1.0, **fails)))


QUESTIONS = [([], "htam"), ([("fusion", 0.3)], "htam"), ([], "flat"), ([], "no-history")]


@pytest.mark.parametrize("side", ["child", "parent"])
def test_disqualifying_an_evaluation_removes_its_effect_on_every_score(ask, step, reviewer, side):
    step(1.3, "fuse_b")
    step(1.2, "one_pass", previous="fusion")
    before = [ask(history, mode=mode).terms for history, mode in QUESTIONS]
    cheat = step(9.0, "fuse_a", previous="fusion", launches=9)
    assert all(ask(history, mode=mode).terms != old for (history, mode), old in zip(QUESTIONS, before, strict=True))
    getattr(cheat, side).disqualify(reviewer, "It caches its output.")
    assert [ask(history, mode=mode).terms for history, mode in QUESTIONS] == before
    late = Evidence.objects.record(parent=cheat.parent, child=cheat.child, direction=cheat.direction)
    assert late.withdrawn
    assert ask().terms == before[0]
    getattr(cheat, side).reinstate()
    assert ask().terms["outcomes"] == 4


def test_forgotten_evidence_leaves_no_trace(ask, step):
    before = ask().terms
    Evidence.objects.filter(pk=step(2.7).pk).forget()
    assert ask().terms == before


def test_a_team_only_task_moves_no_score_outside_its_team(ask, step, private_task, team):
    before = ask().terms
    step(2.7, "one_pass", on=private_task)
    assert ask().terms == before
    assert slugs(ask(team=team)) == ["one_pass"]


def test_a_task_made_team_only_takes_its_evidence_with_it(ask, step, task, team):
    before = ask().terms
    step(2.7, "fuse_b")
    task.team, task.visibility = team, Visibility.TEAM
    task.save()
    assert ask().terms == before


def test_guidance_comes_with_every_strategy_on_offer_and_the_leading_ones_goes_first(ask, owner, second_reviewer):
    for slug in ("fuse_a", "vectorize"):
        Annotation.objects.write(current(slug), owner, "Mind it.", guidance=True).promote(second_reviewer)
    assert ask().guidance == ["On fuse_a: Mind it."]
    assert ask(others=9).guidance == ["On fuse_a: Mind it.", "On vectorize: Mind it."]


def test_no_plan_looks_for_strategies_in_the_approximate_index(ask):
    with CaptureQueriesContext(connection) as queries:
        ask(others=9)
    searches = [query["sql"] for query in queries if '"memory_strategy"."vector" <->' in query["sql"]]
    with connection.cursor() as cursor:
        cursor.execute("SET LOCAL enable_sort = off")  # Stale statistics have the same effect.
        plans = [str(cursor.execute(f"EXPLAIN {sql}").fetchall()) for sql in searches]
    assert ["strategy_vector" in plan for plan in plans] == [False, False]
