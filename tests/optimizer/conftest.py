import itertools

import pytest

from apps.benchmarks.models import Device, Task
from apps.memory import library_loader
from apps.memory.models import Strategy
from apps.optimizer import llm, planning, results, tasks
from apps.optimizer.models import Run, Ticket, Worker
from tests.memory.conftest import library, write_strategy  # noqa: F401
from tests.memory.verdicts import GPU, TASK, failed, passed
from tests.optimizer.llm_server import MODEL, LlmServer, reply

RECIPES = ["recipe_a", "recipe_b", "recipe_c"]


class Player:
    """Feeds a run results, to test what the loop makes of them. A number is a speedup; text, a reason."""

    numbers = itertools.count()

    def __init__(self, run):
        self.run = run

    def store(self, function, *arguments):
        with self.run.locked():
            Ticket.objects.filter(run=self.run).delete()
            function(self.run, *arguments)
            planning.plan(self.run)
            if self.run.is_active:
                self.run.enqueue()

    def source(self):
        return f"class ModelNew:\n    attempt = {next(self.numbers)}\n"

    def answer(self, text):
        completion = llm.Completion(text, "", 100, 20, cost=llm.from_environment().cost(100, 20))
        self.store(lambda run: results.store_reply(run, run.open_step, completion))

    def judge(self, outcome, **particulars):
        self.store(lambda run: results.store_verdict(run, run.open_step, _verdict(outcome, **particulars)))
        return self.run.steps.exclude(finished_at=None).last()

    def write(self, outcome, strategy=None, **particulars):
        self.answer(reply(self.source(), strategy))
        return self.judge(outcome, **particulars)

    def match(self, *slugs):
        assert self.run.matches is None
        self.store(results.store_matches, list(Strategy.objects.filter(slug__in=slugs).values_list("pk", flat=True)))

    def apply(self, outcome):
        self.run.open_step.take(self.source())
        return self.judge(outcome)

    def confirm(self, outcome):
        self.store(results.store_confirmation, planning.next_to_confirm(self.run), _verdict(outcome))

    def call_llm(self):
        worker = Worker.objects.create(host="here", model=self.run.model)
        ticket = worker.claim()
        tasks.advance(ticket.pk, ticket.attempt, "")
        self.run.refresh_from_db()


def _verdict(outcome, **particulars):
    if outcome is None:
        return None
    return failed(outcome) if isinstance(outcome, str) else passed(outcome, **particulars)


@pytest.fixture
def device(db):
    return Device.objects.register(GPU)


@pytest.fixture
def revision(owner):
    return Task.objects.create(name="Norm", author=owner).revise(TASK)


@pytest.fixture
def recipes(library):  # noqa: F811
    for slug in RECIPES:
        (write_strategy(library, "fusion", slug) / "recipe.py").write_text(f"# {slug}\n")
    library_loader.load(library)


@pytest.fixture
def play(library, revision, device, owner):  # noqa: F811
    def play(on=revision, **options):
        player = Player(Run.objects.start(on, device, **{"author": owner, "model": MODEL, "recipes": False} | options))
        player.store(results.store_baseline, passed(1.0))
        return player

    return play


@pytest.fixture
def server(monkeypatch, settings):
    settings.LLM_MODEL = MODEL
    with LlmServer() as server:
        for name, value in server.environment.items():
            monkeypatch.setenv(name, value)
        yield server
