from types import SimpleNamespace

import pytest
from django.utils import timezone

from apps.benchmarks.models import Evaluation, Task
from apps.memory.models import Direction, Evidence
from apps.optimizer.models import Run, Step
from apps.optimizer.views import charts
from tests.memory.verdicts import TASK, passed
from tests.web.world import finished_run, kernel_of

HTMX = {"HX-Request": "true"}


@pytest.fixture
def run(client, revision, device, owner):
    client.force_login(owner)
    return Run.objects.start(revision, device, author=owner, writer="agent")


def test_a_poll_is_answered_with_nothing_until_the_run_changes_and_ends_with_it(client, run):
    url = f"/runs/{run.pk}/?seen={client.get(f'/runs/{run.pk}/').context['seen']}"
    assert client.get(url, headers=HTMX).status_code == 204
    run.steps.create(number=1, writer="recipe")
    fragment = client.get(url, headers=HTMX).text
    assert ("Step 1" in fragment, "hx-get" in fragment, "<html" in fragment) == (True, True, False)
    client.post(f"/runs/{run.pk}/cancel/")
    assert "hx-get" not in client.get(url, headers=HTMX).text


def test_one_poll_in_five_notices_that_a_running_run_has_a_worker_again(client, run, device, monkeypatch):
    Run.objects.filter(pk=run.pk).update(status="running")
    page = client.get(f"/runs/{run.pk}/")
    assert page.context["no_worker"]
    device.workers.create(host="here")
    answers = []
    for second in range(5):
        monkeypatch.setattr("apps.optimizer.views.runs.time", SimpleNamespace(time=lambda second=second: second))
        answers.append(client.get(f"/runs/{run.pk}/?seen={page.context['seen']}", headers=HTMX).status_code)
    assert sorted(answers) == [200, 204, 204, 204, 204]


def test_a_run_shows_its_place_in_the_queue(client, run, revision, device, owner):
    device.workers.create(host="here")
    assert "behind 1 other" in client.get(f"/runs/{Run.objects.start(revision, device, author=owner).pk}/").text


def test_a_person_can_answer_a_prompt_and_keeps_a_reply_that_came_too_late(client, run):
    step = run.steps.create(number=1, writer="agent", prompt="Make it fast.")
    run.ticket.delete()
    assert f"Run {run.pk}</a> waits for a reply" in client.get("/").text
    client.post(f"/runs/{run.pk}/steps/1/", {"reply": "```python\r\nclass ModelNew: ...\r\n```"})
    step.refresh_from_db()
    assert step.kernel.source.strip() == "class ModelNew: ..."
    late = client.post(f"/runs/{run.pk}/steps/1/", {"reply": "Second thoughts"}).text
    assert "not waiting for a reply" in late
    assert "Second thoughts" in late


def test_a_hint_is_added_to_the_run(client, run):
    client.post(f"/runs/{run.pk}/hint/", {"hint": "Rows are short."})
    assert Run.objects.get().hint == "Rows are short."


def test_the_headline_is_the_confirmed_figure_and_not_the_searchs(client, revision, owner):
    client.force_login(owner)
    assert "<dd>2.00×<small>confirmed" in client.get(f"/runs/{finished_run(revision, owner).pk}/").text


def test_a_run_whose_winner_was_disqualified_says_so(client, revision, owner, reviewer):
    run = finished_run(revision, owner)
    run.result.disqualify(reviewer, "It skips the tail.")
    client.force_login(owner)
    assert "It skips the tail." in client.get(f"/runs/{run.pk}/").text
    assert "2.00×" not in client.get("/runs/").text


def test_a_kernel_cannot_be_compared_with_one_that_is_hidden(client, revision, team, outsider):
    hidden = kernel_of(Task.objects.create(name="Hidden", team=team, visibility="team").revise(TASK))
    url = f"/kernels/{kernel_of(revision).pk}/compare/"
    client.force_login(outsider)
    assert [client.get(url, {"with": other.pk}).status_code for other in (kernel_of(revision), hidden)] == [200, 404]


def test_a_task_lists_solved_tasks_like_it_but_none_that_is_hidden(client, revision, device, team, outsider, library):
    for name, visibility in [("Open twin", "organization"), ("Hidden twin", "team")]:
        run = finished_run(Task.objects.create(name=name, team=team, visibility=visibility).revise(TASK), None)
        Evidence.objects.record(parent=run.baseline, child=run.result, direction=Direction.objects.first())
    Evaluation.objects.record(revision, None, device, passed(1.0))
    client.force_login(outsider)
    page = client.get(revision.get_absolute_url()).text
    assert ("Open twin" in page, "Hidden twin" in page) == (True, False)


def step(number, parent=None, speedup=None, gain=0.0):
    evaluation = Evaluation(speedup=speedup)
    return Step(
        pk=number, number=number, parent_id=parent, evaluation=evaluation, gain=gain, finished_at=timezone.now()
    )


def test_dead_ends_branch_off_the_line_that_the_search_followed():
    steps = [step(1), step(2), step(3, 1), step(4, 1), step(5, 4)]
    assert [(branch.step.number, branch.depth) for branch in charts.tree(steps)] == [
        (2, 1),
        (1, 0),
        (3, 1),
        (4, 0),
        (5, 0),
    ]


def test_the_curve_rises_only_with_real_gains_and_stays_between_its_ticks(revision, device):
    steps = [step(1, speedup=0.3), step(2, speedup=2, gain=0.7), step(3), step(4, speedup=2.01), step(5, None, 4, 0.7)]
    curve = charts.curve(steps, Evaluation.objects.record(revision, None, device, passed(1.0)))
    heights = {tick.speedup: tick.y for tick in curve.ticks}
    assert [point.kind for point in curve.points] == ["correct", "best", "failed", "correct", "best"]
    assert [y for _, y, _, end in curve.segments if y == end] == [heights[1], heights[2], heights[4]]
    assert {level.name: level.speedup for level in curve.levels} == {"eager": 1, "limit": 10}
    assert (min(heights), max(heights)) == (0.25, 16)


def test_a_bench_counts_the_newest_run_of_each_task_and_a_task_without_a_result_as_one(client, viewer, revision):
    other = Task.objects.create(name="Other").revise(TASK)
    runs = [finished_run(on, None) for on in (revision, other, other)]
    Run.objects.update(idempotency_key="bench-1")
    Run.objects.filter(pk=runs[2].pk).update(result=None, status="failed")
    client.force_login(viewer)
    assert f"/runs/{runs[2].pk}/bench/" in client.get("/runs/benches/").text
    ((_, figures),) = client.get(f"/runs/{runs[0].pk}/bench/").context["figures"]
    assert (figures.count, figures.geomean, figures.mean_steps) == pytest.approx((2, 2**0.5, 2))
