"""Django settings, read from the environment. `manage.py` and `kernelhub` fill in DATABASE_URL when it is unset."""

import logging
import secrets
from typing import Annotated, Any

import msgspec

from apps.accounts.settings import *  # noqa: F403
from apps.accounts.settings import DOOR_APPS
from kernelhub import environment, paths

HOME = paths.home()
EXAMPLES_DIR = paths.ASSETS / "examples"

if not (HOME / "secret-key").exists():
    paths.write_private(HOME / "secret-key", secrets.token_urlsafe(48))
SECRET_KEY = (HOME / "secret-key").read_text()

DEBUG = environment.text("KERNELHUB_DEBUG").lower() in ("1", "true", "on", "ok", "y", "yes")
ALLOWED_HOSTS = ["127.0.0.1", "localhost"]

PUBLIC_URL = environment.text("KERNELHUB_URL").rstrip("/").lower()
if PUBLIC_URL:
    ALLOWED_HOSTS.append(environment.public_host(PUBLIC_URL))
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

_DATABASE = environment.database(environment.text("DATABASE_URL") or "postgresql:///kernelhub")
# A server that has vanished is noticed in seconds, and not after TCP's minutes or hours.
_PATIENCE = {"connect_timeout": 20, "keepalives_idle": 10, "keepalives_interval": 5, "tcp_user_timeout": 25_000}
DATABASES = {
    "default": {
        **_DATABASE,
        "OPTIONS": {"application_name": "kernelhub"} | _PATIENCE | _DATABASE.get("OPTIONS", {}),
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
_HAS_LLM = any(map(environment.text, ("OPENAI_API_KEY", "OPENAI_BASE_URL")))
LLM_MODEL = (environment.text("KERNELHUB_MODEL") or "gpt-5") if _HAS_LLM else ""
LLM_OPTIONS = environment.json("KERNELHUB_LLM_OPTIONS", dict[str, Any], {}, '{"max_tokens": 8192}')
_Dollars = Annotated[float, msgspec.Meta(ge=0, le=10_000)]
LLM_PRICE = environment.json("KERNELHUB_LLM_PRICE", tuple[_Dollars, _Dollars], None, "[1.25, 10]")
LLM_TIMEOUT = environment.json("KERNELHUB_LLM_TIMEOUT", Annotated[float, msgspec.Meta(gt=0, le=2400)], 900, "900")


def _name_our_setting(record: logging.LogRecord) -> bool:
    """Django would advise ALLOWED_HOSTS, under a traceback."""
    cause = record.getMessage().partition(" You may need")[0]
    record.msg, record.args, record.exc_info = "%s The hub's name comes from KERNELHUB_URL.", (cause,), None
    return True


LOGGING = {
    "version": 1,
    "disable_existing_loggers": False,
    "formatters": {"plain": {"format": "%(asctime)s %(levelname)s %(message)s", "datefmt": "%Y-%m-%dT%H:%M:%SZ"}},
    "handlers": {"stderr": {"class": "logging.StreamHandler", "formatter": "plain"}},
    "root": {"handlers": ["stderr"], "level": "WARNING"},
    "loggers": {
        "django": {"handlers": [], "level": "ERROR"},
        "django.security.DisallowedHost": {"filters": [_name_our_setting]},
    },
}

USE_I18N = False
TIME_ZONE = "UTC"
