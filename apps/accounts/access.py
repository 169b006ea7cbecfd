from collections.abc import Callable
from functools import wraps
from typing import Any

from django.core.exceptions import PermissionDenied
from django.http import HttpRequest, HttpResponseBase, QueryDict
from django_htmx.middleware import HtmxDetails

from apps.accounts.models import Role, User

View = Callable[..., HttpResponseBase]


class Request(HttpRequest):
    """What a view receives once the middleware has required a sign-in."""

    user: User
    htmx: HtmxDetails


def submitted(request: HttpRequest) -> QueryDict | None:
    """The data to bind a form to: none, unless this is a POST."""
    return request.POST if request.method == "POST" else None


def require(user: User, role: Role) -> None:
    if not user.has_role(role):
        raise PermissionDenied(f"This needs the {role.label.lower()} role. An admin can give it to you.")


def requires(role: Role) -> Callable[[View], View]:
    def decorate(view: View) -> View:
        @wraps(view)
        def checked(request: Request, *args: Any, **kwargs: Any) -> HttpResponseBase:
            require(request.user, role)
            return view(request, *args, **kwargs)

        return checked

    return decorate
