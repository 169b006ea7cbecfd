"""The settings of sign-in and of the REST API. `kernelhub.settings` takes them all in."""

from typing import Annotated

import msgspec

from kernelhub import environment, paths

DOOR_APPS = ["allauth", "allauth.account", "django_filters", "drf_spectacular", "knox", "rest_framework"]

AUTHENTICATION_BACKENDS = ["allauth.account.auth_backends.AuthenticationBackend"]
AUTH_PASSWORD_VALIDATORS = [
    {"NAME": "django.contrib.auth.password_validation.MinimumLengthValidator", "OPTIONS": {"min_length": 10}},
    {"NAME": "django.contrib.auth.password_validation.CommonPasswordValidator"},
    {"NAME": "django.contrib.auth.password_validation.UserAttributeSimilarityValidator"},
]
LOGIN_URL = "account_login"
LOGIN_REDIRECT_URL = "home"
# Browsers share cookies between the ports of one host, so Django's default names would clash with other apps'.
SESSION_COOKIE_NAME = "kernelhub_session"
CSRF_COOKIE_NAME = "kernelhub_csrf"

ACCOUNT_ADAPTER = "apps.accounts.adapter.AccountAdapter"
ACCOUNT_EMAIL_VERIFICATION = "none"
ACCOUNT_LOGOUT_REDIRECT_URL = LOGIN_URL
ACCOUNT_SESSION_REMEMBER = True
ALLAUTH_TRUSTED_PROXY_COUNT = environment.json("KERNELHUB_PROXIES", Annotated[int, msgspec.Meta(ge=0)], 0, "1")
# Failed sign-ins are counted here, where all web processes of a host see them.
CACHES = {
    "default": {
        "BACKEND": "django.core.cache.backends.filebased.FileBasedCache",
        "LOCATION": paths.home() / "web-cache",
        "OPTIONS": {"MAX_ENTRIES": 10_000},
    }
}

OIDC_ISSUER = environment.text("KERNELHUB_OIDC_ISSUER").rstrip("/")
OIDC_DOMAINS = environment.text("KERNELHUB_OIDC_DOMAINS").lower().replace(",", " ").split()
if OIDC_ISSUER:
    DOOR_APPS += ["allauth.socialaccount", "allauth.socialaccount.providers.openid_connect"]
    ACCOUNT_UNIQUE_EMAIL = False  # An address never identifies an account here.
    SOCIALACCOUNT_ADAPTER = "apps.accounts.oidc.SocialAdapter"
    _provider = {
        "provider_id": "sso",
        "name": "single sign-on",
        "client_id": environment.text("KERNELHUB_OIDC_CLIENT_ID", required=True),
        "secret": environment.text("KERNELHUB_OIDC_CLIENT_SECRET"),
        "settings": {"server_url": OIDC_ISSUER, "oauth_pkce_enabled": True},
    }
    SOCIALACCOUNT_PROVIDERS = {"openid_connect": {"APPS": [_provider]}}

KNOX_TOKEN_MODEL = "accounts.Token"
MIGRATION_MODULES = {"knox": None}  # They would create the table of the model that ours replaces.
REST_KNOX = {"AUTH_HEADER_PREFIX": "Bearer", "TOKEN_PREFIX": "kh_"}

REST_FRAMEWORK = {
    "DEFAULT_AUTHENTICATION_CLASSES": [
        "apps.accounts.api.ScopedTokenAuthentication",
        "rest_framework.authentication.SessionAuthentication",
    ],
    "DEFAULT_FILTER_BACKENDS": ["django_filters.rest_framework.DjangoFilterBackend"],
    "DEFAULT_METADATA_CLASS": None,
    "DEFAULT_PAGINATION_CLASS": "apps.accounts.api.NewestFirst",
    "DEFAULT_PARSER_CLASSES": ["apps.accounts.api.JsonParser"],
    "DEFAULT_PERMISSION_CLASSES": ["apps.accounts.api.EngineersWrite"],
    "DEFAULT_RENDERER_CLASSES": ["rest_framework.renderers.JSONRenderer"],
    "DEFAULT_SCHEMA_CLASS": "drf_spectacular.openapi.AutoSchema",
    "EXCEPTION_HANDLER": "apps.optimizer.api.errors.handle",
}
SPECTACULAR_SETTINGS = {
    "TITLE": "KernelHub",
    "VERSION": "1",
    "COMPONENT_SPLIT_REQUEST": True,
    "SCHEMA_PATH_PREFIX": "/api/v1",
    "SERVE_INCLUDE_SCHEMA": False,
    "POSTPROCESSING_HOOKS": [],
}
