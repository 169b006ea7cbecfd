import contextlib
import sys

import pytest

from tests.export.support import imported, wheel_of


@pytest.fixture(scope="module")
def export(tmp_path_factory):
    def export(task, source, **options):
        folder = tmp_path_factory.mktemp("package")
        with contextlib.chdir(folder):
            return imported(wheel_of(task, source, **options), folder)

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KERNELHUB_BUILD", "quick")
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        patch.setattr(sys, "path", list(sys.path))
        yield export
