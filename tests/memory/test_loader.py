import shutil

import pytest
from msgspec.structs import replace

from apps.memory import library_loader
from apps.memory.content import Refused
from apps.memory.models import Direction, Event, Revision, State, Strategy, Transition
from tests.memory.conftest import current, write_strategy


def upgrade(library, **changes):
    write_strategy(library, "fusion", "fuse_a", **changes)
    library_loader.load(library)


def test_the_shipped_library_loads_whole(db):
    library_loader.load()
    assert (Direction.objects.count(), Transition.objects.count()) == (9, 81)
    assert Strategy.objects.promoted().count() == len(list(library_loader.LIBRARY.glob("*/*/strategy.toml"))) >= 60


def test_loading_again_writes_nothing(library, django_assert_max_num_queries):
    with django_assert_max_num_queries(6) as queries:
        library_loader.load(library)
    assert not [query for query in queries if query["sql"].startswith(("INSERT", "UPDATE"))]


def test_an_upgrade_replaces_untouched_text_and_keeps_evidence(library, step):
    step(2.0)
    vector = list(current("fuse_a").strategy.vector)
    upgrade(library, when="Newer.")
    assert (current("fuse_a").when, current("fuse_a").number) == ("Newer.", 2)
    assert current("fuse_a").strategy.evidence.count() == 1
    assert list(current("fuse_a").strategy.vector) == vector


def test_an_upgrade_of_an_edited_strategy_waits_for_review_and_combines_with_the_edit(library, owner, reviewer):
    current("fuse_a").edit(owner, replace(current("fuse_a").content, title="Ours")).promote(reviewer)
    upgrade(library, when="Newer.")
    upgrade(library, when="Newest.")
    assert (current("fuse_a").title, current("fuse_a").when) == ("Ours", "Always.")
    shipped = Revision.objects.open().get()
    with pytest.raises(Refused, match="has changed since"):
        shipped.promote(reviewer)
    shipped.edit(owner, shipped.content).promote(reviewer)
    assert (current("fuse_a").title, current("fuse_a").when) == ("Ours", "Newest.")


def test_an_upgrade_does_not_undo_a_retirement_or_a_roll_back(library, reviewer):
    first = current("fuse_a")
    upgrade(library, when="Newer.")
    first.restore(reviewer)
    upgrade(library, when="Newest.")
    assert current("fuse_a") == first
    first.strategy.retire(reviewer)
    upgrade(library, when="Latest.")
    assert current("fuse_a") is None


def test_a_strategy_that_is_no_longer_shipped_is_retired_unless_it_was_edited(library, owner, reviewer):
    current("fuse_b").edit(owner, replace(current("fuse_b").content, title="Ours")).promote(reviewer)
    for slug in ("fuse_a", "fuse_b"):
        shutil.rmtree(library / "fusion" / slug)
    library_loader.load(library)
    assert current("fuse_a") is None
    assert Event.objects.first().action == "retired"
    assert current("fuse_b").state == State.PROMOTED
    upgrade(library, when="Back again.")
    assert current("fuse_a").when == "Back again."


def test_a_changed_direction_is_updated_in_place(library):
    path, before = library / "fusion/direction.toml", list(Transition.objects.values_list("pk"))
    path.write_text(path.read_text().replace('why = "y"', 'why = "Because."'))
    library_loader.load(library)
    assert Transition.objects.get(source="fusion", target="algorithm").why == "Because."
    assert list(Transition.objects.values_list("pk")) == before


def test_examples_and_recipes_are_stored_in_the_revision(library):
    (library / "fusion/fuse_a/example.cu").write_text("__global__ void k() {}\n")
    (library / "fusion/fuse_a/recipe.py").write_text("x = 1\n")
    library_loader.load(library)
    assert (current("fuse_a").syntax, current("fuse_a").recipe) == ("cuda", "x = 1\n")
    assert Strategy.objects.get(has_recipe=True).slug == "fuse_a"


def test_a_faulty_file_is_named(library):
    with pytest.raises(Refused, match=r"fuse_a.*applies\.devices"):
        upgrade(library, applies='devices = ["tpu"]')
