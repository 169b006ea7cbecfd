"""Winners that travel: into other tasks as recipes, back into their model, and together into one kernel."""

import pytest
from django.urls import reverse
from msgspec.structs import replace

from apps.benchmarks.judge.verdict import WorkloadResult
from apps.benchmarks.models import Device, Evaluation, Task, Visibility
from apps.memory.content import Refused
from apps.memory.models import Revision, Strategy
from apps.memory.recipes.client import Region
from apps.optimizer import applying, combining, planning, regions, results, work
from apps.optimizer.models import Phase, Run, Status, Ticket, Writer
from tests.memory.verdicts import CPU, TASK, passed
from tests.optimizer.conftest import Player
from tests.optimizer.llm_server import reply

MIXER = """\
import torch
from torch import nn


class Mixer(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.mix = nn.Parameter(torch.randn(width, width) / width**0.5)

    def forward(self, x):
        return (x[:, :, None] * self.mix).sum(1)


def get_inputs():
    return [torch.randn(64, 256)]

"""
SMALL = f"{MIXER}\nclass Model(Mixer):\n    def __init__(self):\n        super().__init__(256)\n"
LARGE = f"""{MIXER}
class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = Mixer(256), Mixer(256)

    def forward(self, tokens):
        return self.second(self.first(tokens).tanh()) + tokens
"""
WINNER = """\
import torch


class ModelNew(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(256, 256) / 16)

    def forward(self, x):
        return x @ self.weight
"""


@pytest.fixture
def cpu(library):
    return Device.objects.register(CPU)


@pytest.fixture
def winner(cpu, owner, team):
    task = Task.objects.create(name="Mixer", author=owner, team=team, visibility=Visibility.TEAM)
    kernel = task.revise(SMALL).add_kernel(WINNER)
    Evaluation.objects.record(kernel.revision, kernel, cpu, passed(9.0, device=CPU, operators=["sum"]), confirmed=True)
    return kernel


def started(cpu, source=LARGE, task=None, **options):
    run = Run.objects.start((task or Task.objects.create(name="Large")).revise(source), cpu, model="", **options)
    (player := Player(run)).store(results.store_baseline, passed(1.0, device=CPU, operators=["sum"]))
    return player


def work_until(phase, player, judge):
    while player.run.phase != phase and Ticket.objects.filter(run=player.run).exists():
        player.store(work.perform(player.run, judge, "cpu"))


def test_a_promoted_winner_speeds_up_another_task_with_no_tokens(client, judge, winner, cpu, owner, reviewer):
    def offered():
        return list(applying.open_recipes(started(cpu).run, None, []))

    client.force_login(owner)
    page = client.post(reverse("memory:winner", args=[winner.pk]), {"title": "Mix by a product", "direction": "fusion"})
    proposal = Revision.objects.get(kernel=winner)
    assert (page.url, proposal.team, offered()) == (proposal.get_absolute_url(), winner.revision.task.team, [])
    client.post(page.url, {"action": "release"})
    client.force_login(reviewer)
    client.post(page.url, {"action": "promote"})
    work_until(Phase.CONFIRM, player := started(cpu), judge)
    (step,) = player.run.steps.all()
    assert (step.strategy, step.verdict, step.reason, player.run.tokens) == (proposal, "correct", "", 0)
    assert (step.kernel.source.count(".on("), planning.next_to_confirm(player.run)) == (2, step)


def test_a_teams_winner_serves_only_that_team(winner, cpu, owner, team, reviewer):
    reviewer.teams.add(team)
    (proposal := Strategy.objects.propose_winner(winner, owner)).promote(reviewer)
    private = Task.objects.create(name="Ours", team=team, visibility=Visibility.TEAM)
    assert list(applying.open_recipes(started(cpu, task=private).run, None, [])) == [proposal.strategy]
    assert not applying.open_recipes(started(cpu).run, None, [])


def test_the_api_proposes_a_winner_once(client, winner, owner, outsider):
    def post(user, **data):
        client.force_login(user)
        return client.post(reverse("api:kernel-propose", args=[winner.pk]), data, content_type="application/json")

    assert [post(outsider).status_code, post(owner, direction="none").status_code] == [404, 400]
    assert post(owner, direction="algorithm").json()["page"] == Revision.objects.get(kernel=winner).get_absolute_url()
    assert (post(owner).status_code, "already" in post(owner).json()["detail"]) == (409, True)


