from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest
from django.db import connection
from msgspec.structs import replace

from apps.benchmarks.models import Visibility
from apps.memory import exchange
from apps.memory.content import Conflict, Refused
from apps.memory.models import Annotation, Event, Evidence, Origin, Revision, State, Strategy, Transition
from tests.memory.conftest import current


def test_only_a_promoted_revision_reaches_runs(propose, ask, reviewer):
    proposal = propose()
    assert proposal not in ask().strategies
    proposal.promote(reviewer)
    assert ask().strategies[0] == proposal
    proposal.strategy.retire(reviewer, "It misleads.")
    assert proposal not in ask().strategies
    proposal.restore(reviewer)
    assert ask().strategies[0] == proposal
    trail = [(event.actor.username, event.action) for event in proposal.events.order_by("id")]
    assert trail == [("owner", "proposed"), *(("reviewer", verb) for verb in ("promoted", "retired", "rolled back to"))]


def test_a_revision_never_changes(propose):
    proposal = propose()
    proposal.title = "Other"
    with pytest.raises(TypeError, match="never changes"):
        proposal.save()


def test_a_promotion_cannot_pass_an_edit_that_the_reviewer_has_not_read(propose, owner, reviewer):
    read = propose()
    Revision.objects.get(pk=read.pk).edit(owner, replace(read.content, steps=["Something else."]))
    with pytest.raises(Refused, match="superseded"):
        read.promote(reviewer)
    assert current(read.strategy.slug) is None


def test_changes_are_requested_made_and_promoted_and_can_be_rolled_back(library, owner, reviewer):
    shipped = current("fuse_a")
    draft = shipped.edit(owner, replace(shipped.content, when="Sometimes."))
    draft.request_changes(reviewer, "Say when.")
    assert current("fuse_a") == shipped
    draft.edit(owner, replace(draft.content, when="On long rows.")).promote(reviewer)
    assert current("fuse_a").when == "On long rows."
    with pytest.raises(Refused, match="was promoted"):
        draft.restore(reviewer)
    shipped.restore(reviewer)
    assert current("fuse_a") == shipped


def test_a_rejected_proposal_cannot_be_promoted(propose, reviewer):
    proposal = propose()
    proposal.reject(reviewer)
    with pytest.raises(Refused, match="rejected"):
        proposal.promote(reviewer)


@pytest.mark.parametrize("comment", ["a\0b", "x" * 4001], ids=["nul", "long"])
def test_a_comment_that_cannot_be_stored_decides_nothing(propose, reviewer, comment):
    proposal = propose()
    with pytest.raises(Refused):
        proposal.promote(reviewer, comment)
    assert proposal.state == Revision.objects.get(pk=proposal.pk).state == State.PROPOSED


def test_engineers_do_not_decide(propose, teammate):
    proposal, shipped = propose(), current("fuse_a")
    for verb in (proposal.promote, proposal.reject, shipped.strategy.retire, shipped.restore):
        with pytest.raises(Refused, match="role of reviewer"):
            verb(teammate)


def test_an_author_promotes_their_own_only_as_the_only_reviewer(propose, reviewer, second_reviewer):
    proposal = propose(author=reviewer)
    with pytest.raises(Refused, match="another reviewer"):
        proposal.promote(reviewer)
    second_reviewer.is_active = False
    second_reviewer.save()
    proposal.promote(reviewer)
    assert proposal.is_current


def test_someone_elses_small_edit_does_not_let_an_author_promote(propose, teammate, reviewer, second_reviewer):
    proposal = propose(author=reviewer)
    edited = proposal.edit(teammate, replace(proposal.content, metric="Bytes."))
    assert (edited.may_be_promoted_by(reviewer), edited.may_be_promoted_by(second_reviewer)) == (False, True)


def test_two_reviewers_editing_at_once_lose_nothing(transactional_db, propose, reviewer, second_reviewer):
    proposal, together = propose(), Barrier(2)

    def edit(editor, **changes):
        mine = Revision.objects.get(pk=proposal.pk)
        together.wait()
        try:
            mine.edit(editor, replace(mine.content, pitfalls=[f"From {editor}."], **changes))
        finally:
            connection.close()

    with ThreadPoolExecutor() as pool:
        edits = [pool.submit(edit, reviewer, title="New title"), pool.submit(edit, second_reviewer, metric="Bytes.")]
    assert [edit.exception() for edit in edits] == [None, None]
    result = Revision.objects.open().get()
    assert (result.title, result.metric) == ("New title", "Bytes.")
    assert sorted(result.pitfalls) == ["From reviewer.", "From second."]


