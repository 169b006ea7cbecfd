"""The product's settings, on a home and a PostgreSQL server that last for one test run."""

import atexit
import os
import shutil
import tempfile
from contextlib import ExitStack
from pathlib import Path

from kernelhub import postgres

_cleanup = ExitStack()
atexit.register(_cleanup.close)
os.environ["KERNELHUB_HOME"] = tempfile.mkdtemp(prefix="kernelhub-test-")
_cleanup.callback(shutil.rmtree, os.environ["KERNELHUB_HOME"])
os.environ["DATABASE_URL"] = _cleanup.enter_context(postgres.running(Path(os.environ["KERNELHUB_HOME"])))
for _name in ("OPENAI_API_KEY", "OPENAI_BASE_URL", "KERNELHUB_MODEL"):
    os.environ.pop(_name, None)

from kernelhub.settings import *  # noqa: E402, F403

PASSWORD_HASHERS = ["django.contrib.auth.hashers.MD5PasswordHasher"]
