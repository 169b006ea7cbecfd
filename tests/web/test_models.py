import pytest

from apps.accounts.models import Scope
from apps.benchmarks.models import Device, Task
from apps.optimizer import llm, tasks
from apps.optimizer.models import Charge, Draft, LanguageModel, Run, Ticket, Worker
from tests.hub import cast
from tests.optimizer.llm_server import KEY, MODEL, failure, reply
from tests.web.world import bearer, finished_run, kernel_of

ROW = {"name": "large", "base_url": "http://127.0.0.1:1/v1", "input_price": 1, "output_price": 2, "timeout": 60}


def send(client, user, path, body, method="post"):
    headers = bearer(user, Scope(user.role))
    return getattr(client, method)(f"/api/v1/{path}/", body, content_type="application/json", headers=headers)


def work_through(device):
    workers = Worker.objects.create(host="here", model=MODEL), Worker.objects.create(host="here", device=device)
    while Ticket.objects.exists():
        ticket = workers[0].claim() or workers[1].claim()
        tasks.advance(ticket.pk, ticket.attempt, "cpu")


def test_a_model_that_an_admin_adds_can_be_chosen_once_a_worker_serves_it(client, admin, revision, device):
    client.force_login(admin)
    client.post("/models/new/", ROW | {"key_variable": "KERNELHUB_KEY_LARGE", "options": '{"seed": 1}'})
    assert "no worker" in client.get("/models/").text
    Worker.objects.create(host="here", model=LanguageModel.objects.get(options={"seed": 1}).name)
    options = {"devices": device.pk, "writer": "llm:large", "max_steps": 1, "policy": "greedy", "candidates": 1}
    client.post(revision.get_absolute_url(), options)
    assert Run.objects.get().model == "large"


def test_options_that_cannot_be_stored_are_refused_and_shown_as_typed(client, admin):
    client.force_login(admin)
    for value in ('"\\ud800"', "9" * 5000, "[" * 5000, "[" * 600 + "]" * 600):
        page = client.post("/models/new/", ROW | {"options": f'{{"a": {value}}}'})
        assert (list(page.context["form"].errors), value.strip('"') in page.text) == (["options"], True)


@pytest.mark.parametrize(
    "wrong",
    [
        {"key_variable": KEY},
        {"key_variable": "DATABASE_URL"},
        {"base_url": f"https://user:{KEY}@127.0.0.1/v1"},
        {"base_url": f"https://127.0.0.1/v1?key={KEY}"},
        {"base_url": "http://127.0.0.1:port"},
        {"input_price": -1},
    ],
)
def test_a_key_in_the_wrong_place_is_neither_stored_nor_shown_again(client, admin, wrong):
    answer = send(client, admin, "models", ROW | wrong)
    assert (answer.status_code, list(answer.json())) == (400, list(wrong))
    client.force_login(admin)
    assert KEY not in client.post("/models/new/", ROW | wrong).text + answer.text
    assert not LanguageModel.objects.exists()


@pytest.mark.parametrize("options", [[1], [], {"n": 8}, {"stop": "\0"}])
def test_options_that_could_not_be_sent_are_refused(client, admin, options):
    assert list(send(client, admin, "models", ROW | {"options": options}).json()) == ["options"]


def test_an_admin_sets_a_budget_and_only_the_team_sees_its_spending(client, admin, team, owner, outsider):
    send(client, admin, f"teams/{team.pk}", {"monthly_budget": 50}, "patch")
    Charge.objects.create(team=team, dollars=2)
    seen = [send(client, user, "spending", {}, "get").json() for user in (owner, outsider)]
    assert seen == [[{"team": team.pk, "dollars": "2.000000", "monthly_budget": "50.00"}], []]


