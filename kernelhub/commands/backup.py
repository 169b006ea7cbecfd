"""`kernelhub backup` and `kernelhub restore`. All that the hub stores is in its database."""

from pathlib import Path
from typing import Annotated

import typer

from kernelhub.commands import shared

OTHER_CONNECTIONS = """
    SELECT FROM pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid()
        AND application_name = current_setting('application_name')
"""


def backup(file: Annotated[Path, typer.Argument(dir_okay=False, help="The file to write.")]) -> None:
    """Write everything that is stored to one file. The hub may be running."""
    from kernelhub import archives, hub

    try:
        if file.exists() and not _is_replaceable(file):
            shared.fail(f"{file} exists and is no backup of KernelHub, so it was kept.")
        with hub.opened(prepared=False, create=False):  # A backup may be the way back from an upgrade.
            source = hub.name()
            if archives.RUNS not in _tables() or not _holds_own_data():  # As under cron, without the hub's variables.
                shared.fail(f"{source} is empty, so nothing was written. {hub.ANOTHER}", shared.FAILED)
            archives.write(file)
    except OSError as error:
        shared.fail(f"cannot write {file}: {error.strerror}")
    typer.echo(f"Wrote {file} from {source}")


def restore(
    file: Annotated[Path, typer.Argument(exists=True, dir_okay=False, help="A file that `backup` wrote.")],
    force: Annotated[bool, typer.Option("--force", help="Replace the data that is there.")] = False,
) -> None:
    """Load a backup. If it fails, nothing has changed."""
    from kernelhub import archives, hub

    with hub.opened(prepared=False):
        from django.db import connection

        from apps.optimizer.models import Worker

        schema = archives.check(file)
        with hub.exclusively():
            _refuse_to_overwrite(force)
            try:
                archives.load(file, schema)
            except OSError as error:
                shared.fail(f"cannot unpack {file} in KERNELHUB_HOME: {error.strerror}", shared.FAILED)
        connection.close()
        hub.prepare_database()
        Worker.objects.retire()  # They belong to the hub that the backup was taken from.
    typer.echo(f"Restored {file}")


def _is_replaceable(file: Path) -> bool:
    from kernelhub.archives import MAGIC, hubs_in

    if not file.is_file():
        return False
    with file.open("rb") as content:
        start = content.read(len(MAGIC))
    return not start or (start == MAGIC and bool(hubs_in(file)))


def _tables() -> list[str]:
    from django.db import connection

    return connection.introspection.table_names()


def _holds_own_data() -> bool:
    from apps.accounts.models import User
    from apps.benchmarks.models import Task
    from apps.memory.models import Annotation, Origin, Revision

    own = (User.objects, Task.objects, Annotation.objects, Revision.objects.exclude(origin=Origin.LIBRARY))
    return any(rows.exists() for rows in own)


def _refuse_to_overwrite(force: bool) -> None:
    from django.db import connection

    from apps.optimizer.models import Worker
    from kernelhub.archives import RUNS

    tables = _tables()
    with connection.cursor() as cursor:
        if cursor.execute(OTHER_CONNECTIONS).rowcount or (RUNS in tables and Worker.objects.online().exists()):
            shared.fail("a hub or its workers are running on this database. Stop them first.", shared.FAILED)
    if force:
        return
    if _holds_own_data() if RUNS in tables else tables:
        shared.fail("this hub already holds data. Pass --force to replace it.", shared.FAILED)
    if others := sorted(set(tables) - {*connection.introspection.django_table_names(), "django_migrations"}):
        shared.fail(f"the database has other tables, such as {others[0]}. Pass --force to drop them.", shared.FAILED)
