import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext
from django.urls import reverse
from msgspec.structs import replace

from apps.memory import library_loader, meaning
from apps.memory.content import Content
from apps.memory.forms import ContentForm
from apps.memory.models import Annotation, Direction, Revision, State, Strategy, Transition
from tests.memory.conftest import current

HTMX = {"HX-Request": "true"}
MARKUP = "<img src=x onerror=alert(1)>"


def url(name, *args):
    return reverse(f"memory:{name}", args=args)


def form_data(content, **changes):
    """What a browser sends: line ends as CRLF, and nothing for an empty field."""
    data = ContentForm.values(content) | changes
    data.pop("applies")
    return {name: item.replace("\n", "\r\n") if isinstance(item, str) else item for name, item in data.items()}


def pages_of(proposal, note, task):
    lists = [url(name) for name in ("overview", "search", "queue", "audit", "advise", "propose")]
    lists += [url("direction", "fusion"), url("transition", "algorithm", "fusion"), url("strategy", "fuse_a")]
    own = [proposal.get_absolute_url(), proposal.strategy.get_absolute_url(), url("edit", proposal.pk)]
    own += [note.get_absolute_url(), url("kernel", note.kernel_id), f"{url('advise')}?task={task.pk}&after=algorithm"]
    return lists, [*own, f"{url('propose')}?evaluation={proposal.kernel.evaluations.get().pk}"]


def test_every_page_shows_peoples_text_as_text(client, step, propose, task, owner, reviewer):
    task.name = MARKUP
    task.save()
    step(MARKUP, previous="algorithm")
    proposal = propose(MARKUP, pitfalls=[MARKUP], evidence=[step(2.0, None, direction="fusion")])
    note = Annotation.objects.write(proposal.kernel, owner, MARKUP, line=1, guidance=True)
    note.promote(reviewer, MARKUP)
    proposal.promote(reviewer, MARKUP)
    client.force_login(reviewer)
    lists, own = pages_of(proposal, note, task)
    for page in lists + own:
        response = client.get(page)
        assert (response.status_code, MARKUP in response.text) == (200, False), page
        assert page in lists or "&lt;img" in response.text, page


def test_nothing_of_a_team_only_task_shows_outside_its_team(client, step, propose, private_task, owner, reviewer):
    client.force_login(reviewer)
    overview = client.get(url("overview")).context["rows"]
    step(2.0, previous="algorithm", on=private_task)
    proposal = propose("Secret trick", evidence=[step(2.0, None, direction="fusion", on=private_task)])
    note = Annotation.objects.write(proposal.kernel, owner, "Secret note", line=1, guidance=True)
    lists, own = pages_of(proposal, note, private_task)
    assert client.get(url("overview")).context["rows"] == overview
    assert [page for page in [*lists, url("search") + "?q=trick"] if "Secret" in client.get(page).text] == []
    assert {client.get(page).status_code for page in [*own, url("similar", proposal.pk)]} == {404}
    assert client.post(proposal.get_absolute_url(), {"action": "reject"}).status_code == 404
    client.force_login(owner)
    assert [page for page in own if "Secret" not in client.get(page).text] == []


def test_a_released_proposal_keeps_its_kernel_and_evidence_private(client, step, propose, private_task, owner, viewer):
    proposal = propose(evidence=[step(2.0, None, direction="fusion", on=private_task)]).release(owner)
    client.force_login(viewer)
    response = client.get(proposal.get_absolute_url())
    assert (response.status_code, "Secret" in response.text, "ModelNew" in response.text) == (200, False, False)


def test_a_proposal_shows_its_diff_and_its_record_by_device(client, step, propose, viewer):
    proposal = propose(evidence=[step(2.0, None, direction="fusion"), step(0.5), step(0.4)])
    client.force_login(viewer)
    response = client.get(proposal.get_absolute_url())
    assert [(row["device"], row["wins"], row["losses"]) for row in response.context["devices"]] == [("H100", 1, 2)]
    assert 'class="added"' in response.text


def test_roles_bound_what_can_be_posted(client, propose, viewer, teammate):
    page = propose().get_absolute_url()
    client.force_login(viewer)
    assert client.post(page, {"action": "annotate", "text": "Hm."}).status_code == 403
    assert client.get(url("propose")).status_code == 403
    client.force_login(teammate)
    assert client.post(page, {"action": "promote"}).status_code == 403
    assert client.post(page, {"action": "other"}).status_code == 400


def test_a_reviewer_moves_a_proposal_to_another_direction_but_not_a_shipped_strategy(client, propose, reviewer):
    proposal = propose()
    client.force_login(reviewer)
    for revision in (proposal, current("fuse_a")):
        client.post(revision.get_absolute_url(), {"action": "refile", "direction": "algorithm"})
    moved = Strategy.objects.filter(direction="algorithm").exclude(slug="one_pass")
    assert list(moved) == [proposal.strategy]


