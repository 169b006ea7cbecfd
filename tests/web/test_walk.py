"""Every URL, as everyone. A new URL fails here until RULES says who may use it."""

import re
from typing import NamedTuple

import pytest
from django.db import connection, transaction
from django.test.utils import CaptureQueriesContext
from django.urls import URLResolver, get_resolver, resolve, reverse
from django.utils.html import escape

from apps.benchmarks.models import Task
from benchmarks import pages
from tests.memory.verdicts import TASK
from tests.web.world import MARKUP, SECRET, finished_run

PEOPLE = ["anonymous", "viewer", "outsider", "reviewer", "owner", "admin"]
ANYONE, MEMBERS, ENGINEERS = set(PEOPLE), set(PEOPLE[1:]), set(PEOPLE[2:])
REVIEWERS, OWNERS, ADMINS = {"reviewer", "admin"}, {"owner", "admin"}, {"admin"}
TASK_SCOPED = {"task", "run", "kernel", "evaluation", "board", "annotation", "benched"}

METHODS = ("get", "post", "patch", "delete")
# Memory's pages take several verbs at one URL.
VERBS = {
    "memory:transition": {"annotate": ENGINEERS},
    "memory:kernel": {"annotate": ENGINEERS},
    "memory:annotation": {"edit": ENGINEERS}
    | dict.fromkeys(["promote", "request_changes", "reject", "retire"], REVIEWERS),
    "memory:revision": dict.fromkeys(["annotate", "release"], ENGINEERS)
    | dict.fromkeys(["promote", "request_changes", "reject", "retire", "restore", "merge", "refile"], REVIEWERS),
}


class Rule(NamedTuple):
    of: str = ""  # The thing in the world whose key the URL holds.
    get: set | None = MEMBERS  # None: the method is not offered.
    post: set | None = None
    patch: set | None = None
    delete: set | None = None


