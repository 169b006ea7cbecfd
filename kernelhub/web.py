"""gunicorn, on a socket that the supervisor keeps open across restarts."""

import gc
import os
import socket
from pathlib import Path
from typing import Any

from django.template import engines
from django.template.loader import get_template
from django.urls import get_resolver
from gunicorn.app.base import BaseApplication


class Server(BaseApplication):
    def __init__(self, listener: socket.socket) -> None:
        self.listener = listener
        super().__init__()

    def load_config(self) -> None:
        options = {
            "bind": f"fd://{self.listener.fileno()}",
            "workers": min(4, max(2, len(os.sched_getaffinity(0)))),
            "worker_class": "gthread",
            "threads": 4,
            "preload_app": True,
            "loglevel": "warning",
            "control_socket_disable": True,
        }
        for name, value in options.items():
            self.cfg.set(name, value)

    def load(self) -> Any:
        from apps.benchmarks.templatetags.ui import code
        from kernelhub.wsgi import application

        get_resolver().check()  # Imports every view before the workers fork.
        for folder in map(Path, engines["django"].dirs):
            for page in folder.rglob("*.html"):
                get_template(str(page.relative_to(folder)))
        code("")  # The highlighter compiles its rules at its first use.
        gc.freeze()  # A full collection would stall every request of its process.
        return application


def serve(listener: socket.socket) -> None:
    Server(listener).run()
