"""The other journeys in Chromium. No worker runs here, so the tests store its results themselves."""

import pytest
from django.contrib.sessions.models import Session
from playwright.sync_api import expect

from apps.benchmarks.models import Kernel
from apps.optimizer.models import Run
from tests.web.browser import join, sign_in, watched
from tests.web.test_walk import urls
from tests.web.world import MARKUP


@pytest.fixture
def visit(page, live_server, world):
    def visit(who, path):
        sign_in(page, live_server.url, who, "password")
        page.goto(live_server.url + path)

    return visit


def test_every_page_fits_a_phone_labels_its_fields_and_shows_markup_as_text(page, live_server, visit, world, admin):
    admin.teams.add(world.team)
    admin.drafts.add(world.draft)
    visit("admin", "/")
    page.set_viewport_size({"width": 360, "height": 700})
    for url, rule in urls(world):
        if rule.get and not any(part in url for part in ("/api/", "download", "healthz", "metrics", "/similar/")):
            page.goto(live_server.url + url)
            found = page.evaluate(
                """() => ({
                    width: document.documentElement.scrollWidth,
                    images: document.querySelectorAll("main img").length,
                    unlabelled: [...document.querySelectorAll("input:not([type=hidden]), select, textarea")]
                        .filter(field => !field.labels.length && !field.ariaLabel).length,
                })"""
            )
            assert found == {"width": 360, "images": 0, "unlabelled": 0}, url


def test_a_run_is_started_from_an_example_with_the_keyboard_alone(page, visit):
    def tab_to(name):
        for _ in range(40):
            page.keyboard.press("Tab")
            if page.evaluate("document.activeElement.textContent") == name:
                return page.keyboard.press("Enter")
        pytest.fail(f"Tab never reached {name}")

    visit("owner", "/")
    with page.expect_navigation():
        page.keyboard.press("n")
    with page.expect_navigation():
        tab_to("RMSNorm")
    with page.expect_navigation():
        tab_to("Start run")
    expect(page.locator("h1")).to_contain_text("RMSNorm")
    with page.expect_navigation():
        tab_to("Cancel")
    assert Run.objects.first().status == "cancelled"


def test_steps_arrive_without_disturbing_a_hint_and_a_lost_session_leads_to_sign_in(page, visit, world):
    run = Run.objects.start(world.revision, world.device, author=world.owner, writer="agent")
    visit("owner", f"/runs/{run.pk}/")
    page.get_by_label("Hint").press_sequentially("Rows are")
    run.steps.create(number=1, writer="recipe")
    expect(page.locator("#step-1")).to_be_visible()
    page.keyboard.type(" short.")
    expect(page.get_by_label("Hint")).to_have_value("Rows are short.")
    Session.objects.all().delete()
    expect(page.get_by_role("heading", name="Sign in")).to_be_visible()


def test_a_kernel_is_edited_judged_and_compared(page, live_server, visit, world):
    visit("owner", f"/runs/{world.run.pk}/")
    page.get_by_role("link", name="Edit and judge").click()
    page.get_by_label("Kernel").fill(world.kernel.source.rstrip())
    page.keyboard.type("\nunroll = 4")
    assert page.get_by_label("Kernel").input_value().endswith("\n    unroll = 4")
    expect(page.locator(".numbered pre")).to_have_text("1 2 3")
    with page.expect_navigation():
        page.keyboard.press("Control+Enter")
    page.goto(f"{live_server.url}/kernels/{Kernel.objects.latest('id').pk}/compare/")
    expect(page.locator(".added")).to_have_text("unroll = 4")
    page.get_by_label("Compare with").select_option("")
    expect(page.locator("h1")).to_contain_text("From the reference")


def test_a_reviewer_disqualifies_a_record(page, live_server, reviewer, visit, world):
    visit("reviewer", world.board.get_absolute_url())
    page.get_by_role("table", name="Ranking").get_by_role("link").last.click()
    page.get_by_label("Reason").fill(MARKUP)
    page.get_by_role("button", name="Disqualify").click()
    expect(page.locator("h1")).to_contain_text("disqualified")
    page.goto(live_server.url + world.board.get_absolute_url())
    expect(page.locator("main")).to_contain_text(MARKUP)
    expect(page.locator("main")).to_contain_text("No kernel stands")


def test_someone_invited_joins_makes_a_token_and_keeps_their_theme(chromium, page, live_server, visit):
    visit("admin", "/people/invite/")
    page.get_by_label("Who is it for?").fill("Grace")
    page.get_by_label("Inference").check()
    page.get_by_role("button", name="Create link").click()
    with watched(chromium, color_scheme="light") as theirs:
        join(theirs, page.locator("#secret").input_value(), "grace")
        light = theirs.evaluate("getComputedStyle(document.body).backgroundColor")
        theirs.locator(".top summary").click()
        theirs.get_by_role("button", name="Switch light and dark").click()
        theirs.get_by_role("link", name="Account and tokens").click()
        theirs.get_by_label("Name").fill("Laptop")
        theirs.get_by_role("button", name="Create token").click()
        headers = {"Authorization": f"Bearer {theirs.locator('#secret').input_value()}"}
        assert theirs.evaluate("getComputedStyle(document.body).backgroundColor") != light
    profile = page.request.get(f"{live_server.url}/api/v1/me/", headers=headers).json()
    assert (profile["username"], profile["teams"][0]["name"]) == ("grace", "Inference")
