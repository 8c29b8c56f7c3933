"""Connections and transactions for SQLite and Postgres, and leader election among schedulers."""

import os
import shutil
import sqlite3
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

import psutil
from sqlalchemy import URL, Connection, Engine, create_engine, event, func, make_url, select, text
from sqlalchemy.exc import ArgumentError, DBAPIError, OperationalError, TimeoutError
from sqlalchemy.orm import Session

from ..core.errors import SetupError, UnavailableError
from ..core.settings import Settings

_NETWORK_FILE_SYSTEMS = {
    *("nfs", "nfs4", "cifs", "smb3", "smbfs", "afpfs", "afs", "webdav", "davfs"),
    *("lustre", "gpfs", "beegfs", "ceph", "glusterfs", "sshfs", "s3fs", "gcsfuse", "rclone"),
}
_MIN_FREE_BYTES = 2**20

_BUSY_TIMEOUT_SECONDS = 120

# A peer that disappears without closing the connection is detected within 30 seconds.
_POSTGRES_TIMEOUTS = {
    "connect_timeout": 5,
    "keepalives_idle": 10,
    "keepalives_interval": 5,
    "keepalives_count": 3,
    "tcp_user_timeout": 25_000,
}

_LEADER_LOCK_ID = 0x6B696E02


class Database:
    """The source of connections and transactions: Postgres on a cluster, and SQLite when embedded."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        if settings.is_cluster:
            self.engine = self._writer = create_postgres_engine(settings)
            self._reader = self.engine.execution_options(isolation_level="REPEATABLE READ")
        else:
            self.engine = self._reader = _create_sqlite_engine(settings)
            self._writer = self.engine.execution_options(writes=True)

    def begin_read(self) -> AbstractContextManager[Session]:
        """Begin a transaction that reads one consistent snapshot of the database."""
        return self._begin_transaction(self._reader)

    def begin_write(self) -> AbstractContextManager[Session]:
        """Begin a transaction that commits if the block exits without an exception."""
        return self._begin_transaction(self._writer)

    @contextmanager
    def connect_autocommit(self) -> Iterator[Connection]:
        """Yield a connection outside any transaction. It is discarded afterwards, with its settings and locks."""
        with self._translate_errors(), self.engine.connect() as connection:
            try:
                yield connection.execution_options(isolation_level="AUTOCOMMIT")
            finally:
                connection.invalidate()

    @contextmanager
    def _begin_transaction(self, engine: Engine) -> Iterator[Session]:
        with self._translate_errors(), Session(engine, expire_on_commit=False) as session, session.begin():
            yield session

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        """Raise UnavailableError for operational errors, lost connections and an exhausted connection pool."""
        try:
            yield
        except TimeoutError as error:
            raise UnavailableError("every connection to the database is busy.") from error
        except DBAPIError as error:
            if not isinstance(error, OperationalError) and not error.connection_invalidated:
                raise
            cause = self._settings.redact(str(error.orig).strip().partition("\n")[0])
            if not self._settings.is_cluster and is_disk_full(self._settings.home):
                cause = "its disk is full"
            raise UnavailableError(f"cannot use the database {self.engine.url.database}: {cause}.") from error

    def purge_deleted_rows(self) -> str | None:
        """Remove deleted rows from the database's files, or else return instructions for the operator to do so."""
        if self._settings.is_cluster:
            return (
                "Postgres keeps deleted rows on its disk until `VACUUM (FULL, ANALYZE) imports, screens, studies` "
                "is run, and in its write-ahead log and backups until those expire."
            )
        database_path = str(self.engine.url.database)
        try:
            with closing(
                sqlite3.connect(database_path, timeout=_BUSY_TIMEOUT_SECONDS, isolation_level=None)
            ) as connection:
                # `secure_delete` misses pages freed before it was enabled, and copies left behind by moved rows.
                connection.execute("VACUUM")
                is_busy = connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]
            cause = "it is in use" if is_busy else None
        except sqlite3.OperationalError as error:
            cause = str(error)
        return cause and (
            f"The database's files may still hold deleted rows, because {cause}. "
            f"Stop Kinspace, then run `sqlite3 {database_path} VACUUM`."
        )

    def close(self) -> None:
        """Close all pooled connections."""
        self.engine.dispose()