RULES = {
    "healthz": Rule(get=ANYONE),
    "metrics": Rule(get=ADMINS),
    "schema": Rule(get=ANYONE),
    "account_login": Rule(get=ANYONE),
    "account_inactive": Rule(get=ANYONE),
    "account_logout": Rule(),
    "join": Rule(get=ANYONE),
    "set_password": Rule(get=ANYONE),
    "account": Rule(post=MEMBERS),
    "account_change_password": Rule(),
    "account_set_password": Rule(),
    "revoke_token": Rule("token", get=None, post={"owner"}),
    "people": Rule(),
    "person": Rule("owner", ADMINS, ADMINS),
    "password_link": Rule("owner", None, ADMINS),
    "invite": Rule("", ADMINS, ADMINS),
    "revoke_invitation": Rule("invitation", None, ADMINS),
    "new_team": Rule("", ADMINS, ADMINS),
    "team": Rule("team", ADMINS, ADMINS),
    "home": Rule(),
    "workers": Rule(),
    "models": Rule(),
    "new_model": Rule("", ADMINS, ADMINS),
    "model": Rule("model", ADMINS, ADMINS),
    "remove_model": Rule("model", None, ADMINS),
    "new_draft": Rule("", ENGINEERS, ENGINEERS),
    "draft": Rule("draft", {"owner"}),
    "cancel_draft": Rule("draft", None, {"owner"}),
    "tasks": Rule(),
    "new_task": Rule("", ENGINEERS, ENGINEERS),
    "task": Rule("task", post=ENGINEERS),
    "revision": Rule("task", post=ENGINEERS),
    "task_settings": Rule("task", OWNERS, OWNERS),
    "revise": Rule("task", OWNERS, OWNERS),
    "download_task": Rule("task"),
    "new_kernel": Rule("task", ENGINEERS, ENGINEERS),
    "kernel": Rule("kernel"),
    "download_kernel": Rule("kernel"),
    "compare": Rule("kernel"),
    "incumbent": Rule("kernel", None, OWNERS),
    "edit_kernel": Rule("kernel", ENGINEERS, ENGINEERS),
    "evaluation": Rule("evaluation", post=REVIEWERS),
    "reinstate": Rule("evaluation", None, REVIEWERS),
    "boards": Rule(),
    "board": Rule("board"),
    "standings": Rule(),
    "strategy_standings": Rule(),
    "remeasure": Rule("board", None, ENGINEERS),
    "remeasure_all": Rule("", None, ENGINEERS),
    "runs": Rule(),
    "run": Rule("run"),
    "benches": Rule(),
    "bench": Rule("benched"),
    "step": Rule("run", post=OWNERS),
    "cancel_run": Rule("run", None, OWNERS),
    "resume_run": Rule("run", None, OWNERS),
    "export_run": Rule("run", post=ENGINEERS),
    "download_wheel": Rule("run"),
    "api:run-export": Rule("run", None, ENGINEERS),
    "api:run-wheel": Rule("run"),
    "hint_run": Rule("run", None, OWNERS),
    "api:me": Rule(),
    "api:queues": Rule(),
    "api:attention": Rule(),
    "api:spending": Rule(),
    "api:languagemodel-list": Rule("", ADMINS, ADMINS),
    "api:languagemodel-detail": Rule("model", ADMINS, patch=ADMINS, delete=ADMINS),
    "api:draft-list": Rule(post=ENGINEERS),
    "api:draft-detail": Rule("draft", {"owner"}),
    "api:draft-cancel": Rule("draft", None, {"owner"}),
    "api:board-measure-all": Rule("", None, ENGINEERS),
    "api:standings": Rule(),
    "api:task-list": Rule(post=ENGINEERS),
    "api:task-detail": Rule("task", patch=OWNERS),
    "api:task-revisions": Rule("task", post=OWNERS),
    "api:run-list": Rule(post=ENGINEERS),
    "api:run-detail": Rule("run"),
    "api:run-steps": Rule("run"),
    "api:run-step": Rule("run"),
    "api:run-cancel": Rule("run", None, OWNERS),
    "api:run-resume": Rule("run", None, OWNERS),
    "api:run-hint": Rule("run", None, OWNERS),
    "api:run-answer": Rule("run", None, OWNERS),
    "api:kernel-list": Rule(post=ENGINEERS),
    "api:kernel-detail": Rule("kernel"),
    "api:kernel-incumbent": Rule("kernel", None, OWNERS, delete=OWNERS),
    "api:kernel-download": Rule("kernel"),
    "api:kernel-propose": Rule("kernel", None, ENGINEERS),
    "api:evaluation-list": Rule(),
    "api:evaluation-detail": Rule("evaluation"),
    "api:evaluation-disqualify": Rule("evaluation", None, REVIEWERS),
    "api:evaluation-reinstate": Rule("evaluation", None, REVIEWERS),
    "api:board-list": Rule(),
    "api:board-detail": Rule("board"),
    "api:board-measure": Rule("board", None, ENGINEERS),
    "api:strategy-list": Rule(),
    "api:strategy-detail": Rule("strategy"),
    "api:device-list": Rule(),
    "api:device-detail": Rule("device"),
    "api:worker-list": Rule(),
    "api:worker-detail": Rule("worker"),
    "api:team-list": Rule(post=ADMINS),
    "api:team-detail": Rule("team", patch=ADMINS),
    "api:user-list": Rule(),
    "api:user-detail": Rule("owner", patch=ADMINS),
    "api:user-password": Rule("owner", None, ADMINS),
    "api:invitation-list": Rule("", ADMINS, ADMINS),
    "api:invitation-detail": Rule("invitation", ADMINS, delete=ADMINS),
    "api:token-list": Rule(post=MEMBERS),
    "api:token-detail": Rule("token", None, delete={"owner"}),
    "api:strategy-standings": Rule(),
    "memory:overview": Rule(),
    "memory:direction": Rule("direction"),
    "memory:transition": Rule("transition"),
    "memory:advise": Rule(),
    "memory:search": Rule(),
    "memory:strategy": Rule("strategy"),
    "memory:revision": Rule("proposal"),
    "memory:similar": Rule("proposal"),
    "memory:edit": Rule("proposal", ENGINEERS, ENGINEERS),
    "memory:propose": Rule("", ENGINEERS, ENGINEERS),
    "memory:queue": Rule(),
    "memory:audit": Rule(),
    "memory:annotation": Rule("annotation"),
    "memory:kernel": Rule("kernel"),
    "memory:winner": Rule("kernel", ENGINEERS, ENGINEERS),
}


