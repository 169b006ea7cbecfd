"""Importing this sets Django up on a scratch database, as the tests do, unless it is set up already."""

import os

import django
from django.apps import apps
from django.core.management import call_command

if not apps.ready:
    os.environ["DJANGO_SETTINGS_MODULE"] = "tests.settings"
    django.setup()
    call_command("migrate", verbosity=0)
