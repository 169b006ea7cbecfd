from pathlib import Path

import pytest

from apps.benchmarks.judge.client import Judge

SLOW_FIRST = ("journey", "tests/hub/", "tests/export/", "tests/judge/")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """Whole files are dealt to the processes in this order. With the quick ones last, all end together."""

    def rank(item):
        file = item.nodeid.partition("::")[0]
        return next((index for index, part in enumerate(SLOW_FIRST) if part in file), len(SLOW_FIRST)), file

    items.sort(key=rank)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not Path("/dev/nvidiactl").exists():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session")
def judge(tmp_path_factory):
    with Judge(tmp_path_factory.mktemp("home")) as judge:
        yield judge


def _person(name, role, *teams):
    from apps.accounts.models import Role, User

    user = User.objects.create_user(name, f"{name}@example.org", "password", role=Role[role])
    user.teams.set(teams)
    return user


@pytest.fixture
def team(db):
    from apps.accounts.models import Team

    return Team.objects.create(name="Inference")


@pytest.fixture
def owner(team):
    return _person("owner", "ENGINEER", team)


@pytest.fixture
def teammate(team):
    return _person("teammate", "ENGINEER", team)


@pytest.fixture
def outsider(db):
    return _person("outsider", "ENGINEER")


@pytest.fixture
def viewer(db):
    return _person("viewer", "VIEWER")


@pytest.fixture
def reviewer(db):
    return _person("reviewer", "REVIEWER")