def test_edits_of_the_same_part_are_a_conflict_until_one_editor_settles_it(propose, owner, reviewer):
    proposal = propose()
    theirs = proposal.edit(owner, replace(proposal.content, when="Theirs.", metric="Bytes."))
    with pytest.raises(Conflict, match="when") as raised:
        proposal.edit(reviewer, replace(proposal.content, when="Mine."))
    settled = proposal.edit(reviewer, raised.value.mine, settled=theirs)
    assert (settled.when, settled.metric, settled.replaces) == ("Mine.", "Bytes.", theirs)


def test_a_second_proposal_cannot_undo_the_first(library, owner, teammate, reviewer):
    shipped = current("fuse_a")
    first = shipped.edit(owner, replace(shipped.content, title="New title"))
    second = shipped.edit(teammate, replace(shipped.content, metric="Bytes."))
    first.promote(reviewer)
    with pytest.raises(Refused, match="has changed since"):
        second.promote(reviewer)
    second.edit(teammate, second.content).promote(reviewer)
    assert (current("fuse_a").title, current("fuse_a").metric) == ("New title", "Bytes.")


def test_an_edit_that_changes_nothing_is_refused(library, owner):
    with pytest.raises(Refused, match="Nothing has changed"):
        current("fuse_a").edit(owner, replace(current("fuse_a").content, when=" Always.\r\n"))


@pytest.mark.parametrize("title", ["a\0b", "\ud800", " ", "x" * 201])
def test_text_that_cannot_be_stored_is_refused(propose, title):
    with pytest.raises(Refused):
        propose(title)


def test_a_proposal_takes_over_the_win_that_no_strategy_explained(propose, step):
    win = step(2.0, None, direction="fusion")
    proposal = propose(origin=Origin.RUN, evidence=[win])
    assert (list(proposal.strategy.evidence.all()), proposal.kernel) == ([win], win.child.kernel)


def test_a_team_only_proposal_reaches_others_only_once_released_and_promoted(
    propose, step, ask, private_task, team, owner, outsider, reviewer, second_reviewer
):
    proposal = propose(evidence=[step(2.0, None, direction="fusion", on=private_task)])
    with pytest.raises(Refused, match="another team"):
        proposal.promote(reviewer)
    with pytest.raises(Refused, match="another team"):
        proposal.release(outsider)
    second_reviewer.teams.add(team)
    proposal.promote(second_reviewer, "Good for the secret model.")
    assert proposal in ask(team=team).strategies
    released = proposal.release(owner)
    assert not {proposal, released} & set(ask().strategies)
    released.promote(reviewer)
    assert released in ask().strategies
    assert not Event.objects.visible_to(outsider).filter(comment__contains="secret")
    assert not Evidence.objects.visible_to(outsider)


def test_a_proposal_follows_its_task_into_a_team(propose, step, task, team, outsider):
    proposal = propose(evidence=[step(2.0, None, direction="fusion")])
    task.team, task.visibility = team, Visibility.TEAM
    task.save()
    assert proposal.strategy not in Strategy.objects.visible_to(outsider)
    assert not proposal.events.visible_to(outsider)


def test_a_merge_moves_evidence_offers_pitfalls_and_can_be_undone(propose, step, ask, reviewer):
    twin = propose(pitfalls=["Mind the tail."], evidence=[step(2.0, None, direction="fusion")])
    twin.promote(reviewer)
    kept, before = Strategy.objects.get(slug="fuse_b"), ask().terms
    leftover = twin.strategy.merge_into(kept, reviewer)
    assert [item.strategy.slug for item in ask().strategies] == ["fuse_b", "fuse_a"]
    assert (leftover.strategy, leftover.pitfalls, leftover.state) == (kept, ["Mind the tail."], State.PROPOSED)
    twin.restore(reviewer)
    assert ask().terms == before


def test_a_merge_needs_another_strategy_that_everyone_concerned_can_use(propose, team, reviewer):
    reviewer.teams.add(team)
    private, shipped = propose(team=team), current("fuse_a").strategy
    private.promote(reviewer)
    for target, reason in [(shipped, "another one"), (propose().strategy, "in use"), (private.strategy, "one team")]:
        with pytest.raises(Refused, match=reason):
            shipped.merge_into(target, reviewer)


def test_three_failures_of_one_kind_become_one_proposed_pitfall(step):
    reasons = [f"Build failed.\n/tmp/build{n}/k.cu({n}): error: too much shared data ({n} bytes)" for n in range(6)]
    for reason in [*reasons[:2], "Wrong values."]:
        step(reason)
    assert not Revision.objects.open()
    for reason in reasons[2:]:
        step(reason)
    proposal = Revision.objects.open().get()
    assert (proposal.origin, proposal.base, proposal.cited.count()) == (Origin.FAILURES, current("fuse_a"), 3)
    assert proposal.pitfalls[0].endswith("… error: too much shared data (N bytes)")


