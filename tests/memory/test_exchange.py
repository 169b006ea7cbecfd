import json

import msgspec
import pytest

from apps.memory import exchange
from apps.memory.content import Refused
from apps.memory.models import Annotation, Origin, Revision
from tests.hub.process import run
from tests.memory.conftest import current


@pytest.fixture
def document(library):
    return msgspec.to_builtins(exchange.export())


def bring_in(document, encoding="utf-8"):
    return exchange.propose(exchange.read(json.dumps(document).encode(encoding)))


def test_an_export_holds_only_what_is_promoted_for_everyone(propose, team, owner, reviewer):
    reviewer.teams.add(team)
    propose("Unreviewed")
    propose("Private", team=team).promote(reviewer)
    for text in ("Waiting.", "Promoted."):
        note = Annotation.objects.write(current("fuse_a"), owner, text, guidance=True)
    note.promote(reviewer)
    exported = [(entry.slug, entry.guidance) for entry in exchange.export().strategies]
    assert exported == [("fuse_a", ["Promoted."]), ("fuse_b", []), ("one_pass", []), ("vectorize", [])]


def test_imported_entries_arrive_as_proposals_once(document, ask):
    before, (changed, new, *_) = ask().terms, document["strategies"]
    changed["content"]["when"] = "Elsewhere."
    new.update(slug="theirs", guidance=["Do so."], content=new["content"] | {"title": "Theirs", "recipe": "x = 1"})
    document["transitions"][0]["risk"] = "Spills."
    assert bring_in(document, "utf-8-sig").proposed == 4
    proposals = {(item.strategy.slug, item.origin, item.base) for item in Revision.objects.open()}
    assert proposals == {("fuse_a", Origin.IMPORT, current("fuse_a")), ("theirs", Origin.IMPORT, None)}
    assert {note.text for note in Annotation.objects.open()} == {"Do so.", "Spills."}
    assert ask().terms == before
    assert bring_in(document, "utf-16").proposed == 0


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda entry: entry.update(direction="magic"), "no such direction or transition: magic"),
        (lambda entry: entry["content"].update(prior=float("nan")), r"strategies\[3\].content.prior"),
        (lambda entry: entry["content"].update(when="a\0b"), "NUL"),
        (lambda entry: entry["content"].update(when="\ud800"), "surrogate"),
        (lambda entry: entry.update(guidance=["a\0b"]), "NUL"),
        (lambda entry: entry.pop("content"), "missing required field `content`"),
    ],
)
def test_one_faulty_entry_is_named_and_nothing_is_imported(document, spoil, reason):
    document["strategies"][0]["content"]["when"] = "Elsewhere."
    spoil(document["strategies"][3])
    with pytest.raises(Refused, match=reason):
        bring_in(document)
    assert not Revision.objects.open()


def test_the_commands_move_memory_through_a_file(tmp_path):
    home, file = tmp_path / "home", tmp_path / "memory.json"
    assert run(home, "memory", "export", file).returncode == 0
    document = json.loads(file.read_text())
    assert (len(document["directions"]), len(document["transitions"])) == (9, 81)
    document["strategies"][0]["content"]["when"] = "Elsewhere."
    file.write_text(json.dumps(document))
    result = json.loads(run(home, "memory", "import", file, "--json").stdout)
    assert result == {"proposed": 1, "known": len(document["strategies"]) - 1}
    file.write_text("{")
    refused = run(home, "memory", "import", file)
    assert (refused.returncode, "not an export of memory" in refused.stderr) == (2, True)
