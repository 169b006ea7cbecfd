from datetime import timedelta

import pytest
from django.test import Client

from apps.accounts.models import Role, Scope, Token, User
from tests.web.browser import PASSWORD
from tests.web.world import bearer


def call(headers, method, path, **body):
    return getattr(Client(), method)(f"/api/v1/{path}/", body, content_type="application/json", headers=headers)


def holding(answer):
    return {"Authorization": f"Bearer {answer.json()['secret']}"}


@pytest.fixture
def boss(admin):
    return bearer(admin, Scope.ADMIN)


def test_an_admin_makes_a_team_and_invites_someone_into_it(client, boss):
    team = call(boss, "post", "teams", name="Training").json()["id"]
    assert "name" in call(boss, "post", "teams", name="Training").json()
    link = call(boss, "post", "invitations", invitee="Newcomer", role="reviewer", teams=[team]).json()["link"]
    assert ["link" in row for row in call(boss, "get", "invitations").json()["results"]] == [False]
    client.post(link, {"username": "newcomer", "password1": PASSWORD, "password2": PASSWORD})
    [person] = call(boss, "get", "people", username="newcomer").json()["results"]
    assert (person["role"], person["teams"]) == ("reviewer", [team])
    assert call(boss, "get", "invitations").json()["results"] == []


def test_a_revoked_invitation_admits_nobody(client, boss):
    sent = call(boss, "post", "invitations", invitee="Newcomer").json()
    assert (sent["role"], client.get(sent["link"]).status_code) == ("engineer", 200)
    call(boss, "delete", f"invitations/{sent['id']}")
    assert client.get(sent["link"]).status_code == 404


def test_an_admin_changes_others_but_cannot_lock_themselves_out(boss, admin, owner, team):
    theirs = bearer(owner)
    assert call(boss, "patch", f"people/{owner.pk}", role="viewer").json()["teams"] == [team.pk]
    assert call(theirs, "get", "me").json()["role"] == "viewer"
    assert (
        "password" in Client().get(call(boss, "post", f"people/{owner.pk}/password").json()["link"], follow=True).text
    )
    call(boss, "patch", f"people/{owner.pk}", is_active=False)
    assert call(theirs, "get", "me").status_code == 401
    for change in ({"role": "viewer"}, {"is_active": False}):
        assert call(boss, "patch", f"people/{admin.pk}", **change).status_code == 400
    assert User.objects.get(pk=admin.pk).has_role(Role.ADMIN)


def test_an_admins_token_of_a_lower_scope_manages_nobody(admin, owner):
    lower = bearer(admin, Scope.REVIEW)
    assert call(lower, "patch", f"people/{owner.pk}", role="admin").status_code == 403
    assert call(lower, "post", "invitations", invitee="Newcomer").status_code == 403
    assert call(lower, "post", "tokens", name="More", scope="admin").status_code == 403


def test_a_token_made_by_a_token_ends_with_it(owner):
    first = bearer(owner, Scope.SUBMIT, expiry=timedelta(days=2))
    maker = Token.objects.get()
    made = call(first, "post", "tokens", name="CI", scope="read", days=30)
    assert call(holding(made), "get", "me").json()["role"] == "viewer"
    assert Token.objects.get(name="CI").expiry == maker.expiry
    assert made.json()["secret"] not in call(first, "get", "tokens").text
    assert call(holding(made), "delete", f"tokens/{maker.token_key}").status_code == 404
    assert call(first, "delete", f"tokens/{maker.token_key}").status_code == 204
    assert call(holding(made), "get", "me").status_code == 401