def test_a_pitfall_from_team_only_failures_needs_releasing(step, private_task, team, owner, reviewer):
    reviewer.teams.add(team)
    for _ in range(3):
        step("Wrong values.", on=private_task)
    proposal = Revision.objects.open().get(team=team)
    with pytest.raises(Refused, match="release"):
        proposal.promote(reviewer)
    proposal.release(owner).promote(reviewer)
    assert current("fuse_a") == proposal


def test_guidance_goes_into_advice_only_while_promoted(step, ask, task, owner, reviewer):
    kernel, transition = step(2.0).child.kernel, Transition.objects.get(source="algorithm", target="fusion")
    Annotation.objects.write(current("fuse_a"), owner, "Only a note.")
    notes = [
        Annotation.objects.write(subject, owner, "Do so.", line=2, guidance=True)
        for subject in (current("fuse_a"), transition, kernel)
    ]
    assert ask([("algorithm", 0)], task=task).guidance == []
    for note in notes:
        note.promote(reviewer)
    assert ask([("algorithm", 0)], task=task).guidance == [
        "On the line `attempt = 0`: Do so.",
        "On algorithm → fusion: Do so.",
        "On fuse_a: Do so.",
    ]
    notes[0].edit(owner, "Do otherwise.").promote(reviewer)
    assert ask().guidance == ["On fuse_a: Do otherwise."]
    Annotation.objects.last().retire(reviewer)
    assert ask().guidance == []


def test_a_note_cannot_be_promoted_and_guidance_needs_a_second_person(library, reviewer, second_reviewer):
    with pytest.raises(Refused, match="not open"):
        Annotation.objects.write(current("fuse_a"), reviewer, "A note.").promote(second_reviewer)
    with pytest.raises(Refused, match="another reviewer"):
        Annotation.objects.write(current("fuse_a"), reviewer, "Do so.", guidance=True).promote(reviewer)


def test_a_release_shows_nothing_of_a_title_that_was_edited_out(propose, step, private_task, owner):
    proposal = propose("Tiles for Falcon", evidence=[step(2.0, None, direction="fusion", on=private_task)])
    released = proposal.edit(owner, replace(proposal.content, title="Tiles")).release(owner)
    assert "falcon" not in released.strategy.slug
    assert propose("Open tiles").strategy.slug.startswith("open_tiles_")


def test_an_edit_begun_in_private_stays_private_though_a_teammate_released_meanwhile(propose, team, owner, teammate):
    proposal = propose(team=team)
    proposal.edit(teammate, replace(proposal.content, title="Tiles")).release(teammate)
    assert proposal.edit(owner, replace(proposal.content, metric="Falcon's latency.")).team == team


def test_saving_a_team_only_task_does_not_take_back_edits_of_what_was_released(
    propose, step, private_task, owner, outsider
):
    released = propose(evidence=[step(2.0, None, direction="fusion", on=private_task)]).release(owner)
    edited = released.edit(outsider, replace(released.content, metric="Bytes."))
    private_task.save()
    assert edited in Revision.objects.visible_to(outsider)


def test_guidance_follows_its_strategy_through_merges_into_prompts_pages_and_exports(
    client, propose, ask, owner, reviewer
):
    first, second = propose("First"), propose("Second")
    second.promote(reviewer)
    Annotation.objects.write(first, owner, "Do so.", guidance=True).promote(reviewer)
    first.strategy.merge_into(second.strategy, reviewer)
    second.strategy.merge_into(current("fuse_a").strategy, reviewer)
    assert ask().guidance == ["On fuse_a: Do so."]
    document = exchange.export()
    assert [(entry.slug, entry.guidance) for entry in document.strategies if entry.guidance] == [("fuse_a", ["Do so."])]
    assert exchange.propose(document).proposed == 0
    client.force_login(owner)
    assert "Do so." in client.get(current("fuse_a").get_absolute_url()).text


def test_a_released_proposal_is_not_merged_into_a_strategy_of_one_team(propose, team, owner, reviewer):
    reviewer.teams.add(team)
    source, kept = propose(team=team), propose("Secret", team=team)
    source.promote(reviewer), kept.promote(reviewer)
    source.release(owner)
    with pytest.raises(Refused, match="one team"):
        source.strategy.merge_into(kept.strategy, reviewer)


def test_a_change_that_waited_in_the_queue_does_not_undo_a_retirement(step, reviewer):
    shipped = current("fuse_a")
    for _ in range(3):
        step("Wrong values.")
    pitfall = Revision.objects.open().get()
    shipped.strategy.retire(reviewer)
    with pytest.raises(Refused, match="retired after"):
        pitfall.promote(reviewer)
    shipped.restore(reviewer)
    pitfall.promote(reviewer)
    assert current("fuse_a") == pitfall
