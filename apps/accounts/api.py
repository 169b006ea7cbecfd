"""What every endpoint shares: tokens, roles, pages and the reading of JSON."""

from typing import IO, Any

import msgspec
from drf_spectacular.contrib.knox_auth_token import KnoxTokenScheme
from knox.auth import TokenAuthentication
from rest_framework import exceptions, pagination, parsers, permissions
from rest_framework.request import Request

from apps.accounts.access import require
from apps.accounts.models import Role, Token, User


class ScopedTokenAuthentication(TokenAuthentication):
    def authenticate_credentials(self, token: bytes) -> tuple[User, Token]:
        if not token.replace(b"_", b"").isalnum():
            raise exceptions.AuthenticationFailed("Invalid token.")
        user, found = super().authenticate_credentials(token)
        found.note_use()
        user.role = min(user.role, found.scope)  # For this request alone: the API never saves this instance.
        return user, found


class TokenScheme(KnoxTokenScheme):
    """Defining this tells the schema how tokens are sent."""

    target_class = ScopedTokenAuthentication
    name = "token"


class EngineersWrite(permissions.IsAuthenticated):
    reads, writes = Role.VIEWER, Role.ENGINEER

    def has_permission(self, request: Request, view: object) -> bool:
        if request.user.is_authenticated:
            require_scoped(request, self.reads if request.method in permissions.SAFE_METHODS else self.writes)
        return super().has_permission(request, view)


class AdminsWrite(EngineersWrite):
    writes = Role.ADMIN


class Admins(AdminsWrite):
    reads = Role.ADMIN


def require_scoped(request: Request, role: Role) -> None:
    if request.auth and request.auth.scope < role:
        raise exceptions.PermissionDenied(f"This token's scope is “{request.auth.get_scope_display().lower()}”.")
    require(request.user, role)


class NewestFirst(pagination.CursorPagination):
    """A cursor costs the same on the last page as on the first, and skips nothing while rows arrive."""

    ordering = "-id"
    page_size = 50
    page_size_query_param = "limit"
    max_page_size = 200

    def decode_cursor(self, request: Request) -> pagination.Cursor | None:
        cursor = super().decode_cursor(request)
        if cursor and cursor.position is not None and not (cursor.position.isdecimal() and len(cursor.position) < 20):
            raise exceptions.NotFound(self.invalid_cursor_message)
        return cursor


class JsonParser(parsers.JSONParser):
    """Refuses lone surrogates, numbers out of range and endless nesting, which the standard parser passes on."""

    def parse(self, stream: IO[bytes], media_type: str | None = None, parser_context: object = None) -> Any:
        try:
            return msgspec.json.decode(stream.read())
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise exceptions.ParseError(f"The body is not usable JSON: {error}") from error