@pytest.mark.parametrize("spoil", [{"confirmed": False}, {"disqualified_at": "2026-01-01T00:00Z"}])
def test_only_a_standing_confirmed_win_can_be_proposed(winner, owner, spoil):
    winner.evaluations.update(**spoil)
    with pytest.raises(Refused, match="confirmed faster"):
        Strategy.objects.propose_winner(winner, owner)


def test_alike_parts_of_a_model_are_optimized_once_and_the_whole_is_judged(judge, cpu):
    work_until(Phase.RECIPES, whole := started(cpu, regions=4, recipes=False, max_tokens=1000), judge)
    (run,) = whole.run.parts.all()
    assert (run.revision.task.name, run.max_tokens, whole.run.phase) == ("Large: first", 500, Phase.REGIONS)
    Run.objects.filter(pk=run.pk).update(model="scripted", max_steps=1)
    (part := Player(run)).store(results.store_baseline, passed(1.0, device=CPU))
    part.answer(reply(WINNER))
    part.judge(9.0, device=CPU)
    assert not Ticket.objects.filter(run=whole.run)
    part.confirm(9.0)
    part.store(lambda run: setattr(run, "phase", Phase.DONE))
    work_until(Phase.CONFIRM, whole, judge)
    (step,) = whole.run.steps.all()
    assert (step.part, step.verdict, step.reason, step.kernel.source.count(".on(")) == (run, "correct", "", 2)
    assert (whole.run.tokens, step.evaluation.revision) == (120, whole.run.revision)


@pytest.fixture
def cut(cpu, team):
    def cut(task):
        player = started(cpu, TASK, task, regions=2)
        player.store(regions._start_parts, [Region(name, f"{TASK}# {name}", 0.3, 1) for name in "abc"])
        return player.run

    return cut


def test_parts_are_cancelled_and_resumed_with_their_whole(cut):
    (run := cut(None)).cancel()
    assert ({part.status for part in run.parts.all()}, Ticket.objects.count()) == ({Status.CANCELLED}, 0)
    run.resume()
    assert {ticket.run for ticket in Ticket.objects.all()} == set(run.parts.all())
    first, second = run.parts.all()
    first.cancel()
    assert not Ticket.objects.filter(run=run)
    second.cancel()
    assert Ticket.objects.get().run == run


def test_parts_keep_their_tasks_and_are_seen_by_whoever_sees_the_model(cut, team, outsider):
    task = cut(None).revision.task
    cut(task)
    assert Task.objects.visible_to(outsider).count() == 3
    task.team, task.visibility = team, Visibility.TEAM
    task.save()
    assert not Task.objects.visible_to(outsider)


def at_workloads(overall, *speedups):
    verdicts = [passed(speedup) for speedup in speedups]
    workloads = [
        WorkloadResult({"n": n}, 1 / len(speedups), v.speedup, None, None, v.facts, [], v.timing, v.profile)
        for n, v in enumerate(verdicts)
    ]
    return replace(passed(overall), workloads=workloads)


@pytest.mark.parametrize(
    ("second", "setting"),
    [
        ((1.0, 3.0, 0.5), "n=0: step 1; n=1: step 2; n=2: the reference"),
        ((1.0, 2.02, 0.99), "n=0: step 1; n=1: step 1; n=2: step 2"),
    ],
)
def test_a_run_ends_by_combining_the_kernels_that_win_beyond_noise(library, revision, device, second, setting):
    player = Player(Run.objects.start(revision, device, model="scripted", recipes=False, max_steps=2))
    player.store(results.store_baseline, at_workloads(1.0, 1, 1, 1))
    for verdict in (at_workloads(2.0, 4.0, 2.0, 0.9), at_workloads(1.1, *second)):
        player.answer(reply(player.source()))
        player.store(lambda run, verdict=verdict: results.store_verdict(run, run.open_step, verdict))
    first, _, step = player.run.steps.all()
    assert (step.writer, step.parent, step.setting) == (Writer.COMBINE, first, setting)
    assert combining.choices(player.run)[0] == first.kernel.source
    player.apply(2.5)
    assert (player.run.phase, planning.next_to_confirm(player.run)) == (Phase.CONFIRM, step)
