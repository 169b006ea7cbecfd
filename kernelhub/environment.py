"""Reads settings from the environment. An error names the variable, and never quotes what may be a secret."""

import os
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

import environ
import msgspec
from django.core.exceptions import ImproperlyConfigured


def text(name: str, *, required: bool = False) -> str:
    """Taken literally: django-environ would read a leading `$` as the name of another variable."""
    if not (value := os.environ.get(name, "").strip()) and required:
        raise ImproperlyConfigured(f"Set {name}.")
    return value


def json(name: str, kind: Any, default: Any, example: str) -> Any:
    try:
        return msgspec.json.decode(os.fsencode(value), type=kind) if (value := text(name)) else default
    except msgspec.DecodeError as error:
        raise ImproperlyConfigured(f"{name} should be like {example}. {error}") from error


def public_host(url: str) -> str:
    with suppress(ValueError):
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and not parts.path:
            return parts.hostname
    raise ImproperlyConfigured("KERNELHUB_URL must be an address with no path, such as https://hub.example.org.")


def database(url: str) -> dict[str, Any]:
    with suppress(ValueError):
        found = environ.Env.db_url_config(url) if url.startswith(("postgres://", "postgresql://")) else {}
        name = found.get("NAME") or found.get("OPTIONS", {}).get("service")
        if name and "@" not in name:  # Else it is the rest of a password with a slash.
            return dict(found)
    raise ImproperlyConfigured(
        "DATABASE_URL must name a PostgreSQL database: postgresql://USER:PASSWORD@HOST/NAME. "
        "In the password, write / as %2F and ? as %3F."
    )
