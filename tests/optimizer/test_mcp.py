import asyncio

import httpx2
import pytest
from mcp import Client
from mcp.client.streamable_http import streamable_http_client

from apps.accounts.models import Scope
from apps.benchmarks.models import Device, Task, Visibility
from apps.memory.models import Revision, State
from apps.optimizer import tasks
from apps.optimizer.models import Worker
from tests.hub import cast
from tests.memory.verdicts import TASK
from tests.optimizer.llm_server import reply
from tests.web.world import bearer


class Agent:
    """The official client, with a session for each call: Django's ORM cannot be used inside an event loop."""

    def __init__(self, url, headers):
        self.url, self.headers = f"{url}/mcp", headers

    def session(self, action):
        async def connected():
            async with (
                httpx2.AsyncClient(headers=self.headers, timeout=120) as http,
                Client(streamable_http_client(self.url, http_client=http)) as client,
            ):
                return await action(client)

        return asyncio.run(connected())

    def tools(self):
        return {tool.name for tool in self.session(lambda client: client.list_tools()).tools}

    def result(self, tool, **arguments):
        return self.session(lambda client: client.call_tool(tool, arguments))

    def call(self, tool, **arguments):
        result = self.result(tool, **arguments)
        assert not result.is_error, result.content
        return result.structured_content


def test_the_official_client_drives_a_run_to_a_judged_kernel(live_server, library, owner, judge, monkeypatch):
    monkeypatch.setattr(tasks, "judge", lambda: judge)
    worker = Worker.objects.create(host="here", device=Device.objects.register(judge.devices[-1]), local_id="cpu")
    agent = Agent(live_server.url, bearer(owner))

    def work():
        for ticket in iter(worker.claim, None):
            tasks.advance(ticket.pk, ticket.attempt, "cpu")
        return agent.call("get_run", id=run["id"])

    task = agent.call("submit_task", name="Sort", source=cast.TASK)
    run = agent.call("start_run", task=task["id"], writer="agent", recipes=False)
    assert cast.TASK.strip() in work()["prompt"]
    agent.call("answer_step", run=run["id"], number=1, reply=reply(cast.GOOD))
    step = next(step for step in work()["steps"] if step["number"] == 1)
    assert agent.call("get_evaluation", id=step["evaluation"])["verdict"] == "correct"
    assert agent.call("get_kernel", id=step["kernel"])["source"] == cast.GOOD
    assert "not waiting" in agent.result("answer_step", run=run["id"], number=1, reply="Again.").content[0].text
    assert agent.call("cancel_run", id=run["id"])["status"] == "cancelled"
    assert agent.call("submit_kernel", task=task["id"], source=cast.SLOW)["kind"] == "submission"

    words = {"title": "Sort less often", "when": "A sort repeats.", "steps": ["Sort once."]}
    agent.call("propose_strategy", kernel=step["kernel"], direction="algorithm", **words)
    assert Revision.objects.get(title=words["title"]).state == State.PROPOSED
    assert agent.call("search_memory", text="one_pass")["strategies"][0]["slug"] == "one_pass"
    assert words["title"] not in str(agent.call("search_memory", text=words["title"]))


def test_tools_keep_to_the_tokens_scope_and_to_what_its_owner_may_see(live_server, play, team, owner, outsider):
    private = Task.objects.create(name="Private", team=team, visibility=Visibility.TEAM).revise(TASK)
    step = play(private).write(2.0)
    stranger, reader = Agent(live_server.url, bearer(outsider)), Agent(live_server.url, bearer(owner, Scope.READ))
    words = {"direction": "fusion", "title": "Stolen", "when": "Always.", "steps": ["Copy."]}
    assert stranger.result("get_run", id=step.run_id).is_error
    assert stranger.result("get_kernel", id=step.kernel_id).is_error
    assert stranger.result("propose_strategy", kernel=step.kernel_id, **words).is_error
    assert reader.call("get_run", id=step.run_id)["prompt"] is None
    assert reader.tools() == {"describe_hub", "get_run", "get_kernel", "get_evaluation", "search_memory"}
    assert not any("promote" in tool for tool in stranger.tools())


@pytest.mark.parametrize("headers", [{}, {"Authorization": "Bearer kh_wrong"}])
def test_a_session_cookie_is_no_token(client, owner, headers):
    client.force_login(owner)
    assert client.post("/mcp", {}, content_type="application/json", headers=headers).status_code == 401