def test_a_refusal_keeps_what_was_typed(client, propose, step, reviewer):
    proposal = propose()
    proposal.reject(reviewer)
    client.force_login(reviewer)
    page = client.post(proposal.get_absolute_url(), {"action": "promote", "comment": "Fine"}, headers=HTMX).text
    assert "is not open" in page
    page = client.post(url("kernel", step(2.0).child.kernel_id), {"action": "annotate", "line": 9, "text": "Mine"}).text
    assert "Choose a line from 1 to 2." in page
    assert "Mine</textarea>" in page


def test_an_engineer_proposes_from_a_step_of_a_team_only_task(client, step, private_task, team, owner):
    win = step(2.0, None, direction="algorithm", on=private_task)
    client.force_login(owner)
    page = f"{url('propose')}?evaluation={win.child_id}"
    assert client.get(page).context["form"].initial["operators"] == ["norm"]
    client.post(page, form_data(Content("By hand", "Now.", ["One.", "Two."]), direction="algorithm"))
    proposal = Revision.objects.open().get()
    assert (proposal.steps, proposal.team, list(proposal.cited.all())) == (["One.", "Two."], team, [win])


def test_every_shipped_strategy_passes_through_the_form_unchanged(db):
    library_loader.load()
    for revision in Revision.objects.all():
        form = ContentForm(form_data(revision.content))
        assert form.is_valid(), form.errors
        assert form.content == revision.content


def test_a_clash_returns_both_wordings_and_the_next_try_stands(client, propose, owner, reviewer):
    proposal = propose()
    proposal.edit(owner, replace(proposal.content, when="Theirs.", metric="Bytes."))
    client.force_login(reviewer)
    response = client.post(url("edit", proposal.pk), form_data(proposal.content, when="Mine."))
    assert "When: Theirs." in response.text
    client.post(url("edit", proposal.pk), response.context["form"].initial)
    assert Revision.objects.open().values_list("when", "metric").get() == ("Mine.", "Bytes.")


def test_the_matrix_learns_and_a_strategy_that_turned_bad_is_flagged(client, step, viewer):
    client.force_login(viewer)
    for speedup in [2.5] * 4:
        step(speedup, previous="algorithm")
    response = client.get(url("overview"))
    assert "1.69×<small>4 tried" in response.text  # exp(4 ln 2.5 / 7)
    assert not response.context["flagged"]
    for _ in range(7):
        step(0.8)
    assert [item.slug for item in client.get(url("overview")).context["flagged"]] == ["fuse_a"]
    assert "turned bad" in client.get(url("strategy", "fuse_a")).text


def test_lists_do_not_query_for_each_row(client, step, propose, owner, reviewer):
    def queries():
        for subject in (propose(), step(2.0).child.kernel, Transition.objects.first(), current("fuse_a")):
            Annotation.objects.write(subject, owner, "Do so.", line=1, guidance=True)
        propose().promote(reviewer)
        pages = [url(name) for name in ("overview", "search", "queue", "audit")]
        with CaptureQueriesContext(connection) as captured:
            for page in [*pages, url("direction", "fusion"), url("strategy", "fuse_a")]:
                client.get(page)
        return len(captured)

    client.force_login(reviewer)
    assert queries() == queries()


@pytest.mark.parametrize("query", ["?task=x", "?task=" + "9" * 30, "?task=²"])
def test_a_task_that_does_not_exist_is_not_found(client, viewer, query):
    client.force_login(viewer)
    assert client.get(url("advise") + query).status_code == 404


def wording(title, when):
    content = Content(title, when, ["Rewrite the kernel accordingly."])
    return Strategy.objects.propose(Direction.objects.first(), content, author=None)


def test_search_by_meaning_and_the_offer_to_merge_a_near_duplicate(client, library, reviewer):
    padding = wording("Pad shared tiles", "Threads of a warp hit the same shared memory bank and are serialized.")
    graphs = wording("Capture a graph", "Many tiny kernels leave the GPU idle while the CPU launches them.")
    for revision in (padding, graphs):
        revision.promote(reviewer)
    client.force_login(reviewer)
    found = client.get(url("search"), {"q": "startup overhead of lots of small CUDA operations"}).context["results"]
    assert found[0] == graphs
    twin = wording("Add padding to tiles in shared memory", "A warp's threads conflict on one shared memory bank.")
    assert [match.revision for match in meaning.similar(twin, reviewer) if match.is_duplicate] == [padding]
    assert client.get(url("similar", twin.pk)).text.count("possible duplicate") == 1
    client.post(twin.get_absolute_url(), {"action": "merge", "target": padding.strategy_id})
    twin.refresh_from_db()
    assert (twin.state, twin.strategy.merged_into) == (State.MERGED, padding.strategy)
    assert list(client.get(url("search"), {"shelf": "retired"}).context["results"]) == [twin]


def test_without_the_model_words_are_still_searched(client, propose, viewer, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr(meaning, "encode", meaning.Encoder("kernelhub/not-downloaded"))
    proposal = propose()
    client.force_login(viewer)
    response = client.get(url("search"), {"q": "register"}, headers=HTMX)
    assert response.context["results"] == [proposal]
    assert "could not download" in response.text
    assert "could not download" in client.get(url("similar", proposal.pk)).text
