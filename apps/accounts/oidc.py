"""Single sign-on. Imported only where KERNELHUB_OIDC_ISSUER is set."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import requests
from allauth.core.exceptions import ImmediateHttpResponse
from allauth.socialaccount.adapter import DefaultSocialAccountAdapter
from allauth.socialaccount.models import SocialAccount, SocialLogin
from allauth.socialaccount.providers.openid_connect import views
from django.conf import settings
from django.db import transaction
from django.http import HttpRequest, HttpResponse
from django.shortcuts import render
from django.urls import path, reverse
from django.views.generic import RedirectView

from apps.accounts.models import Invitation, InvitationSpent, User


class SocialAdapter(DefaultSocialAccountAdapter):
    def is_open_for_signup(self, request: HttpRequest, sociallogin: SocialLogin) -> bool:
        """The provider says who someone is. An invitation, or a verified address of ours, says that they belong."""
        domains = {entry.email.rpartition("@")[2].lower() for entry in sociallogin.email_addresses if entry.verified}
        return bool(_invitation(request) or domains.intersection(settings.OIDC_DOMAINS))

    @transaction.atomic
    def save_user(self, request: HttpRequest, sociallogin: SocialLogin, form: None = None) -> User:
        invitation = _invitation(request)
        try:
            if not self.is_open_for_signup(request, sociallogin):
                raise InvitationSpent
            user = super().save_user(request, sociallogin, form)
            if invitation:
                invitation.admit(user)
        except InvitationSpent:
            raise ImmediateHttpResponse(render(request, "accounts/spent.html", status=404)) from None
        return user

    def get_connect_redirect_url(self, request: HttpRequest, socialaccount: SocialAccount) -> str:
        return reverse("account")


def _invitation(request: HttpRequest) -> Invitation | None:
    return Invitation.objects.open().filter(pk=request.session.get("invitation", 0)).first()


def _explained(view: Callable[..., HttpResponse]) -> Callable[..., HttpResponse]:
    @wraps(view)
    def explained(request: HttpRequest, **kwargs: Any) -> HttpResponse:
        try:
            return view(request, **kwargs)
        except requests.RequestException as error:
            context = {"auth_error": {"exception": error}}
            return render(request, "socialaccount/authentication_error.html", context, status=502)

    return explained


urlpatterns = [
    path("oidc/<slug:provider_id>/login/", _explained(views.login), name="openid_connect_login"),
    path("oidc/<slug:provider_id>/callback/", _explained(views.callback), name="openid_connect_callback"),
    path("oidc/cancelled/", RedirectView.as_view(pattern_name="home"), name="socialaccount_login_cancelled"),
]