def test_a_draft_is_repaired_and_becomes_a_task_only_when_its_author_submits_it(
    client,
    owner,
    server,
    judge,
    monkeypatch,
):
    monkeypatch.setattr(tasks, "judge", lambda: judge)
    device = Device.objects.register(next(info for info in judge.devices if info.id == "cpu"))
    server.script = ["pass", reply(cast.TASK.rstrip())]
    client.force_login(owner)
    page = client.post("/tasks/drafts/new/", {"description": "Sort", "model": MODEL, "device": device.pk}).url
    work_through(device)
    draft = Draft.objects.get()
    assert (draft.status, draft.source, draft.tokens, Task.objects.exists()) == ("ready", cast.TASK, 240, False)
    assert f"/tasks/new/?draft={draft.pk}" in client.get(page).text
    assert "torch.randn(8192)" in client.get(f"/tasks/new/?draft={draft.pk}").text


def test_a_draft_shows_the_providers_error_to_its_author_alone(client, owner, outsider, device, server):
    server.script = [failure(401, f"Bad key {KEY}")]
    number = send(client, owner, "drafts", {"description": "Sort"}).json()["id"]
    work_through(device)
    draft = send(client, owner, f"drafts/{number}", {}, "get").json()
    assert (draft["status"], "Bad key [key]" in draft["error"]) == ("failed", True)
    client.force_login(outsider)
    assert client.get(f"/tasks/new/?draft={number}").status_code == 404


def test_a_draft_that_is_cancelled_while_it_waits_costs_nothing(client, owner, device, server):
    number = send(client, owner, "drafts", {"description": "Sort"}).json()["id"]
    assert send(client, owner, f"drafts/{number}/cancel", {}).json()["status"] == "cancelled"
    work_through(device)
    assert (server.requests, Ticket.objects.count()) == ([], 0)


def test_a_draft_that_is_cancelled_during_a_reply_keeps_it_and_goes_no_further(
    client, owner, device, server, monkeypatch
):
    draft, complete = Draft.objects.start(owner, "Sort", MODEL, device), llm.complete
    client.force_login(owner)
    server.script = [reply(cast.TASK.rstrip())]
    monkeypatch.setattr(
        llm, "complete", lambda *given: client.post(f"{draft.get_absolute_url()}cancel/") and complete(*given)
    )
    work_through(device)
    draft.refresh_from_db()
    assert (draft.status, draft.source, draft.tokens, Ticket.objects.count()) == ("cancelled", cast.TASK, 120, 0)


def test_drafting_with_no_llm_is_refused(client, owner, device):
    assert send(client, owner, "drafts", {"description": "Sort"}).json() == {"model": ["The models on offer: none."]}


def test_the_api_names_what_needs_attention_and_measures_old_boards_once(client, owner, revision, device):
    finished_run(revision, owner)
    waiting = Run.objects.start(revision, device, author=owner, writer="agent")
    waiting.steps.create(number=1, writer="agent")
    Device.objects.update(stack="newer")
    attention = send(client, owner, "attention", {}, "get").json()
    assert attention == {"no_worker": True, "awaited": [waiting.pk], "failed": 0, "proposals": 0, "outdated": 1}
    assert [len(send(client, owner, "boards/measure", {}).json()["runs"]) for _ in range(2)] == [1, 0]


def test_a_run_can_continue_from_any_kernel_of_its_task(client, owner, revision, device):
    kernel = kernel_of(revision)
    options = {"devices": device.pk, "writer": "agent:", "max_steps": 1, "policy": "greedy", "candidates": 1}
    client.force_login(owner)
    client.post(f"{revision.get_absolute_url()}?from={kernel.pk}", options)
    assert Run.objects.get().incumbent == kernel


def test_only_a_tasks_engineers_submit_its_incumbent(client, owner, outsider, revision, device):
    body = {"task": revision.task_id, "source": "class ModelNew: ...", "incumbent": True}
    assert [send(client, user, "kernels", body).status_code for user in (outsider, owner)] == [403, 201]
    revision.refresh_from_db()
    assert revision.incumbent.author == owner
