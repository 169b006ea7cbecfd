"""One person's win becomes another's prompt: Chromium, a real `kernelhub up`, and a scripted LLM."""

import json
import re

from playwright.sync_api import expect

from tests.hub import cast
from tests.hub.process import PATIENCE, hub
from tests.optimizer.llm_server import LlmServer, reply
from tests.web.browser import chromium, join, watched  # noqa: F401

TITLE = "Do not repeat work on an unchanged tensor"
WORDING = {"title": TITLE, "when": "A loop recomputes one result.", "steps": ["Compute it fewer times."]}
GUIDANCE = "Keep the count of repeats in a constant."


def invite(admin, url, page, name):
    admin.goto(f"{url}/people/")
    admin.get_by_role("link", name="Invite someone").click()
    admin.get_by_label("Who is it for?").fill(name)
    admin.get_by_role("button", name="Create link").click()
    join(page, admin.locator("#secret").input_value(), name)


def post(page, url, **data):
    response = page.request.post(url, data=data, headers=json.loads(page.locator("body").get_attribute("hx-headers")))
    assert response.ok, response.text()
    return response.json()


def start_run(page, url, **options):
    """Through the API, which can leave out the recipes."""
    cpu = next(
        item["id"] for item in page.request.get(f"{url}/api/v1/devices/").json()["results"] if item["kind"] == "cpu"
    )
    task = post(page, f"{url}/api/v1/tasks/", name="Repeated work", source=cast.TASK)
    run = post(page, f"{url}/api/v1/runs/", task=task["id"], device=cpu, recipes=False, max_steps=1, **options)
    page.goto(f"{url}/runs/{run['id']}/")


def next_prompt(page, url):
    start_run(page, url, writer="agent")
    page.get_by_role("link", name="Step 1 waits").click(timeout=PATIENCE * 1000)
    expect(page.get_by_role("heading", name="Why this direction")).to_be_visible()
    return page.locator("pre", has_text="# Your move").text_content()


def test_a_win_is_proposed_promoted_into_another_users_prompt_and_retired(chromium, tmp_path):  # noqa: F811
    with (
        LlmServer(reply(cast.GOOD, strategy="new"), json.dumps(WORDING)) as llm,
        hub(tmp_path / "home", environment=llm.environment) as running,
        watched(chromium) as reviewer,
        watched(chromium) as author,
        watched(chromium) as other,
    ):
        url = running.url
        join(reviewer, running.expect(r"http\S+/join/\S+")[0], "reviewer")
        invite(reviewer, url, author, "author")
        invite(reviewer, url, other, "other")

        start_run(author, url)
        expect(author.locator("h1 .badge")).to_have_text(re.compile("finished|failed"), timeout=PATIENCE * 1000)
        expect(author.locator("main")).to_contain_text(f"Proposed for review: {TITLE}")
        assert TITLE not in next_prompt(other, url)

        reviewer.goto(f"{url}/memory/review/")
        reviewer.get_by_role("link", name=TITLE).click()
        expect(reviewer.locator(".diff .added", has_text="class ModelNew")).to_be_visible()
        reviewer.evaluate("window.neverReloaded = true")
        reviewer.get_by_label("Annotation").fill("The same holds for any constant count.")
        reviewer.get_by_role("button", name="Annotate").click()
        expect(reviewer.locator("#annotations li")).to_contain_text("any constant count")
        reviewer.get_by_role("button", name="Promote").click()
        expect(reviewer.locator("#trail")).to_contain_text("reviewer promoted")
        assert reviewer.evaluate("window.neverReloaded")

        author.goto(reviewer.url)
        author.get_by_label("Annotation").fill(GUIDANCE)
        author.get_by_label("Guidance").check()
        author.get_by_role("button", name="Annotate").click()
        strategy_page = reviewer.url
        reviewer.goto(url + author.get_by_role("link", name="Guidance", exact=True).get_attribute("href"))
        reviewer.get_by_role("button", name="Promote").click()
        expect(reviewer.locator("#review")).to_contain_text("Everyone’s runs get this")

        prompt = next_prompt(other, url)
        assert [text for text in (TITLE, WORDING["steps"][0], GUIDANCE) if text not in prompt] == []
        assert "any constant count" not in prompt

        reviewer.goto(strategy_page)
        reviewer.get_by_role("button", name="Retire").click()
        expect(reviewer.locator("#review")).to_contain_text("No run gets this")
        prompt = next_prompt(other, url)
        assert TITLE not in prompt
        assert GUIDANCE not in prompt
