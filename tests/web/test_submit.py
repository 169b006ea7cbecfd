import codecs

import pytest
from django.core.files.uploadedfile import SimpleUploadedFile

from apps.accounts.models import Team
from apps.benchmarks.judge.source import MAX_SOURCE_BYTES
from apps.benchmarks.models import Device, Kernel, Task, TaskRevision
from apps.optimizer.models import Run, Worker
from tests.memory.verdicts import CPU, TASK
from tests.web.world import kernel_of

SOURCE = f'"""Größe"""\n{TASK}'
REVISION = {"precision": "standard", "mode": "eval"}


@pytest.fixture
def submit(client, owner, device):
    client.force_login(owner)
    defaults = {**REVISION, "visibility": "organization", "devices": [device.pk], "writer": "llm:", "max_steps": 6}
    defaults |= {"policy": "greedy", "candidates": 1}
    return lambda **fields: client.post("/tasks/new/", defaults | fields)


def upload(content, name="norm.py"):
    return SimpleUploadedFile(name, content)


def test_a_pasted_task_starts_a_run_under_the_name_in_its_docstring(submit):
    response = submit(source="\ufeff" + SOURCE.replace("\n", "\r\n"))
    run = Run.objects.get()
    assert response.url == f"/runs/{run.pk}/"
    assert (run.revision.source, run.revision.task.name) == (SOURCE, "Größe")


@pytest.mark.parametrize(
    "content",
    [
        codecs.BOM_UTF8 + SOURCE.encode(),
        SOURCE.replace("\n", "\r\n").encode(),
        SOURCE.replace("\n", "\r").encode(),
        f"# coding: latin-1\n{SOURCE}".encode("latin-1"),
    ],
)
def test_an_upload_is_read_as_python_reads_it(submit, content):
    submit(uploads=[upload(content)])
    assert TaskRevision.objects.get().source.removeprefix("# coding: latin-1\n").rstrip() == SOURCE.rstrip()


def test_several_files_on_several_devices_make_a_run_each(submit, device):
    devices = [device.pk, Device.objects.register(CPU).pk]
    submit(uploads=[upload(SOURCE.encode(), name) for name in ("a.py", "b.py")], devices=devices, suite="Norms")
    runs = {(run.revision.task.name, run.revision.task.suite, run.language) for run in Run.objects.all()}
    assert runs == {(name, "Norms", language) for name in "ab" for language in ("cuda", "cpp")}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "does not define `Model`"),
        (SOURCE.encode("utf-16"), "Save it as UTF-8"),
        (b"x = 1\ndef broken(:\n", "line 2"),
        (SOURCE.encode() + b"\0", "null bytes"),
        (b"#" * (MAX_SOURCE_BYTES + 1), "larger than"),
    ],
    ids=["empty", "utf-16", "syntax", "nul", "large"],
)
def test_one_bad_file_is_named_and_nothing_is_stored(submit, content, cause):
    (error,) = submit(uploads=[upload(SOURCE.encode()), upload(content, "bad.py")]).context["form"].errors["uploads"]
    assert error.startswith("bad.py: ")
    assert cause in error
    assert not Task.objects.exists()


def test_a_refused_paste_is_still_in_the_editor(submit):
    page = submit(source="class Modle: ...\ndef get_inputs(): ...").text
    assert "Is `Modle` on line 1 meant to be it?" in page
    assert "class Modle: ..." in page


def test_neither_the_editor_nor_the_files_are_silently_dropped(submit):
    assert "holds a task too" in submit(source=SOURCE, uploads=[upload(SOURCE.encode())]).text
    assert "Paste a task" in submit(source=" \r\n").text


def test_a_language_that_the_device_lacks_stores_no_task(submit):
    assert "not in triton" in submit(source=SOURCE, devices=[Device.objects.register(CPU).pk], language="triton").text
    assert not Task.objects.exists()


def test_a_team_only_task_needs_one_of_the_authors_teams(submit, team):
    for other in ("", Team.objects.create(name="Vision").pk):
        assert "team" in submit(source=SOURCE, visibility="team", team=other).context["form"].errors
    submit(source=SOURCE, visibility="team", team=team.pk)
    assert Task.objects.get().private


def test_checking_first_queues_a_preflight_and_shows_the_task(submit):
    assert submit(source=SOURCE, preflight="").url == TaskRevision.objects.get().get_absolute_url()
    assert Run.objects.get().kind == "preflight"


def test_the_form_and_the_run_say_when_no_worker_is_online(client, submit, device):
    url = submit(source=SOURCE).url
    assert "no worker online" in client.get("/tasks/new/").text
    assert "No worker that can take this run" in client.get(url).text
    Worker.objects.create(host="here", device=device)
    assert "o worker" not in client.get("/tasks/new/").text + client.get(url).text


def test_the_model_of_a_worker_can_be_chosen(submit):
    Worker.objects.create(host="here", model="coder:7b")
    submit(source=SOURCE, writer="llm:coder:7b", max_tokens=5000)
    assert Run.objects.values_list("writer", "model", "max_tokens").get() == ("llm", "coder:7b", 5000)


def test_revising_keeps_the_old_revision_and_an_unchanged_text_adds_none(client, revision, owner):
    client.force_login(owner)
    for source in (TASK.replace("\n", "\r\n"), SOURCE):
        client.post(f"/tasks/{revision.task_id}/revise/", {**REVISION, "source": source})
    assert list(TaskRevision.objects.values_list("number", "source")) == [(2, SOURCE), (1, TASK)]


def test_an_edited_kernel_is_judged_under_its_editors_name(client, revision, device, outsider):
    parent = kernel_of(revision)
    client.force_login(outsider)
    client.post(f"/kernels/{parent.pk}/edit/", {"source": "class ModelNew: ...\r\n", "devices": [device.pk]})
    kernel = Kernel.objects.get(parent=parent)
    assert (kernel.author, kernel.source, Run.objects.get().incumbent) == (outsider, "class ModelNew: ...\n", kernel)
