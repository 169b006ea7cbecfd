"""Bring the shipped library into the database. What a team has edited, retired or learned stays as it is."""

import hashlib
import tomllib
from pathlib import Path
from typing import Any, Literal

import msgspec
from msgspec import Struct

from apps.benchmarks.judge.verdict import Bottleneck
from apps.memory.content import Content, Gain, Prose, Refused, Share, Title, parse
from apps.memory.models import Direction, Event, Origin, Revision, State, Strategy, Transition
from apps.memory.models.review import curating
from apps.memory.situation import expected, fitting

LIBRARY = Path(__file__).parent / "library"
EXAMPLES = {"example.cu": "cuda", "example.cpp": "cpp", "example.py": "python"}


class Onward(Struct, forbid_unknown_fields=True):
    when: Prose
    why: Prose
    risk: Prose
    prior: Gain


class DirectionFile(Struct, forbid_unknown_fields=True):
    title: Title
    summary: Prose
    prior: Gain
    resource: Literal["bandwidth", "compute", "none"]
    fit: dict[Bottleneck, Share]
    next: dict[str, Onward]


def load(root: Path = LIBRARY) -> None:
    """Only files whose digest has changed are parsed."""
    with curating():
        directions = {path.parent.name: path for path in sorted(root.glob("*/direction.toml"))}
        _load_directions(directions)
        folders = [path.parent for path in sorted(root.glob("*/*/strategy.toml"))]
        _load_strategies({folder.name: folder for folder in folders if folder.parent.name in directions})


def read_strategy(folder: Path) -> Content:
    data = _toml(folder / "strategy.toml")
    for name, syntax in EXAMPLES.items():
        if (folder / name).exists():
            data |= {"example": (folder / name).read_text("utf-8"), "syntax": syntax}
    if (folder / "recipe.py").exists():
        data["recipe"] = (folder / "recipe.py").read_text("utf-8")
    try:
        return parse(data)
    except Refused as error:
        raise Refused(f"{folder}: {error}") from error


def _load_directions(paths: dict[str, Path]) -> None:
    digests = {slug: _digest([path]) for slug, path in paths.items()}
    known = dict(Direction.objects.values_list("slug", "shipped"))
    if digests.items() <= known.items():
        return
    files = {slug: _read_direction(path) for slug, path in paths.items()}
    rows = [
        Direction(slug, item.title, item.summary, item.prior, item.resource, item.fit, fitting(item.fit), digests[slug])
        for slug, item in files.items()
    ]
    fields = ["title", "summary", "prior", "resource", "fit", "shipped"]
    Direction.objects.bulk_create(rows, update_conflicts=True, unique_fields=["slug"], update_fields=fields)
    transitions = [
        Transition(source_id=source, target_id=target, **msgspec.structs.asdict(onward))
        for source, item in files.items()
        for target, onward in item.next.items()
        if target in files
    ]
    pair, fields = ["source", "target"], list(Onward.__struct_fields__)
    Transition.objects.bulk_create(transitions, update_conflicts=True, unique_fields=pair, update_fields=fields)
    for direction in Direction.objects.filter(slug__in=known):
        direction.relocate()


def _load_strategies(folders: dict[str, Path]) -> None:
    names = ["strategy.toml", "recipe.py", *EXAMPLES]
    digests = {slug: _digest([folder / name for name in names]) for slug, folder in folders.items()}
    known = dict(Strategy.objects.filter(slug__in=folders).values_list("slug", "shipped"))
    _create({slug: folder for slug, folder in folders.items() if slug not in known}, digests)
    for strategy in Strategy.objects.filter(slug__in=[slug for slug in known if known[slug] != digests[slug]]):
        _upgrade(strategy, folders[strategy.slug], digests[strategy.slug])
    for strategy in Strategy.objects.exclude(shipped="").exclude(slug__in=folders):
        strategy.shipped = ""
        strategy.save()
        if strategy.current and strategy.current.origin == Origin.LIBRARY:
            strategy.withdraw(None, "retired", "The library no longer ships it.")


def _create(folders: dict[str, Path], digests: dict[str, str]) -> None:
    contents = {slug: read_strategy(folder) for slug, folder in folders.items()}
    strategies = Strategy.objects.bulk_create(
        Strategy(
            slug=slug, direction_id=folders[slug].parent.name, vector=expected(item.applies), shipped=digests[slug]
        )
        for slug, item in contents.items()
    )
    revisions = Revision.objects.bulk_create(
        Revision(strategy=strategy, number=1, origin=Origin.LIBRARY, state=State.PROMOTED, **msgspec.to_builtins(item))
        for strategy, item in zip(strategies, contents.values(), strict=True)
    )
    for revision in revisions:
        revision.strategy.point_at(revision)
    served = ["current", "applies", "prior", "has_recipe"]
    Strategy.objects.bulk_create(strategies, update_conflicts=True, unique_fields=["id"], update_fields=served)
    Event.objects.bulk_create(Event(action="shipped", revision=revision) for revision in revisions)


def _upgrade(strategy: Strategy, folder: Path, digest: str) -> None:
    """The new wording takes over from an untouched one. Otherwise it waits for review, like anyone's edit."""
    content, shipped = read_strategy(folder), strategy.revisions.filter(origin=Origin.LIBRARY)
    strategy.shipped, strategy.direction_id = digest, folder.parent.name
    strategy.save()
    last = shipped.first()
    if last and strategy.retired and last.events.values_list("actor", "action").first() == (None, "retired"):
        last.log(None, "shipped", "The library ships it again.")
        strategy.serve(last)
    if last and last.content == content:
        return
    waiting = last if last and last.is_open else None
    if waiting:
        waiting.move(State.SUPERSEDED, None, "superseded")
    base = shipped.filter(state=State.PROMOTED).first()
    revision = Revision.objects.add(strategy, content, None, Origin.LIBRARY, base=base, replaces=waiting)
    if last and last == strategy.current:
        revision.move(State.PROMOTED, None, "shipped")
        strategy.serve(revision)


def _read_direction(path: Path) -> DirectionFile:
    try:
        item = msgspec.convert(_toml(path), DirectionFile)
    except msgspec.ValidationError as error:
        raise Refused(f"{path}: {error}") from error
    if missing := set(Bottleneck) - item.fit.keys():
        raise Refused(f"{path}: [fit] lacks {', '.join(sorted(missing))}")
    return item


def _toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text("utf-8"))
    except tomllib.TOMLDecodeError as error:
        raise Refused(f"{path}: {error}") from error


def _digest(paths: list[Path]) -> str:
    parts = [(*path.parts[-3:], path.read_bytes()) for path in paths if path.exists()]
    return hashlib.sha256(msgspec.msgpack.encode(parts)).hexdigest()
