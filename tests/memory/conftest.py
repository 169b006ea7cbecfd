import itertools
from pathlib import Path

import pytest
from msgspec import structs

from apps.accounts.models import Role, User
from apps.benchmarks.models import Device, Evaluation, Task, Visibility
from apps.memory import library_loader
from apps.memory.advice import advise
from apps.memory.content import Content
from apps.memory.models import Direction, Evidence, Strategy
from apps.memory.situation import Situation
from tests.memory.verdicts import GPU, TASK, failed, passed

DIRECTIONS = {"fusion": "none", "memory_access": "bandwidth", "algorithm": "none"}
STRATEGIES = {"fusion": ["fuse_a", "fuse_b"], "memory_access": ["vectorize"], "algorithm": ["one_pass"]}


def write_strategy(root: Path, direction, slug, when="Always.", applies="", prior=0.1):
    folder = root / direction / slug
    folder.mkdir(parents=True, exist_ok=True)
    text = f'title = "{slug}"\nwhen = "{when}"\nsteps = ["Do it."]\nprior = {prior}\n[applies]\n{applies}\n'
    (folder / "strategy.toml").write_text(text)
    return folder


@pytest.fixture
def library(db, tmp_path):
    """A small library in which `fusion` leads by a little, and every transition is worth the same."""
    root = tmp_path / "library"
    onward = "".join(f'[next.{slug}]\nwhen = "w"\nwhy = "y"\nrisk = "r"\nprior = 0.0\n' for slug in DIRECTIONS)
    for rank, (slug, resource) in enumerate(DIRECTIONS.items()):
        for strategy in STRATEGIES[slug]:
            write_strategy(root, slug, strategy)
        head = f'title = "{slug}"\nsummary = "s"\nprior = {0.12 - rank / 100}\nresource = "{resource}"\n'
        fit = "[fit]\nbandwidth = 0.5\ncompute = 0.5\nlaunch = 0.5\nlatency = 0.5\n"
        (root / slug / "direction.toml").write_text(head + fit + onward)
    library_loader.load(root)
    return root


@pytest.fixture
def second_reviewer(db):
    return User.objects.create_user("second", "second@example.org", role=Role.REVIEWER)


@pytest.fixture
def task(owner):
    return Task.objects.create(name="Open task", author=owner)


@pytest.fixture
def private_task(owner, team):
    return Task.objects.create(name="Secret task", author=owner, team=team, visibility=Visibility.TEAM)


@pytest.fixture
def step(library, task):
    """Record one step from the reference to a kernel at this speedup, or to one rejected for this reason."""
    counter = itertools.count()

    def step(result, strategy="fuse_a", *, on=task, direction=None, previous=None, device=GPU, **particulars):
        revision, stored = on.revise(TASK), Device.objects.register(device)
        start = passed(1.0, device=device, **particulars)
        end = failed(result) if isinstance(result, str) else passed(result, device=device, **particulars)
        kernel = revision.add_kernel(f"class ModelNew:\n    attempt = {next(counter)}\n")
        used = Strategy.objects.filter(slug=strategy).first()
        return Evidence.objects.record(
            parent=Evaluation.objects.record(revision, None, stored, start),
            child=Evaluation.objects.record(revision, kernel, stored, structs.replace(end, device=device)),
            direction=Direction.objects.get(slug=direction or used.direction_id),
            revision=used and used.current,
            previous=previous,
        )

    return step


@pytest.fixture
def ask(library):
    def ask(history=(), *, verdict=None, **options):
        return advise(Situation.of(verdict or passed(1.0)), history, **options)

    return ask


def current(slug):
    return Strategy.objects.get(slug=slug).current


@pytest.fixture
def propose(library, owner):
    def propose(title="Keep rows in registers", *, author=owner, pitfalls=(), **options):
        content = Content(title, "When a row is short.", ["Load it once."], list(pitfalls), prior=0.9)
        return Strategy.objects.propose(Direction.objects.get(slug="fusion"), content, author=author, **options)

    return propose
