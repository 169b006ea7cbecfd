from tests.memory.conftest import library  # noqa: F401
from tests.optimizer.conftest import server  # noqa: F401
from tests.web.browser import chromium, page  # noqa: F401
from tests.web.world import admin, device, forget_failed_sign_ins, revision, world  # noqa: F401
