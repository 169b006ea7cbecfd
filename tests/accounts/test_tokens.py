import re
from datetime import timedelta

import pytest
from django.test import Client

from apps.accounts.models import Role, Scope, Token, User
from tests.memory.verdicts import TASK
from tests.web.world import bearer


def me(headers):
    return Client().get("/api/v1/me/", headers=headers)


def add_task(client, headers=None):
    return client.post("/api/v1/tasks/", {"name": "Norm", "source": TASK}, "application/json", headers=headers)


def test_a_token_is_shown_once_works_and_can_be_revoked(client, owner):
    client.force_login(owner)
    page = client.post("/account/", {"name": "CI", "scope": Scope.SUBMIT, "days": 30}).text
    secret = re.search(r'id="secret" value="([^"]+)"', page)[1]
    headers = {"Authorization": f"Bearer {secret}"}
    assert secret not in client.get("/account/").text + str(list(Token.objects.values()))
    assert me(headers).json()["username"] == "owner"
    assert Token.objects.get().last_used_at
    client.post(f"/account/tokens/{Token.objects.get().token_key}/revoke/")
    assert me(headers).status_code == 401


def test_a_token_acts_in_the_lower_of_its_scope_and_its_owners_role(client, admin, viewer):
    assert me(bearer(admin, Scope.SUBMIT)).json()["role"] == "engineer"
    assert "scope is “read”" in add_task(client, bearer(admin, Scope.READ)).json()["detail"]
    assert "engineer role" in add_task(client, bearer(viewer, Scope.SUBMIT)).json()["detail"]
    assert User.objects.get(pk=admin.pk).role == Role.ADMIN


def test_nobody_is_offered_a_scope_above_their_role(client, owner):
    client.force_login(owner)
    assert "scope" in client.post("/account/", {"name": "CI", "scope": Scope.REVIEW, "days": 1}).context["form"].errors


def test_a_token_ends_with_its_time_or_its_account(owner):
    expired, live = bearer(owner, expiry=timedelta(seconds=-1)), bearer(owner)
    assert (me(expired).status_code, me(live).status_code) == (401, 200)
    User.objects.update(is_active=False)
    assert me(live).status_code == 401


@pytest.mark.parametrize("header", ["Bearer", "Bearer kh_nope", "Bearer \xff\xfe", "Bearer a\0b", "Bearer a b"])
def test_a_mangled_token_is_refused(db, header):
    assert me({"Authorization": header}).status_code == 401


def test_a_token_opens_no_page(client, admin):
    assert client.get("/account/", headers=bearer(admin)).url.startswith("/login/")


def test_a_session_cannot_write_through_the_api_without_its_csrf_token(owner):
    browser = Client(enforce_csrf_checks=True)
    browser.force_login(owner)
    assert add_task(browser).status_code == 403
