import pytest

from apps.benchmarks.models import Task, Visibility
from apps.memory.recipes.client import Region
from apps.optimizer import regions
from tests.memory.verdicts import TASK


@pytest.fixture
def cut(play, revision, team, monkeypatch):
    """Start a run that cuts one part from the team's open task. Gives that part's task."""
    revision.task.team = team
    revision.task.save()
    monkeypatch.setattr(regions.recipes, "regions", lambda *_: [Region(path="norm", source=TASK, share=0.9, calls=1)])

    def cut():
        player = play(regions=1)
        player.store(regions.perform(player.run, None, "cpu"))
        return player.run.parts.get().revision.task

    return cut


def show(task, visibility):
    task.visibility = visibility
    task.save()


def test_a_part_is_hidden_and_shown_with_its_model(cut, revision):
    part = cut()
    assert cut() == part
    for visibility in (Visibility.TEAM, Visibility.ORGANIZATION):
        show(revision.task, visibility)
        assert Task.objects.get(pk=part.pk).visibility == visibility


def test_a_part_that_its_team_hid_stays_hidden_and_out_of_open_runs(cut, revision):
    show(part := cut(), Visibility.TEAM)
    revision.task.name = "Renamed"
    revision.task.save()
    assert Task.objects.get(pk=part.pk).private
    assert not cut().private
