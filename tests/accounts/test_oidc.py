"""Single sign-on in Chromium, against a real hub."""

import pytest
from playwright.sync_api import expect

from tests.accounts.provider import Provider
from tests.hub.process import hub
from tests.web.browser import join, watched


@pytest.fixture(scope="module")
def provider():
    with Provider() as provider:
        yield provider


@pytest.fixture(scope="module")
def admins_page(chromium, provider, tmp_path_factory):
    with hub(tmp_path_factory.mktemp("home"), environment=provider.environment) as running, watched(chromium) as page:
        join(page, running.expect(r"http\S+/join/\S+")[0], "ada")
        page.hub = running.url
        yield page


@pytest.fixture
def sign_on(page, admins_page, provider):
    def sign_on(subject, email, *, verified=True, start=None):
        provider.claims = {"sub": subject, "preferred_username": subject, "email": email, "email_verified": verified}
        page.context.clear_cookies()
        page.goto(start or f"{admins_page.hub}/login/")
        with page.expect_navigation():
            page.get_by_role("button", name="single sign-on").click()
        profile = page.request.get(f"{admins_page.hub}/api/v1/me/").json()
        return profile.get("username"), profile.get("role")

    return sign_on


def test_the_provider_alone_opens_no_account(page, sign_on):
    assert sign_on("stranger", "stranger@example.com") == (None, None)
    assert sign_on("unproven", "unproven@example.org", verified=False) == (None, None)
    expect(page.get_by_role("heading")).to_have_text("You have no account here")


def test_a_verified_address_of_ours_makes_a_viewer_and_takes_over_nobody(sign_on):
    name, role = sign_on("ada", "ada@example.org")
    assert (name != "ada", role) == (True, "viewer")


def test_an_invitation_is_taken_up_through_the_provider(admins_page, sign_on):
    admins_page.goto(f"{admins_page.hub}/people/invite/")
    admins_page.get_by_label("Who is it for?").fill("Grace")
    admins_page.get_by_label("Role").select_option("Reviewer")
    admins_page.get_by_role("button", name="Create link").click()
    link = admins_page.locator("#secret").input_value()
    assert sign_on("grace", "grace@example.com", start=link) == ("grace", "reviewer")
    assert sign_on("grace", "grace@example.com") == ("grace", "reviewer")
    assert admins_page.request.get(link).status == 404


def test_an_account_with_a_password_can_be_connected(admins_page, provider, sign_on):
    provider.claims = {"sub": "employee-7"}
    admins_page.goto(f"{admins_page.hub}/account/")
    admins_page.get_by_role("button", name="Connect single sign-on").click()
    expect(admins_page.get_by_role("status")).to_contain_text("connected")
    assert sign_on("employee-7", "ada@example.com") == ("ada", "admin")
