import csv
import io
import math
from importlib import import_module

import pytest
from django.apps import apps
from msgspec.structs import replace

from apps.benchmarks.judge.verdict import ProbeResult
from apps.benchmarks.models import Board, Device, Evaluation, Task
from apps.memory.models import Evidence, Strategy
from apps.memory.winners import win_of
from apps.optimizer.models import Run
from tests.memory.verdicts import CPU, GPU, TASK, failed
from tests.web.world import finished_run, kernel_of, measure

UPGRADED = replace(GPU, stack="torch 3")


def ranking(revision):
    return [(place.rank, place.evaluation.speedup) for place in revision.boards.get().ranking()]


def table(response):
    return list(csv.DictReader(io.StringIO(response.text)))


def test_only_confirmed_measurements_are_ranked(revision):
    measure(kernel_of(revision), 9, confirmed=False)
    assert not Board.objects.exists()
    measure(kernel_of(revision), 2)
    assert ranking(revision) == [(1, 2)]


def test_a_verdict_is_stored_whatever_the_kernel_made_it_say(client, revision, device, owner):
    verdict = replace(failed("a\0b\ud800"), probes=[ProbeResult("huge", math.nan, math.inf, 1e-4)])
    stored = Evaluation.objects.record(revision, kernel_of(revision), device, verdict)
    client.force_login(owner)
    assert "a?b?" in client.get(stored.get_absolute_url()).text
    assert client.get(f"/api/v1/evaluations/{stored.pk}/").json()["details"]["probes"][0]["kernel_error"] >= 1e299


def test_kernels_within_noise_tie_and_the_earlier_keeps_the_record(revision, owner, teammate):
    for speedup, author in [(2.0, owner), (2.05, teammate), (1.5, teammate)]:
        measure(kernel_of(revision, author), speedup)
    board = revision.boards.get()
    assert ranking(revision) == [(1, 2.0), (1, 2.05), (3, 1.5)]
    assert (board.holder, board.speedup, board.entries) == (owner, 2.0, 3)


def test_ties_do_not_chain_down_the_board(revision):
    for speedup in (2.12, 2.06, 2.0):
        measure(kernel_of(revision), speedup)
    assert [rank for rank, _ in ranking(revision)] == [1, 1, 3]


def test_measuring_again_replaces_a_lucky_result(revision):
    kernel = kernel_of(revision)
    measure(kernel, 3)
    measure(kernel, 2)
    assert ranking(revision) == [(1, 2)]


def test_a_timing_from_a_busy_host_takes_no_record_from_a_quiet_one(client, revision, owner):
    for speedup, disturbed in [(3.3, True), (2.0, False), (2.01, True), (1.5, False)]:
        measure(kernel_of(revision), speedup, disturbed=disturbed)
    board = revision.boards.get()
    assert ranking(revision) == [(1, 2.0), (2, 1.5), (3, 3.3), (4, 2.01)]
    assert (board.speedup, [entry.speedup for entry in board.history()]) == (2.0, [2.0])
    client.force_login(owner)
    page, rows = client.get(board.get_absolute_url()).text, table(client.get(f"{board.get_absolute_url()}?format=csv"))
    assert (page.count(">busy host<"), "Measure again" in page) == (2, True)
    assert [row["disturbed"] for row in rows] == ["False", "False", "True", "True"]


def test_a_timing_from_a_busy_host_stands_until_its_kernel_has_a_quiet_one(client, revision, owner):
    kernel, standing = kernel_of(revision), []
    for speedup, disturbed in [(0.7, True), (3.3, True), (2.4, False), (0.7, True), (3.3, True)]:
        measure(kernel, speedup, disturbed=disturbed)
        standing.append(revision.boards.get().speedup)
    assert standing == [0.7, 3.3, 2.4, 2.4, 2.4]
    assert win_of(kernel).speedup == 2.4
    client.force_login(owner)
    assert client.get(f"/kernels/{kernel.pk}/compare/").context["evaluations"][1].speedup == 2.4


