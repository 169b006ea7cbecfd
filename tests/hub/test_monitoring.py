import os
import subprocess

from prometheus_client.parser import text_string_to_metric_families

from apps.accounts.models import Role, Scope, User
from apps.benchmarks.models import Device, Task
from apps.optimizer.models import Draft, Phase, Run, Worker
from tests.hub.process import KERNELHUB
from tests.memory.verdicts import GPU, TASK
from tests.web.world import bearer


def scraped(client, admin):
    page = client.get("/metrics", headers=bearer(admin, Scope.READ) | {"Accept": "text/plain;version=0.0.4;q=0.3"})
    families = text_string_to_metric_families(page.text)
    return {(sample.name, *sample.labels.values()): sample.value for family in families for sample in family.samples}


def test_an_admins_read_only_token_gets_the_metrics_and_nobody_elses_does(client, reviewer):
    admin, device = User.objects.create_user("admin", role=Role.ADMIN), Device.objects.register(GPU)
    Run.objects.start(Task.objects.create(name="Norm").revise(TASK), device, tokens=120)
    Worker.objects.create(host="well", device=device, slots=3)
    Worker.objects.create(host="sick", device=device, sickness="It fell off the bus.")
    assert [client.get("/metrics", headers=headers).status_code for headers in ({}, bearer(reviewer))] == [401, 403]
    found = scraped(client, admin)
    expected = {
        ("kernelhub_queue_waiting", "H100"): 1,
        ("kernelhub_queue_slots", "H100"): 3,
        ("kernelhub_workers", "serving"): 1,
        ("kernelhub_workers", "sick"): 1,
        ("kernelhub_runs", "queued"): 1,
        ("kernelhub_runs", "failed"): 0,
        ("kernelhub_llm_tokens_total",): 120,
    }
    assert {key: found[key] for key in expected} == expected


def test_an_llms_queue_is_shown_while_work_waits_in_it_for_no_worker(client, db):
    admin, device = User.objects.create_user("admin", role=Role.ADMIN), Device.objects.register(GPU)
    Draft.objects.create(author=admin, device=device, model="gone").enqueue()
    found = scraped(client, admin)
    assert (found["kernelhub_queue_waiting", "gone"], found["kernelhub_queue_slots", "gone"]) == (1, 0)


def test_what_parts_and_drafts_spend_counts_once(client, db):
    admin, device = User.objects.create_user("admin", role=Role.ADMIN), Device.objects.register(GPU)
    revision = Task.objects.create(name="Block").revise(TASK)
    whole = Run.objects.start(revision, device, phase=Phase.REGIONS)
    Run.objects.start(revision, device, whole=whole, tokens=100)
    Draft.objects.create(author=admin, device=device, tokens=7)
    assert scraped(client, admin)["kernelhub_llm_tokens_total",] == 107
    Run.objects.filter(pk=whole.pk).update(phase=Phase.RECIPES, tokens=100)
    assert scraped(client, admin)["kernelhub_llm_tokens_total",] == 107


def test_djangos_checks_for_a_deployment_are_clean_behind_tls_and_only_there():
    def check(address):
        command = [KERNELHUB, "manage", "check", "--deploy", "--fail-level=WARNING"]
        return subprocess.run(command, env=os.environ | {"KERNELHUB_URL": address}, capture_output=True, text=True)

    secure, plain = check("HTTPS://kernels.example.org"), check("http://kernels.example.org")
    assert (secure.returncode, secure.stderr) == (0, "")
    assert "security.W008" in plain.stderr
