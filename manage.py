#!/usr/bin/env python
"""Django's management commands, on the embedded database unless DATABASE_URL names another."""

import os
import sys

from django.core.management import execute_from_command_line

from kernelhub import paths, postgres

if __name__ == "__main__":
    os.environ.setdefault("DJANGO_SETTINGS_MODULE", "kernelhub.settings")
    with postgres.configured(paths.home()):
        execute_from_command_line(sys.argv)