def test_a_record_from_a_busy_host_is_marked_everywhere_and_counts_in_no_standings(client, revision, owner):
    entry = measure(kernel := kernel_of(revision, owner), 9, disturbed=True)
    client.force_login(owner)
    pages = ["/", "/leaderboards/", "/tasks/", revision.get_absolute_url(), kernel.get_absolute_url()]
    assert [url for url in pages if ">busy host<" not in client.get(url).text] == []
    assert table(client.get("/leaderboards/?format=csv"))[0]["disturbed"] == "True"
    board = client.get(f"/api/v1/boards/{entry.record_of.pk}/").json()
    assert (board["disturbed"], board["ranking"][0]["evaluation"]["disturbed"]) == (True, True)
    assert client.get("/api/v1/standings/person/").json() == []
    measure(kernel, 2)
    assert [row["best"] for row in client.get("/api/v1/standings/person/").json()] == [2]


def test_an_upgrade_marks_a_stored_record_from_a_busy_host_and_offers_to_measure_again(client, revision, owner):
    kernel = kernel_of(revision)
    _, busy = measure(kernel, 2, device=CPU), measure(kernel, 3.3, device=CPU, disturbed=True)
    Evaluation.objects.update(disturbed=False)
    Board.objects.update(record=busy, speedup=3.3)
    import_module("apps.benchmarks.migrations.0004_disturbed").mark(apps, None)
    assert (Evaluation.objects.get(disturbed=True), (board := Board.objects.get()).disturbed) == (busy, True)
    client.force_login(owner)
    assert "Measure again" in client.get(board.get_absolute_url()).text


def test_the_history_holds_each_result_that_beat_the_record(revision):
    for speedup in (1.5, 1.2, 1.52, 3):
        measure(kernel_of(revision), speedup)
    assert [entry.speedup for entry in revision.boards.get().history()] == [3, 1.5]


def test_each_device_and_stack_has_its_own_board(revision):
    kernel = kernel_of(revision)
    for speedup, device in [(2, GPU), (3, CPU), (4, UPGRADED)]:
        measure(kernel, speedup, device=device)
    assert sorted((board.speedup, board.stale) for board in Board.objects.all()) == [(2, True), (3, False), (4, False)]


def test_a_disqualified_kernel_leaves_every_board_and_stays_out_until_reinstated(client, revision, reviewer):
    measure(kernel_of(revision), 2)
    cheat = kernel_of(revision)
    entry, _ = measure(cheat, 50), measure(cheat, 40, device=CPU)
    client.force_login(reviewer)
    client.post(entry.get_absolute_url(), {"reason": "It skips the tail."})
    measure(cheat, 60)
    assert list(Board.objects.order_by("id").values_list("speedup", flat=True)) == [2, None]
    assert "It skips the tail." in client.get(Board.objects.order_by("id")[0].get_absolute_url()).text
    client.post(f"/evaluations/{entry.pk}/reinstate/")
    assert list(Board.objects.order_by("id").values_list("speedup", flat=True)) == [60, 40]


def test_disqualifying_needs_a_reason(client, revision, reviewer):
    entry = measure(kernel_of(revision), 2)
    client.force_login(reviewer)
    assert client.post(entry.get_absolute_url(), {"reason": "  "}).context["form"].errors
    assert ranking(revision) == [(1, 2)]


def test_the_hub_withdrawing_one_measurement_leaves_the_kernels_others(revision):
    kernel = kernel_of(revision)
    measure(kernel, 3, device=CPU, confirmed=False).disqualify(None, "It did not build as an extension.")
    measure(kernel, 2)
    assert ranking(revision) == [(1, 2)]


def test_after_an_upgrade_old_results_are_marked_and_one_click_queues_each_kernel_once(client, revision, owner):
    kernels = [measure(kernel_of(revision), speedup).kernel for speedup in (2, 3)]
    Device.objects.register(UPGRADED)
    client.force_login(owner)
    assert "old stack" in client.get("/leaderboards/").text
    client.post("/leaderboards/measure/")
    client.post(f"/leaderboards/{Board.objects.get().pk}/measure/")
    assert [run.incumbent for run in Run.objects.all()] == kernels
    measure(kernels[0], 2.5, device=UPGRADED)
    assert not Board.objects.outdated().exists()


