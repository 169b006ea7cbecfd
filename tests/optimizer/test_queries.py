"""What the hub adds to a step is mostly its queries."""

from django.db import connection
from django.test.utils import CaptureQueriesContext

from apps.optimizer import tasks
from apps.optimizer.models import Worker
from tests.memory.verdicts import passed
from tests.optimizer.llm_server import MODEL, reply


def test_a_step_takes_few_queries_however_long_its_run(server, play, device, monkeypatch):
    player, counts = play(max_steps=9), []
    workers = Worker.objects.create(host="here", model=MODEL), Worker.objects.create(host="here", device=device)
    player.write(2.0)
    monkeypatch.setattr(tasks.judge(), "evaluate", lambda job: passed(2.0))
    for _ in range(6):
        server.script = [reply(player.source(), "new")]
        with CaptureQueriesContext(connection) as queries:
            for worker in workers:
                ticket = worker.claim()
                tasks.advance(ticket.pk, ticket.attempt, "")
        counts.append(sum("SAVEPOINT" not in query["sql"] for query in queries))
    assert player.run.steps.correct().count() == 7
    assert counts[1] == counts[-1] <= 66
