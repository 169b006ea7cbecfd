"""Opens the hub for a command: a running database, Django, the current schema and the shipped memory."""

import os
import signal
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from kernelhub import paths, postgres
from kernelhub.commands.shared import BAD_INPUT, FAILED, fail

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
SETUP_LOCK = 0x4B48_0001
ANOTHER = "If you meant another, set KERNELHUB_HOME or DATABASE_URL."
OLDEST_PGVECTOR = [0, 8]
# Other roles' rows hide their type, but not their user or database, which background processes lack.
SPARE_CONNECTIONS = """
    WITH open AS (SELECT usename, datname FROM pg_stat_activity WHERE usename IS NOT NULL AND datname IS NOT NULL)
    SELECT least(
        current_setting('max_connections')::int - (SELECT count(*) FROM open)
            - (SELECT sum(setting::int) FROM pg_settings WHERE name LIKE '%reserved_connections'),
        nullif(rolconnlimit, -1) - (SELECT count(*) FROM open WHERE usename = rolname),
        nullif(datconnlimit, -1) - (SELECT count(*) FROM open WHERE datname = current_database())
    ) FROM pg_roles, pg_database WHERE rolname = session_user AND datname = current_database()
"""
# A host that loses power closes no connection, and the server would keep its locks for two hours. This makes it 25 s,
# which is within a worker's lease.
SERVER_PATIENCE = """
    SET tcp_keepalives_idle = 10; SET tcp_keepalives_interval = 5; SET tcp_keepalives_count = 3;
    SET tcp_user_timeout = 25000
"""


@contextmanager
def opened(*, prepared: bool = True, create: bool = True) -> Iterator[None]:
    """Inside, a signal to stop raises KeyboardInterrupt, once. Unless `prepared`, the schema is left as it is.

    Without `create`, no embedded hub is made.
    """
    from django.db import DatabaseError, connection, connections

    if must_exist := not (create or os.environ.get("DATABASE_URL")):
        _require_hub((paths.home() / "postgres" / "data").exists())
    with ExitStack() as stack:
        # A start that is cut short would leave a server running that nothing stops.
        received: list[int] = []
        # Under nohup, a hang-up is no signal to stop.
        stops = [n for n in STOP_SIGNALS if n != signal.SIGHUP or signal.getsignal(n) != signal.SIG_IGN]
        for number in stops:
            stack.callback(signal.signal, number, signal.signal(number, lambda caught, _: received.append(caught)))
        try:
            stack.enter_context(postgres.configured(paths.home()))
        except (OSError, postgres.PostgresError) as error:
            fail(f"cannot start the database in {paths.home()}: {error}", FAILED)
        for number in stops:
            signal.signal(number, _interrupt)
        stack.callback(_ignore_signals)
        if received:
            raise KeyboardInterrupt
        set_up_django()
        stack.callback(connections.close_all)
        try:
            if must_exist:  # `doctor` leaves a database with no tables.
                _require_hub(bool(connection.introspection.table_names()))
            if prepared:
                require_pgvector()
                prepare_database()
            yield
        except DatabaseError as error:
            fail(f"the database failed: {error}", FAILED)


def is_embedded() -> bool:
    address = paths.home() / "postgres" / "url"
    return address.exists() and address.read_text() == os.environ["DATABASE_URL"]


def name() -> str:
    return f"the hub in {paths.home()}" if is_embedded() else "the hub at DATABASE_URL"


def _require_hub(exists: bool) -> None:
    if not exists:
        fail(f"there is no hub in {paths.home()}. {ANOTHER}", FAILED)


def spare_connections() -> int:
    from django.db import connection

    with connection.cursor() as cursor:
        return int(cursor.execute(SPARE_CONNECTIONS).fetchone()[0])


def require_pgvector() -> None:
    from django.db import connection

    with connection.cursor() as cursor:
        query = "SELECT coalesce(installed_version, default_version) FROM pg_available_extensions WHERE name = 'vector'"
        (version,) = cursor.execute(query).fetchone() or ("",)
    if [int(part) for part in version.split(".")[:2] if part] < OLDEST_PGVECTOR:
        fail(f"the database needs pgvector {'.'.join(map(str, OLDEST_PGVECTOR))}, and has {version or 'none'}.", FAILED)


def prepare_database() -> None:
    """Safe when several commands or hosts start at once."""
    from django.core.management import call_command

    from apps.memory import library_loader

    with exclusively():
        if pending_migrations():
            call_command("migrate", verbosity=0, skip_checks=True)
        library_loader.load()


def pending_migrations() -> int:
    from django.db import connection
    from django.db.migrations.executor import MigrationExecutor

    migrations = MigrationExecutor(connection)
    refuse_later_release(migrations.loader.applied_migrations, "this database")
    return len(migrations.migration_plan(migrations.loader.graph.leaf_nodes()))


def refuse_later_release(applied: Iterable[tuple[str, str]], subject: str) -> None:
    from django.db.migrations.loader import MigrationLoader

    known = MigrationLoader(None).disk_migrations
    ours = {app for (app, _), migration in known.items() if migration.__module__.startswith("apps.")}
    if unknown := [f"{app}.{name}" for app, name in applied if app in ours and (app, name) not in known]:
        fail(f"{subject} comes from a later release of KernelHub (it has {unknown[0]}). Upgrade this host.", FAILED)


@contextmanager
def exclusively() -> Iterator[None]:
    from django.db import connection

    with connection.cursor() as cursor:
        cursor.execute("SELECT pg_advisory_lock(%s)", [SETUP_LOCK])
        yield  # An exception ends the command, and the lock goes with its connection.
        cursor.execute("SELECT pg_advisory_unlock(%s)", [SETUP_LOCK])


def set_up_django() -> None:
    import django
    from django.core.exceptions import ImproperlyConfigured
    from django.db.backends.signals import connection_created

    connection_created.connect(_limit_patience)
    os.environ["DJANGO_SETTINGS_MODULE"] = "kernelhub.settings"
    try:
        django.setup()
    except ImproperlyConfigured as error:
        fail(str(error), BAD_INPUT)
    except OSError as error:
        fail(f"cannot write in {paths.home()}: {error.strerror}", FAILED)


def _limit_patience(connection: Any, **_: object) -> None:
    with connection.wrap_database_errors:
        connection.connection.execute(SERVER_PATIENCE)


def _interrupt(*_: object) -> None:
    _ignore_signals()
    raise KeyboardInterrupt


def _ignore_signals() -> None:
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
