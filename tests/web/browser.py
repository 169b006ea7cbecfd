"""Chromium for tests. Import `chromium` and `page` into a test module or its conftest."""

import shutil
from contextlib import contextmanager
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import sync_playwright

PASSWORD = "seven tiles of shared memory"


@pytest.fixture(scope="module")
def chromium():
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    assert program, "These tests need Chromium on the PATH."
    # Playwright keeps an event loop running in this thread, which Django takes for asynchronous code.
    with pytest.MonkeyPatch.context() as patch, sync_playwright() as playwright:
        patch.setenv("DJANGO_ALLOW_ASYNC_UNSAFE", "1")
        browser = playwright.chromium.launch(executable_path=program, chromium_sandbox=False)
        yield browser
        browser.close()


@contextmanager
def watched(chromium, **options):
    """A page of a fresh profile. A console error, a breach of the CSP or a request to another host fails the test."""
    context, faults = chromium.new_context(**options), []
    context.on("console", lambda message: message.type == "error" and faults.append(message.text))
    context.on("weberror", lambda error: faults.append(str(error.error)))
    context.on("request", lambda request: _is_local(request.url) or faults.append(f"A request to {request.url}"))
    try:
        yield context.new_page()
    finally:
        context.close()
    assert faults == [], faults


def _is_local(url):
    return urlsplit(url).hostname in ("127.0.0.1", "localhost")


@pytest.fixture
def page(chromium):
    with watched(chromium) as page:
        yield page


def join(page, link, username):
    page.goto(link)
    page.get_by_label("Username").fill(username)
    page.get_by_label("Password", exact=True).fill(PASSWORD)
    page.get_by_label("Password confirmation").fill(PASSWORD)
    page.get_by_role("button", name="Create account").click()
    page.get_by_role("heading", name="Home").wait_for()


def sign_in(page, url, username, password=PASSWORD):
    page.goto(f"{url}/login/")
    page.get_by_label("Username").fill(username)
    page.get_by_label("Password").fill(password)
    page.keyboard.press("Enter")
    page.get_by_role("heading", name="Home").wait_for()
