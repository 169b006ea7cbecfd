"""`kernelhub up` and `kernelhub worker`: the commands that run until they are stopped."""

import logging
import os
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING, Annotated, Literal, NoReturn

import typer

from kernelhub.commands import shared

if TYPE_CHECKING:
    from kernelhub.host import Host

SlotsOption = Annotated[
    int | None, typer.Option(min=1, max=32, help="Runs at once on each device. By default, as the cores allow.")
]
DevicesOption = Annotated[bool, typer.Option(help="Without them, this host's workers only call its LLMs.")]
OnlyOption = Annotated[Literal["cpu", "cuda"] | None, typer.Option(help="Serve only this kind of device.")]


def up(
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 picks a free one.")] = 8000,
    bind: Annotated[str, typer.Option(help="The IPv4 address to listen on.")] = "127.0.0.1",
    slots: SlotsOption = None,
    devices: DevicesOption = True,
    only: OnlyOption = None,
) -> None:
    """Run the whole hub: database, web app and workers."""
    if bind not in ("127.0.0.1", "localhost", "0.0.0.0") and not os.environ.get("KERNELHUB_URL"):
        shared.fail(f"set KERNELHUB_URL to the address that people will use, such as http://{bind}:{port}")
    try:
        listener = socket.create_server((bind, port))
    except OSError as error:
        shared.fail(f"cannot listen on {bind}:{port}: {error.strerror}. Choose another with --port.", shared.FAILED)
    with listener, _workers(slots, devices, only, is_hub=True) as host:
        from django.conf import settings

        from apps.accounts.models import Invitation
        from apps.optimizer.tasks import judge
        from kernelhub import web

        judge().give_way()  # On few cores, a verdict's processes would hold up every page.
        host.supervisor.add("web", lambda: partial(web.serve, listener))
        address = settings.PUBLIC_URL or f"http://127.0.0.1:{listener.getsockname()[1]}"
        typer.echo(f"KernelHub is running at {address}/ (Ctrl-C stops it)")
        if link := Invitation.objects.first_admin_link():
            typer.echo(f"Create the first admin with this one-time link: {address}{link}")
        _tend(host)


def worker(
    slots: SlotsOption = None,
    devices: DevicesOption = True,
    only: OnlyOption = None,
) -> None:
    """Serve this host's devices to the hub at DATABASE_URL."""
    from kernelhub import hub

    with _workers(slots, devices, only, is_hub=False) as host:
        host.tend()
        if not host.workers:
            shared.fail("with no devices and no LLM there is nothing to serve. Set OPENAI_API_KEY.")
        typer.echo(f"The workers are running for {hub.name()} (Ctrl-C stops them)")
        _tend(host)


@contextmanager
def _workers(slots: int | None, with_devices: bool, only: str | None, *, is_hub: bool) -> Iterator["Host"]:
    from apps.benchmarks.judge.client import JudgeError
    from kernelhub import hub

    with suppress(KeyboardInterrupt), hub.opened(create=is_hub):
        from django.conf import settings

        from apps.optimizer.models import LanguageModel
        from apps.optimizer.tasks import judge
        from kernelhub.host import LLM_SLOTS, default_slots, require_compilers, running

        logging.getLogger("apps").setLevel(logging.INFO)
        with running() as host:
            try:
                devices = [info for info in judge().devices if only in (None, info.kind)] if with_devices else []
                for info in {info.kind: info for info in devices}.values():
                    require_compilers(info)
            except JudgeError as error:
                shared.fail(str(error), shared.FAILED)
            if with_devices and not devices:
                shared.fail("this host has no GPU that torch can use. `kernelhub doctor` says more.", shared.FAILED)
            clusters = [slots or default_slots(info) for info in devices] + [LLM_SLOTS] * bool(settings.LLM_MODEL)
            if shortfall := host.shortfall(clusters):
                shared.fail(f"this host's workers {shortfall}, or lower --slots.", shared.FAILED)
            host.serve_llm()
            for info in devices:
                host.serve_device(info, slots)
                typer.echo(f"Serving {info.id}: {info.name}", err=True)
            if models := list(filter(None, [settings.LLM_MODEL, *LanguageModel.objects.served_here()])):
                typer.echo(f"Writing with {', '.join(models)}", err=True)
            else:
                typer.echo("No LLM is configured on this host. Set OPENAI_API_KEY to go beyond recipes.", err=True)
            yield host
    raise typer.Exit  # Reached by an interrupt alone, which may come before the yield.


def _tend(host: "Host") -> NoReturn:
    while True:
        host.tend()
        time.sleep(0.2)
