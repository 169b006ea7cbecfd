import re
from datetime import timedelta

import pytest
from django.test import Client
from django.utils import timezone

from apps.accounts.models import Invitation, InvitationSpent, Role, Team, User
from tests.web.browser import PASSWORD


def join(link, username="ada", password=PASSWORD, **extra):
    return Client().post(link, {"username": username, "password1": password, "password2": password, **extra})


def link_in(response):
    return re.search(r'id="secret" value="http://testserver([^"]+)"', response.text)[1]


def sign_in(client, name, password):
    return client.post("/login/", {"login": name, "password": password})


def test_health_needs_no_sign_in(client, db):
    assert client.get("/healthz").text == "ok"


def test_a_new_hub_has_no_account_and_no_way_to_sign_up(client, db):
    assert not User.objects.exists()
    assert join("/join/guess/").status_code == 404


def test_the_first_link_creates_one_admin_and_then_no_more(db):
    link = Invitation.objects.first_admin_link()
    assert join(link).url == "/"
    assert join(link, "eve").status_code == 404
    assert list(User.objects.values_list("username", "role")) == [("ada", Role.ADMIN)]
    assert Invitation.objects.first_admin_link() is None


def test_a_new_first_link_voids_the_one_before(db):
    old, new = Invitation.objects.first_admin_link(), Invitation.objects.first_admin_link()
    assert (join(old).status_code, join(new).status_code) == (404, 302)


def test_the_first_link_lapses_once_an_admin_exists_by_other_means(db):
    link = Invitation.objects.first_admin_link()
    User.objects.create_user("root", role=Role.ADMIN)
    assert join(link).status_code == 404


@pytest.mark.parametrize("fields", [{"password": "short"}, {"username": "OWNER"}, {"username": "a\0b"}])
def test_a_refused_form_does_not_spend_the_link(owner, fields):
    link = Invitation.objects.first_admin_link()
    assert join(link, **fields).context["form"].errors
    assert join(link).status_code == 302


def test_an_invitation_gives_its_role_and_teams_and_stores_no_secret(client, admin, team):
    client.force_login(admin)
    link = link_in(client.post("/people/invite/", {"invitee": "Ada", "role": Role.REVIEWER, "teams": [team.pk]}))
    assert link.split("/")[2] not in str(list(Invitation.objects.values()))
    join(link, role=Role.ADMIN)
    ada = User.objects.get(username="ada")
    assert (ada.role, list(ada.teams.all())) == (Role.REVIEWER, [team])


def test_an_invitation_ends_with_age_or_with_its_sender(admin):
    old = Invitation(sender=admin, expires_at=timezone.now() - timedelta(seconds=1)).issue()
    fresh = Invitation(sender=admin).issue()
    assert (Client().get(old).status_code, Client().get(fresh).status_code) == (404, 200)
    User.objects.update(is_active=False)
    assert Client().get(fresh).status_code == 404


def test_two_people_who_opened_one_invitation_do_not_both_get_in(admin):
    Invitation(sender=admin).issue()
    first, second = Invitation.objects.get(), Invitation.objects.get()
    first.admit(User(username="ada"))
    with pytest.raises(InvitationSpent):
        second.admit(User(username="eve"))
    assert not User.objects.filter(username="eve").exists()


def test_five_wrong_passwords_lock_out_the_right_one_too(client, owner, teammate):
    for _ in range(5):
        assert "wrong" in sign_in(client, "owner", "guess").text
    assert "Too many failed sign-ins" in sign_in(client, "owner", "password").text
    assert sign_in(client, "teammate", "password").url == "/"


def test_signing_in_returns_to_the_page_asked_for_but_never_to_another_site(owner):
    for target, expected in [("/runs/", "/runs/"), ("https://example.org/", "/")]:
        assert Client().post("/login/", {"login": "owner", "password": "password", "next": target}).url == expected


def test_closing_an_account_ends_its_sessions(client, admin, owner):
    theirs = Client()
    theirs.force_login(owner)
    client.force_login(admin)
    client.post(f"/people/{owner.pk}/", {"role": Role.ENGINEER})
    assert theirs.get("/").url.startswith("/login/")
    assert sign_in(theirs, "owner", "password").url == "/login/inactive/"


def test_an_admin_cannot_lock_themselves_out(client, admin, team):
    client.force_login(admin)
    client.post(f"/people/{admin.pk}/", {"role": Role.VIEWER, "teams": [team.pk]})
    admin.refresh_from_db()
    assert admin.has_role(Role.ADMIN)
    assert admin.teams.get() == team


def test_a_password_link_from_an_admin_works_once(client, admin, owner):
    client.force_login(admin)
    link, theirs = link_in(client.post(f"/people/{owner.pk}/password/")), Client()
    theirs.post(theirs.get(link).url, {"new_password1": PASSWORD, "new_password2": PASSWORD})
    assert sign_in(Client(), "owner", PASSWORD).url == "/"
    assert "no longer works" in Client().get(link).text


def test_people_change_their_own_password(client, owner):
    client.force_login(owner)
    client.post("/account/password/", {"oldpassword": "password", "password1": PASSWORD, "password2": PASSWORD})
    assert sign_in(Client(), "owner", PASSWORD).url == "/"


def test_an_admin_creates_teams_with_distinct_names(client, admin):
    client.force_login(admin)
    assert [client.post("/people/teams/new/", {"name": "Vision"}).status_code for _ in range(2)] == [302, 200]
    assert Team.objects.get().name == "Vision"