class LeaderElection:
    """Leader election among schedulers. The leader is the one whose connection holds a Postgres advisory lock."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._leader_since: float | None = None

    @property
    def leader_seconds(self) -> float:
        """How long this process has been the leader on an unbroken connection, or 0 if it is not the leader."""
        leader_since = self._leader_since
        return 0 if leader_since is None else time.monotonic() - leader_since

    def run_election(self, wait_for_stop: Callable[[], bool]) -> None:
        """Acquire and hold the leader lock until `wait_for_stop` returns True or the connection is lost."""
        try:
            with self._database.connect_autocommit() as connection:
                # The timeout closes the connection of a suspended or unreachable leader, which releases its lock.
                connection.execute(text("SET idle_session_timeout = '10s'"))
                while True:
                    if self._leader_since is not None:
                        connection.execute(select(1))
                    elif connection.scalar(select(func.pg_try_advisory_lock(_LEADER_LOCK_ID))):
                        self._leader_since = time.monotonic()
                    if wait_for_stop():
                        return
        finally:
            self._leader_since = None


def build_upsert(session: Session, table: Any) -> Any:
    """Return the dialect's INSERT for `table`, which supports `on_conflict_do_nothing` and `on_conflict_do_update`."""
    return import_module(f"sqlalchemy.dialects.{session.get_bind().dialect.name}").insert(table)


def iter_batches[T](values: Sequence[T], size: int = 5000) -> Iterator[Sequence[T]]:
    """Yield consecutive slices of `values`. The default `size` is within a statement's limit on parameters."""
    return (values[start : start + size] for start in range(0, len(values), size))


def create_postgres_engine(settings: Settings) -> Engine:
    """Create the engine for KINSPACE_DATABASE_URL. Raise SetupError if that is not a valid Postgres URL."""
    try:
        url = make_url(settings.get_required("database_url"))
    except ArgumentError, ValueError:
        url = None
    # An unescaped @ would put the rest of the password into the host name, and so into error messages.
    if url is None or url.get_backend_name() not in ("postgresql", "postgres") or "@" in (url.host or ""):
        raise SetupError(
            "KINSPACE_DATABASE_URL must look like postgresql://USER:PASSWORD@HOST:5432/NAME, "
            "with any @ in the password as %40."
        )
    engine = create_engine(
        url.set(drivername="postgresql+psycopg2"),
        connect_args={name: value for name, value in _POSTGRES_TIMEOUTS.items() if name not in url.query},
        pool_pre_ping=True,
        pool_size=8,
        max_overflow=12,
        hide_parameters=True,
    )

    @event.listens_for(engine, "connect")
    def configure_connection(connection: Any, record: Any) -> None:
        with connection, connection.cursor() as cursor:
            # A suspended process must not keep a collection locked, and no query benefits from JIT compilation.
            cursor.execute("SET idle_in_transaction_session_timeout = '5min'; SET jit = off")
            # Every cursor is read to its end, and a plan optimized for the first rows can take quadratic time.
            cursor.execute("SET cursor_tuple_fraction = 1")

    return engine


def prepare_home(home: Path) -> None:
    """Create the directory `home`, and check that it is writable and not on a network file system.

    SQLite's write-ahead log relies on shared memory, so two machines that use one `home` would corrupt it.
    """
    if _is_on_network_file_system(home.resolve()):
        raise SetupError(
            f"KINSPACE_HOME, {home}, is on a network disk, where its database could lose data. "
            "Set KINSPACE_HOME to a directory on this machine's own disk. The images may stay where they are."
        )
    try:
        home.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UnavailableError(f"cannot use KINSPACE_HOME, {home}: {error.strerror}.") from error
    if not os.access(home, os.W_OK):
        raise SetupError(f"KINSPACE_HOME, {home}, is read-only. Copy it to a writable directory.")


def is_disk_full(home: Path) -> bool:
    """Return True if the disk of `home` has almost no free space."""
    return home.is_dir() and shutil.disk_usage(home).free < _MIN_FREE_BYTES


def _create_sqlite_engine(settings: Settings) -> Engine:
    prepare_home(settings.home)
    url = URL.create("sqlite", database=str(settings.home / "kinspace.db"))
    engine = create_engine(url, connect_args={"timeout": _BUSY_TIMEOUT_SECONDS}, max_overflow=-1)

    @event.listens_for(engine, "connect")
    def configure_connection(connection: Any, record: Any) -> None:
        connection.isolation_level = None
        connection.execute("PRAGMA journal_mode = WAL")
        connection.execute("PRAGMA foreign_keys = ON")
        connection.execute("PRAGMA secure_delete = ON")

    @event.listens_for(engine, "begin")
    def begin_transaction(connection: Connection) -> None:
        # Upgrading a read transaction fails immediately if another has written since, so a writer locks first.
        connection.exec_driver_sql(
            "BEGIN IMMEDIATE" if connection.get_execution_options().get("writes") else "BEGIN"
        )

    return engine


def _is_on_network_file_system(directory: Path) -> bool:
    if directory.drive.startswith("\\\\"):
        return True
    parent_mounts = [
        mount for mount in psutil.disk_partitions(all=True) if directory.is_relative_to(mount.mountpoint)
    ]
    # If two file systems share a mount point, the later mount hides the earlier one.
    mount = max(reversed(parent_mounts), key=lambda mount: len(mount.mountpoint), default=None)
    return mount is not None and (
        mount.fstype.lower().removeprefix("fuse.") in _NETWORK_FILE_SYSTEMS
        or "remote" in mount.opts.split(",")
    )
