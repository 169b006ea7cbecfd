import base64
import json

import pytest
from django.core.management import call_command
from django.test import Client

from apps.accounts.models import Team
from apps.benchmarks.models import Kernel, Task
from apps.optimizer.models import Run, Worker
from tests.memory.verdicts import TASK
from tests.web.world import bearer, kernel_of, measure

KERNEL = "class ModelNew: ...\n"


class Api:
    def __init__(self, user):
        self.client = Client(headers=bearer(user))

    def get(self, path, **query):
        return self.client.get(f"/api/v1/{path}/", query)

    def post(self, path, body=None, **fields):
        return self.client.post(f"/api/v1/{path}/", body or json.dumps(fields), "application/json")


@pytest.fixture
def api(owner, device):
    return Api(owner)


def test_the_schema_is_valid_and_complete(client, db, tmp_path):
    call_command("spectacular", validate=True, fail_on_warn=True, file=tmp_path / "schema.yaml")
    assert {"/api/v1/tasks/", "/api/v1/runs/", "/api/v1/strategies/"} <= set(client.get("/api/schema/").json()["paths"])


def test_a_task_and_its_run_can_be_sent_twice(api):
    tasks = [api.post("tasks", name="Norm", source=TASK.replace("\n", "\r\n")) for _ in range(2)]
    runs = [api.post("runs", task=tasks[0].json()["id"], idempotency_key="nightly", max_steps=3) for _ in range(2)]
    assert [response.status_code for response in tasks] == [201, 200]
    assert runs[0].json()["id"] == runs[1].json()["id"] == Run.objects.get().pk
    assert (Task.objects.get().revisions.get().source, Run.objects.get().max_steps) == (TASK, 3)


def test_a_run_can_be_cancelled_and_resumed_but_not_twice(api, revision):
    run = api.post("runs", task=revision.task_id).json()
    assert (run["status"], run["lacks_worker"]) == ("queued", True)
    assert api.post(f"runs/{run['id']}/cancel").json()["status"] == "cancelled"
    assert [api.post(f"runs/{run['id']}/resume").status_code for _ in range(2)] == [200, 409]


def test_an_agent_reads_a_prompt_and_answers_it(api, revision):
    run = Run.objects.get(pk=api.post("runs", task=revision.task_id, writer="agent").json()["id"])
    run.steps.create(number=1, writer="agent", prompt="Make it fast.")
    run.ticket.delete()
    number = api.get(f"runs/{run.pk}").json()["awaited_step"]
    assert api.get(f"runs/{run.pk}/steps/{number}").json()["prompt"] == "Make it fast."
    assert (
        api.post(f"runs/{run.pk}/answer", number=number, reply=f"```python\n{KERNEL}```").json()["awaited_step"] is None
    )


def test_a_submitted_kernel_is_queued_and_downloads_unchanged(api, revision):
    assert api.post("kernels", task=revision.task_id, source=KERNEL, idempotency_key="k").json()["kind"] == "submission"
    assert api.post("kernels", task=revision.task_id, source=KERNEL * 2, idempotency_key="k").status_code == 409
    assert api.get(f"kernels/{Kernel.objects.get().pk}/download").text == KERNEL


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"source": "def broken(:"}, "line 1"),
        ({"name": "a\0b"}, "Null characters"),
        ({"name": "\ud800"}, "not usable JSON"),
        ({"visibility": "team"}, "needs a team"),
        ({"precision": "fp4"}, "not a valid choice"),
    ],
)
def test_bad_input_is_refused_with_its_cause(api, fields, cause):
    response = api.post("tasks", **{"name": "Norm", "source": TASK} | fields)
    assert (response.status_code, cause in response.text, Task.objects.count()) == (400, True, 0)


def test_bodies_that_are_too_large_or_too_deep_are_refused(api):
    assert api.post("tasks", name="Norm", source="#" * 3_000_000).status_code == 413
    assert api.post("tasks", "[" * 100_000).status_code == 400


def test_a_task_cannot_be_given_to_a_team_of_others(api):
    assert "not in that team" in api.post("tasks", name="N", source=TASK, team=Team.objects.create(name="V").pk).text


def test_a_hidden_task_or_kernel_cannot_be_named_or_found_by_hash(revision, device, team, outsider):
    hidden = kernel_of(Task.objects.create(name="Hidden", team=team, visibility="team").revise(TASK))
    api = Api(outsider)
    assert "does not exist" in api.post("runs", task=hidden.revision.task_id).text
    assert "does not exist" in api.post("runs", task=revision.task_id, incumbent=hidden.pk).text
    assert "does not exist" in api.post("kernels", task=revision.task_id, source=KERNEL, parent=hidden.pk).text
    assert api.get("kernels", digest=hidden.digest).json()["results"] == []


def test_a_filtered_list_is_walked_to_its_end_while_rows_arrive(api):
    Task.objects.bulk_create(Task(name=str(number), suite="ab"[number % 2]) for number in range(10))
    page = api.get("tasks", suite="a", limit=2).json()
    names = [task["name"] for task in page["results"]]
    while page["next"]:
        Task.objects.create(name="late", suite="a")
        page = api.client.get(page["next"]).json()
        names += [task["name"] for task in page["results"]]
    assert names == ["8", "6", "4", "2", "0"]
    assert api.get("tasks", cursor=base64.b64encode(b"p=abc").decode()).status_code == 404


def test_a_reviewer_disqualifies_and_the_board_follows(revision, reviewer):
    slow, fast = (measure(kernel_of(revision), speedup) for speedup in (2, 50))
    api = Api(reviewer)
    assert api.post(f"evaluations/{fast.pk}/disqualify", reason="Cached.").json()["disqualified_by"] == "reviewer"
    board = api.get(f"boards/{revision.boards.get().pk}").json()
    assert [place["evaluation"]["id"] for place in board["ranking"]] == [board["record"]] == [slow.pk]


def test_strategies_are_listed_by_direction_and_read_in_full(api, library):
    assert {row["slug"] for row in api.get("strategies", direction="fusion").json()["results"]} == {"fuse_a", "fuse_b"}
    assert api.get("strategies/fuse_a").json()["steps"] == ["Do it."]


def test_strategies_stand_by_what_they_gained_in_the_tasks_that_one_may_see(client, world, outsider):
    def standings():
        return client.get("/api/v1/standings/strategy/", headers=bearer(outsider)).json()

    assert [(row["slug"], row["tries"], row["wins"]) for row in standings()] == [(world.strategy.slug, 2, 1)]
    world.task.visibility = "team"
    world.task.save()
    assert standings() == []


def test_queues_count_the_slots_online_and_the_work_that_waits(client, owner, revision, device):
    Run.objects.start(revision, device, author=owner)
    Worker.objects.create(host="writer", model="large", slots=4)
    assert client.get("/api/v1/queues/", headers=bearer(owner)).json() == [
        {"name": device.name, "device": device.pk, "slots": 0, "waiting": 1},
        {"name": "large", "device": None, "slots": 4, "waiting": 0},
    ]