def routes(patterns=None, prefix=""):
    """The name of each URL, and the names of its arguments."""
    for entry in get_resolver().url_patterns if patterns is None else patterns:
        if isinstance(entry, URLResolver):
            yield from routes(entry.url_patterns, f"{entry.namespace}:" if entry.namespace else prefix)
        else:
            yield f"{prefix}{entry.name}", list(entry.pattern.converters)


def named_urls(world):
    fixed = {"number": 1, "by": "suite", "uidb64": "MQ", "token": "spent", "secret": world.link.split("/")[2]}
    fixed |= {"key": world.token.token_key, "source": world.transition.source_id, "target": world.transition.target_id}
    for name, arguments in routes():
        if rule := RULES.get(name):
            values = {key: fixed.get(key) or getattr(getattr(world, rule.of), key) for key in arguments}
            yield name, reverse(name, kwargs=values)


def urls(world):
    return [(url, RULES[name]) for name, url in named_urls(world)]


def visit(client, method, url, data=None):
    with transaction.atomic():
        extra = {"content_type": "application/json"} if "/api/" in url and method != "get" else {}
        response = getattr(client, method)(url, data or {}, **extra)
        transaction.set_rollback(True)
    return response


def is_refusal(response):
    return response.status_code in (401, 403, 404) or response.get("Location", "").startswith("/login/")


def test_every_url_has_a_rule():
    assert {name for name, _ in routes()} == {*RULES, "mcp"}  # See test_mcp.


def test_the_benchmark_times_every_page_and_list_behind_the_sign_in():
    paths = [re.sub(r"{\w+}", "1", url).partition("?")[0] for url in (pages.FIXED + pages.SAMPLED).split()]
    untimed = {name for name, rule in RULES.items() if rule.get not in (None, ANYONE)}
    untimed -= {resolve(path).view_name for path in paths}
    single = {name for name in untimed if name.endswith("-detail")} | {"api:run-step", "api:kernel-download"}
    single |= {"bench", "model", "draft", "download_wheel", "api:run-wheel"}
    assert untimed - single == {"account_set_password"}  # It only redirects.


@pytest.mark.parametrize("who", PEOPLE)
def test_each_person_reaches_what_their_role_allows_and_markup_stays_text(client, world, request, who):
    if who != "anonymous":
        client.force_login(request.getfixturevalue(who))
    wrong = []
    for url, rule in urls(world):
        for method in METHODS:
            allowed = getattr(rule, method)
            if allowed is None and (method != "get" or who == "anonymous"):
                continue
            response = visit(client, method, url)
            if allowed is None:
                assert response.status_code in (403, 405), url
            elif is_refusal(response) == (who in allowed) or response.status_code in (405, 500):
                wrong.append((method, url, response.status_code))
            if response.get("Content-Type", "").startswith("text/html"):
                assert MARKUP not in response.text, url
                assert "&lt;/" not in response.text, url  # The hub's own markup, escaped by mistake.
                assert not re.search(r'<\w[^<>]*\s(style|on\w+)="|<script>|<style', response.text), url
    assert wrong == []


