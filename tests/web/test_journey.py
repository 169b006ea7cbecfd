"""The main job in Chromium, against a real `kernelhub up` that has no LLM."""

import re
from pathlib import Path

from playwright.sync_api import expect

from tests.hub.process import PATIENCE, hub
from tests.web.browser import join

# Eager makes so many passes over memory here that fusing them wins on a busy machine too.
TASK = """
import torch
from torch import nn


class Model(nn.Module):
    def forward(self, x, y):
        z = (x * y + x) * 0.5 - y
        z = z * (1 + z * (0.5 + z * 0.25))
        return (z.relu() + x * x) * (y * y + 1)


def get_inputs():
    return [torch.randn(1024, 1024), torch.randn(1024, 1024)]


def get_init_inputs():
    return []
"""


def test_a_pasted_module_ends_as_a_faster_kernel_on_the_leaderboard(page, tmp_path):
    with hub(tmp_path / "home") as running:
        assert page.request.get(f"{running.url}/healthz").ok
        join(page, running.expect(r"http\S+/join/\S+")[0], "ada")

        page.get_by_role("link", name="New task").click()
        page.get_by_label("Task", exact=True).fill(TASK)
        page.get_by_label("Name").fill("Polynomial gate")
        page.get_by_role("checkbox").first.set_checked(False)
        page.get_by_role("checkbox").last.check()  # The CPU comes after any GPU.
        page.get_by_role("button", name="Start run").click()

        page.wait_for_url("**/runs/*/")
        page.evaluate("window.neverReloaded = true")
        expect(page.locator("h1 .badge")).to_have_text(re.compile("finished|failed"), timeout=PATIENCE * 1000)
        assert page.evaluate("window.neverReloaded")
        expect(page.locator("#step-1")).to_be_visible()
        expect(page.locator("main")).to_contain_text("recipes alone")
        speedup = re.match(r"([\d.]+)×\s*confirmed", page.locator(".stats dd").first.inner_text())[1]
        assert float(speedup) > 1
        expect(page.locator(".code")).to_contain_text("class ModelNew")

        with page.expect_download() as download:
            page.get_by_role("link", name="Download kernel").click()
        assert "class ModelNew" in Path(download.value.path()).read_text()

        page.locator(".winner a").first.click()
        expect(page.get_by_role("heading", name="Why")).to_be_visible()
        expect(page.locator(".diff .added").first).to_be_visible()

        page.get_by_role("link", name="Leaderboards").click()
        page.get_by_role("link", name="Polynomial gate").click()
        expect(page.get_by_role("table", name="Ranking").locator("tbody tr").first).to_contain_text(f"{speedup}×")
