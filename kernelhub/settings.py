"""Django settings, read from the environment. `manage.py` and `kernelhub` fill in DATABASE_URL when it is unset."""

import secrets

import environ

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
ALLOWED_HOSTS = env.list("KERNELHUB_HOSTS", default=["127.0.0.1", "localhost"])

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

DATABASES = {
    "default": {
        **env.db_url("DATABASE_URL", default="postgresql:///kernelhub"),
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
LLM_OPTIONS = env.json("KERNELHUB_LLM_OPTIONS", default={})
LLM_TIMEOUT = env.int("KERNELHUB_LLM_TIMEOUT", default=900)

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