def test_each_verb_of_memorys_pages_needs_its_role(client, world, request):
    places, wrong = dict(named_urls(world)), []
    data = {"target": world.strategy.pk, "direction": world.direction.slug, "comment": MARKUP, "text": MARKUP}
    for who in PEOPLE:
        if who != "anonymous":
            client.force_login(request.getfixturevalue(who))
        for name, verbs in VERBS.items():
            for verb, allowed in verbs.items():
                response = visit(client, "post", places[name], {"action": verb, **data})
                if is_refusal(response) == (who in allowed) or response.status_code == 400 or MARKUP in response.text:
                    wrong.append((who, name, verb, response.status_code))
    assert wrong == []


def test_markup_in_strategies_and_annotations_is_shown_as_text(client, world, viewer):
    client.force_login(viewer)
    places = dict(named_urls(world))
    for name in ("direction", "transition", "search", "strategy", "revision", "queue", "audit", "annotation", "kernel"):
        assert escape(MARKUP) in client.get(places[f"memory:{name}"]).text, name
    for url in (f"/memory/advise/?task={world.task.pk}", "/memory/strategies/?q=alert", "/leaderboards/strategies/"):
        page = client.get(url).text
        assert escape(MARKUP) in page, url
        assert MARKUP not in page, url


@pytest.mark.parametrize("who", ["outsider", "reviewer", "admin"])
def test_a_team_only_task_leaves_no_trace_for_anyone_outside_the_team(client, world, request, who):
    world.task.visibility = "team"
    world.task.save()
    client.force_login(request.getfixturevalue(who))
    for url, rule in urls(world):
        for method in METHODS:
            if getattr(rule, method) is not None:
                response = visit(client, method, url)
                assert SECRET not in response.text, url
                assert str(world.kernel) not in response.text, url
                assert rule.of not in TASK_SCOPED or response.status_code == 404, (method, url)
    for kind in ("tasks", "runs", "kernels", "evaluations", "boards"):
        assert client.get(f"/api/v1/{kind}/").json()["results"] == []
    for export in ("/leaderboards/", "/leaderboards/by/team/", "/leaderboards/by/person/", "/leaderboards/by/model/"):
        assert len(client.get(export, {"format": "csv"}).text.splitlines()) == 1


def test_its_team_still_sees_all_of_a_team_only_task(client, world, teammate):
    world.task.visibility = "team"
    world.task.save()
    client.force_login(teammate)
    for url, rule in urls(world):
        if rule.of in TASK_SCOPED and rule.get and not url.endswith("/wheel/"):  # It has not been exported.
            assert client.get(url).status_code == 200, url
    for url in ("/", "/tasks/", "/runs/", "/leaderboards/", "/leaderboards/by/suite/", "/api/v1/tasks/"):
        assert SECRET in client.get(url).text, url


def test_no_page_takes_more_queries_as_the_hub_fills(client, world, owner, team):
    def queries():
        counts = {}
        for url, rule in urls(world):
            if rule.get and "owner" in rule.get and "/join/" not in url:
                with CaptureQueriesContext(connection) as captured:
                    client.get(url)
                counts[url] = len(captured)
        return counts

    client.force_login(owner)
    before = queries()
    for number in range(3):
        finished_run(world.revision, owner)
        finished_run(Task.objects.create(name=f"Task {number}", team=team, author=owner).revise(TASK), owner)
    assert {url: (before[url], count) for url, count in queries().items() if count > before[url]} == {}


@pytest.mark.parametrize("value", ["\0", "9" * 400, "-1", "NaN", "%"])
def test_no_value_in_a_query_string_breaks_a_page(client, world, owner, value):
    client.force_login(owner)
    names = "q suite team device precision status kind author page with example task kernel draft digest cursor limit"
    for url, rule in urls(world):
        if rule.get and (not rule.of or "compare" in url) and "schema" not in url:
            assert client.get(url, dict.fromkeys(names.split(), value)).status_code < 500, url