def test_standings_average_one_device_at_one_precision(client, owner):
    for speedup, device, precision in [
        (2, GPU, "standard"),
        (8, GPU, "standard"),
        (9, CPU, "standard"),
        (9, GPU, "relaxed"),
    ]:
        revision = Task.objects.create(name="Task", suite="Norms").revise(TASK, precision=precision)
        measure(kernel_of(revision), speedup, device=device)
    client.force_login(owner)
    (row,) = table(client.get("/leaderboards/by/suite/?format=csv"))
    assert (row["name"], row["records"], float(row["geomean"])) == ("Norms", "2", pytest.approx(4))


def test_a_record_counts_for_its_author_or_else_for_whoever_started_the_run(client, revision, owner, teammate):
    finished_run(revision, owner)
    measure(kernel_of(Task.objects.create(name="Other").revise(TASK), teammate), 3)
    client.force_login(owner)
    rows = client.get("/api/v1/standings/person/").json()
    assert [(row["name"], row["best"]) for row in rows] == [("teammate", 3), ("owner", 2)]


def test_measuring_a_record_again_takes_no_credit_for_it(client, revision, owner, teammate):
    kernel = finished_run(revision, owner).result.kernel
    again = measure(kernel, 3, device=UPGRADED)
    Run.objects.submit(kernel, again.device, author=teammate, result=again)
    client.force_login(owner)
    assert [(row["name"], row["best"]) for row in client.get("/api/v1/standings/person/").json()] == [("owner", 3)]


def test_strategies_rank_by_what_they_gained_on_tasks_that_one_may_see(client, library, team, outsider):
    trials = [("fuse_a", "organization"), ("fuse_b", "organization"), ("fuse_b", "organization")]
    for slug, visibility in [*trials, ("fuse_a", "team"), ("vectorize", "team")]:
        run = finished_run(Task.objects.create(name="Task", team=team, visibility=visibility).revise(TASK), None)
        used = Strategy.objects.get(slug=slug)
        Evidence.objects.record(parent=run.baseline, child=run.result, direction=used.direction, revision=used.current)
    client.force_login(outsider)
    rows = table(client.get("/leaderboards/strategies/?format=csv"))
    assert [(row["slug"], row["wins"], round(float(row["mean"]), 6)) for row in rows] == [
        ("fuse_b", "2", 2),
        ("fuse_a", "1", 2),
    ]
    assert "/memory/strategies/fuse_b/" in client.get("/leaderboards/strategies/").text


def test_models_are_compared_by_speedup_per_dollar(client, owner):
    for model, cost in [("coder", 0.25), ("coder", 0.75), ("", 0)]:
        run = finished_run(Task.objects.create(name="Task").revise(TASK), owner)
        Run.objects.filter(pk=run.pk).update(model=model, cost=cost)
    client.force_login(owner)
    rows = client.get("/api/v1/standings/model/").json()
    assert [(row["name"], row["records"], row["speedup_per_dollar"]) for row in rows] == [
        ("coder", 2, 4),
        ("", 1, None),
    ]


@pytest.mark.parametrize("name", ["=1+1", "+1", "-1", "@SUM(A1)", "\t=1", " =1"])
def test_a_formula_in_a_csv_cell_stays_text(client, revision, owner, name):
    Task.objects.update(name=name, suite=name)
    owner.username = name
    owner.save()
    measure(kernel_of(revision, owner), 2)
    client.force_login(owner)
    cells = {
        "/leaderboards/": "task",
        "/leaderboards/by/suite/": "name",
        Board.objects.get().get_absolute_url(): "author",
    }
    for url, column in cells.items():
        assert table(client.get(url, {"format": "csv"}))[0][column] == f"'{name}"
