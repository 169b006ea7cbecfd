"""From a recipe's judged kernel, through a worker and the pages, to a wheel that pip installs."""

import json
import subprocess
import sys
import zipfile
from io import BytesIO
from pathlib import Path

import pytest
from django.urls import reverse

from apps.benchmarks.judge.verdict import Job, Outcome
from apps.benchmarks.models import Device, Evaluation, Task, Visibility
from apps.memory.recipes import client as recipes
from apps.optimizer import tasks
from apps.optimizer.models import Run, Ticket, Worker
from tests.export.support import LINEAR, kernel
from tests.memory.verdicts import CPU, passed
from tests.recipes.support import SHIPPED
from tests.web.world import bearer

ROOT = Path(__file__).parents[2]
NORM = """\
import torch
from torch import nn

WORKLOADS = [({"tokens": 2}, 3), ({"tokens": 9}, 1)]


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.RMSNorm(64, eps=1e-6, dtype=torch.bfloat16)

    def forward(self, x, residual):
        residual = x + residual
        return self.norm(residual), residual


def get_inputs(tokens=2):
    return [torch.randn(tokens, 64, dtype=torch.bfloat16) for _ in range(2)]
"""


@pytest.fixture
def finished(owner, team):
    def finished(task, source, verdict):
        private = Task.objects.create(name="Add & norm", author=owner, team=team, visibility=Visibility.TEAM)
        revision, device = private.revise(task), Device.objects.register(verdict.device)
        result = Evaluation.objects.record(revision, revision.add_kernel(source), device, verdict, confirmed=True)
        return Run.objects.create(revision=revision, device=device, status="finished", phase="done", result=result)

    return finished


@pytest.fixture
def work(judge, monkeypatch):
    monkeypatch.setattr(tasks, "judge", lambda: judge)

    def work(run):
        ticket = Worker.objects.create(host="here", device=run.device).claim()
        tasks.advance(ticket.pk, ticket.attempt, "cpu")

    return work


def test_a_recipes_kernel_is_exported_on_the_page_and_passes_its_self_test_without_kernelhub(
    judge, finished, work, client, owner, outsider, tmp_path, monkeypatch
):
    source = recipes.write(judge, Job(NORM), [SHIPPED["generated_row_kernel"]])
    verdict = judge.evaluate(Job(NORM, source))
    assert (verdict.verdict, verdict.reason) == (Outcome.CORRECT, "")
    run = finished(NORM, source, verdict)
    page, download = reverse("export_run", args=[run.pk]), reverse("download_wheel", args=[run.pk])
    client.force_login(owner)
    assert client.get(download).url == page
    client.post(page), client.post(page)
    assert Ticket.objects.count() == 1
    work(run)
    assert download in client.get(page).text
    response = client.get(download)
    assert response.content == client.get(f"/api/v1/runs/{run.pk}/wheel/", headers=bearer(owner)).content
    client.force_login(outsider)
    assert client.get(download).status_code == 404

    wheel = tmp_path / response["Content-Disposition"].split('"')[1]
    wheel.write_bytes(response.content)
    module, archive = wheel.name.partition("-")[0], zipfile.ZipFile(BytesIO(response.content))
    assert archive.read(f"{module}/kernel.py").decode() == source
    assert json.loads(archive.read(f"{module}/manifest.json"))["verdict"]["speedup"] == verdict.speedup
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("TORCHINDUCTOR_VEC_ISA_OK", "1")  # Finding that out takes several builds.
    monkeypatch.delenv("KERNELHUB_BUILD", raising=False)
    command = [sys.executable, "-m", "benchmarks.export_check", wheel, "--skip", "timing", "--json"]
    results = json.loads(subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE).stdout)
    outcomes = {name: "pass" if item["outcome"] == "pass" else item["detail"] for name, item in results.items()}
    assert outcomes == dict.fromkeys(["numerics", "weight_update", "opcheck", "compile"], "pass") | dict.fromkeys(
        ["side_stream", "graph_replay"], "the kernel is for a CPU"
    )
    assert results["numerics"]["detail"].endswith("at 3 sizes")
    assert list(tmp_path.glob("cache/kernelhub/*/binding.o"))


def test_the_api_says_why_there_is_no_wheel(finished, work, client, owner, reviewer):
    folds = kernel("self.linear.weight.data *= 2; self.linear.bias.data *= 2", "return self.linear(x)")
    run, headers = finished(LINEAR, folds, passed(2.0, device=CPU)), bearer(owner)

    def refusal(method, action, of=run.pk):
        response = getattr(client, method)(f"/api/v1/runs/{of}/{action}/", headers=headers)
        assert response.status_code == 409
        return response.json()["detail"]

    assert "has not been made yet" in refusal("get", "wheel")
    trial = client.post(f"/api/v1/runs/{run.pk}/export/", headers=headers).json()["id"]
    assert "has not finished yet" in refusal("post", "export", trial)
    work(run)
    assert client.get(f"/api/v1/runs/{trial}/", headers=headers).json()["status"] == "failed"
    assert "cannot be rebound" in refusal("get", "wheel")
    client.force_login(owner)
    for page in reverse("run", args=[trial]), reverse("export_run", args=[run.pk]):
        assert "cannot be rebound" in client.get(page).text
    run.result.disqualify(reviewer, "It cheats.")
    assert "disqualified: It cheats." in refusal("post", "export")
