"""Django settings, read from the environment. `manage.py` and `kernelhub` fill in DATABASE_URL when it is unset."""

import os
import secrets
from typing import Annotated, Any
from urllib.parse import urlsplit

import environ
import msgspec
from django.core.exceptions import ImproperlyConfigured

from apps.accounts.settings import *  # noqa: F403
from apps.accounts.settings import DOOR_APPS
from kernelhub import paths

env = environ.Env()

HOME = paths.home()
EXAMPLES_DIR = paths.ASSETS / "examples"

if not (HOME / "secret-key").exists():
    paths.write_private(HOME / "secret-key", secrets.token_urlsafe(48))
SECRET_KEY = (HOME / "secret-key").read_text()

DEBUG = env.bool("KERNELHUB_DEBUG", default=False)
ALLOWED_HOSTS = ["127.0.0.1", "localhost"]

PUBLIC_URL = env.str("KERNELHUB_URL", default="").strip().rstrip("/")
if PUBLIC_URL:
    _public = urlsplit(PUBLIC_URL)
    if _public.scheme not in ("http", "https") or not _public.hostname or _public.path:
        raise ImproperlyConfigured("KERNELHUB_URL must be an address with no path, such as https://hub.example.org.")
    ALLOWED_HOSTS.append(_public.hostname)
    CSRF_TRUSTED_ORIGINS = [PUBLIC_URL]
if PUBLIC_URL.startswith("https://"):
    SECURE_PROXY_SSL_HEADER = ("HTTP_X_FORWARDED_PROTO", "https")
    SECURE_SSL_REDIRECT = SESSION_COOKIE_SECURE = CSRF_COOKIE_SECURE = True
    SECURE_REDIRECT_EXEMPT = ["^healthz$"]
    SECURE_HSTS_SECONDS = 365 * 24 * 3600
    # What other hosts of the domain do is for its owner to decide.
    SILENCED_SYSTEM_CHECKS = ["security.W005", "security.W021"]

INSTALLED_APPS = [
    "django.contrib.auth",
    "django.contrib.contenttypes",
    "django.contrib.humanize",
    "django.contrib.messages",
    "django.contrib.postgres",
    "django.contrib.sessions",
    "django.contrib.staticfiles",
    "django_htmx",
    "django_q",
    "template_partials",
    *DOOR_APPS,
    "apps.accounts",
    "apps.benchmarks",
    "apps.memory",
    "apps.optimizer",
]

MIDDLEWARE = [
    "django.middleware.security.SecurityMiddleware",
    "whitenoise.middleware.WhiteNoiseMiddleware",
    "csp.middleware.CSPMiddleware",
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.middleware.common.CommonMiddleware",
    "django.middleware.csrf.CsrfViewMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "django.contrib.auth.middleware.LoginRequiredMiddleware",
    "django.contrib.messages.middleware.MessageMiddleware",
    "django.middleware.clickjacking.XFrameOptionsMiddleware",
    "django_htmx.middleware.HtmxMiddleware",
    "allauth.account.middleware.AccountMiddleware",
]

ROOT_URLCONF = "kernelhub.urls"
WSGI_APPLICATION = "kernelhub.wsgi.application"

TEMPLATES = [
    {
        "BACKEND": "django.template.backends.django.DjangoTemplates",
        "DIRS": [paths.ASSETS / "templates"],
        "APP_DIRS": True,
        "OPTIONS": {
            "context_processors": [
                "django.template.context_processors.request",
                "django.contrib.auth.context_processors.auth",
                "django.contrib.messages.context_processors.messages",
            ],
        },
    },
]

_DATABASE_URL = os.environ.get("DATABASE_URL") or "postgresql:///kernelhub"
if not _DATABASE_URL.startswith(("postgres://", "postgresql://")):
    raise ImproperlyConfigured("DATABASE_URL must name a PostgreSQL database: postgresql://USER:PASSWORD@HOST/NAME")
_DATABASE = env.db_url_config(_DATABASE_URL)
# A server that has vanished is noticed in seconds, and not after TCP's minutes or hours.
_PATIENCE = {"connect_timeout": 20, "keepalives_idle": 10, "keepalives_interval": 5, "tcp_user_timeout": 25_000}
DATABASES = {
    "default": {
        **_DATABASE,
        "OPTIONS": _PATIENCE | _DATABASE.get("OPTIONS", {}),
        "CONN_MAX_AGE": 600,
        "CONN_HEALTH_CHECKS": True,
    }
}
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"

AUTH_USER_MODEL = "accounts.User"

STATIC_URL = "static/"
STATICFILES_DIRS = [paths.ASSETS / "static"]
WHITENOISE_USE_FINDERS = True

CONTENT_SECURITY_POLICY = {
    "DIRECTIVES": {
        "default-src": ["'self'"],
        "base-uri": ["'none'"],
        "form-action": ["'self'"],
        "frame-ancestors": ["'none'"],
        "object-src": ["'none'"],
    }
}

Q_CLUSTER = {
    "name": "hub",
    "broker_class": "apps.optimizer.broker.LeasingBroker",
    "timeout": 3 * 3600,  # A last resort: the judge and the LLM client have limits of their own.
    "retry": 3 * 3600,  # Unused, but django-q warns unless it covers the timeout.
    "cache": "none",
    "recycle": 0,
    "save_limit": -1,
    "scheduler": False,
}

# The key itself is read only where a call is made, so that no debug page or settings dump can hold it.
_HAS_LLM = any(env.str(name, default="").strip() for name in ("OPENAI_API_KEY", "OPENAI_BASE_URL"))
LLM_MODEL = (env.str("KERNELHUB_MODEL", default="").strip() or "gpt-5") if _HAS_LLM else ""


def _json_setting(name: str, kind: Any, default: Any, example: str) -> Any:
    try:
        return msgspec.json.decode(os.fsencode(text), type=kind) if (text := os.environ.get(name)) else default
    except msgspec.DecodeError as error:
        raise ImproperlyConfigured(f"{name} should be like {example}. {error}") from error


LLM_OPTIONS = _json_setting("KERNELHUB_LLM_OPTIONS", dict[str, Any], {}, '{"max_tokens": 8192}')
_Dollars = Annotated[float, msgspec.Meta(ge=0, le=10_000)]
LLM_PRICE = _json_setting("KERNELHUB_LLM_PRICE", tuple[_Dollars, _Dollars], None, "[1.25, 10]")
LLM_TIMEOUT = _json_setting("KERNELHUB_LLM_TIMEOUT", Annotated[float, msgspec.Meta(gt=0, le=2400)], 900, "900")

LOGGING = {
    "version": 1,
    "disable_existing_loggers": False,
    "formatters": {"plain": {"format": "%(asctime)s %(levelname)s %(message)s", "datefmt": "%Y-%m-%dT%H:%M:%SZ"}},
    "handlers": {"stderr": {"class": "logging.StreamHandler", "formatter": "plain"}},
    "root": {"handlers": ["stderr"], "level": "WARNING"},
    "loggers": {"django": {"handlers": [], "level": "ERROR"}},
}

USE_I18N = False
TIME_ZONE = "UTC"
