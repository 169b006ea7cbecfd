"""What the shipped files must hold beyond what the loader insists on."""

import tomllib
from collections import Counter

import pytest

from .examples import LIBRARY, PATHS, kind

DIRECTIONS = {path.parent.name: tomllib.loads(path.read_text()) for path in LIBRARY.glob("*/direction.toml")}
FOLDERS = sorted(path.parent for path in LIBRARY.glob("*/*/strategy.toml"))


def content(folder):
    from apps.memory.content import parse  # A bare GPU host collects this file, and has no msgspec.

    return parse(tomllib.loads((folder / "strategy.toml").read_text()))


def test_every_ordered_pair_of_directions_has_advice_of_its_own():
    assert len(DIRECTIONS) == 9
    assert all(direction["next"].keys() == DIRECTIONS.keys() for direction in DIRECTIONS.values())
    transitions = [transition for direction in DIRECTIONS.values() for transition in direction["next"].values()]
    for field in "when", "why", "risk":
        assert len({transition[field] for transition in transitions}) == 81


def test_slugs_and_titles_are_unique():
    assert len({folder.name for folder in FOLDERS}) == len(FOLDERS)
    assert len({content(folder).title for folder in FOLDERS}) == len(FOLDERS)


def test_every_direction_has_several_strategies_for_a_gpu_and_one_for_a_cpu():
    served = Counter(
        (folder.parent.name, device)
        for folder in FOLDERS
        for device in content(folder).applies.devices or ("cuda", "cpu")
    )
    assert all(served[slug, "cuda"] >= 5 and served[slug, "cpu"] >= 1 for slug in DIRECTIONS)


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_strategy_is_complete(folder):
    strategy = content(folder)
    assert folder.parent.name in DIRECTIONS
    assert strategy.pitfalls
    assert strategy.metric
    assert len(list(folder.glob("example.*"))) == 1 or (folder / "recipe.py").exists()


@pytest.mark.parametrize("slug", PATHS)
def test_example_is_short_and_offered_only_where_it_can_run(slug):
    path = PATHS[slug]
    assert 15 <= len(path.read_text().splitlines()) <= 50
    if device := {"cuda": "cuda", "triton": "cuda", "cpp": "cpu"}.get(kind(path)):
        assert content(path.parent).applies.devices == [device]
