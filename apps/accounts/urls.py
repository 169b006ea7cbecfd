from urllib.parse import urljoin

from allauth.account import views as allauth
from csp.decorators import csp_update
from django.conf import settings
from django.contrib.auth.views import PasswordResetConfirmView
from django.urls import URLPattern, URLResolver, include, path, reverse_lazy
from django.views.generic import RedirectView

from apps.accounts import views

# Browsers hold a form's redirects to `form-action` too, and a provider may sign people in on any of its hosts.
offers_sso = csp_update({"form-action": ["https:", urljoin(settings.OIDC_ISSUER, "/")]} if settings.OIDC_ISSUER else {})

set_password = PasswordResetConfirmView.as_view(
    template_name="accounts/set_password.html", post_reset_login=True, success_url=reverse_lazy("home")
)

urlpatterns: list[URLPattern | URLResolver] = [
    path("login/", offers_sso(allauth.login), name="account_login"),
    path("login/inactive/", allauth.account_inactive, name="account_inactive"),
    path("logout/", allauth.logout, name="account_logout"),
    path("join/<slug:secret>/", offers_sso(views.join), name="join"),
    path("password/<slug:uidb64>/<slug:token>/", set_password, name="set_password"),
    path("account/", offers_sso(views.account), name="account"),
    path("account/password/", allauth.password_change, name="account_change_password"),
    path("account/password/none/", RedirectView.as_view(pattern_name="account"), name="account_set_password"),
    path("account/tokens/<slug:key>/revoke/", views.revoke_token, name="revoke_token"),
    path("people/", views.people, name="people"),
    path("people/<int:pk>/", views.person, name="person"),
    path("people/<int:pk>/password/", views.password_link, name="password_link"),
    path("people/invite/", views.invite, name="invite"),
    path("people/invitations/<int:pk>/revoke/", views.revoke_invitation, name="revoke_invitation"),
    path("people/teams/new/", views.team, name="new_team"),
    path("people/teams/<int:pk>/", views.team, name="team"),
]
if settings.OIDC_ISSUER:
    urlpatterns.append(path("", include("apps.accounts.oidc")))
