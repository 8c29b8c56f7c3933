"""Checking the database's schema version and migrating it."""

from pathlib import Path

from sqlalchemy import func, inspect, select, text
from sqlalchemy.orm import Session

from ..core.errors import SetupError
from .engine import Database

SCHEMA_VERSION = 3
_MIGRATION_LOCK_ID = 0x6B696E01


def read_schema_version(session: Session) -> int:
    """Return the database's schema version, or 0 if it is empty. Raise SetupError if it is too new."""
    if not inspect(session.connection()).has_table("alembic_version"):
        return 0
    version = int(session.scalar(text("SELECT version_num FROM alembic_version")) or 0)
    if version > SCHEMA_VERSION:
        raise SetupError(
            f"a newer Kinspace wrote this database (schema {version}; this one reads up to {SCHEMA_VERSION}). "
            "Upgrade Kinspace."
        )
    return version


def upgrade_schema(database: Database) -> int:
    """Upgrade the schema in one transaction, and return the version that it had before."""
    with database.begin_read() as session:
        version_before = read_schema_version(session)
    if version_before < SCHEMA_VERSION:
        from alembic import command
        from alembic.config import Config

        with database.begin_write() as session:
            if session.get_bind().dialect.name == "postgresql":
                session.execute(select(func.pg_advisory_xact_lock(_MIGRATION_LOCK_ID)))
            config = Config(attributes={"connection": session.connection()})
            script_directory = str(Path(__file__).with_name("migrations"))
            config.set_main_option("script_location", script_directory.replace("%", "%%"))
            command.upgrade(config, "head")
    return version_before


def ensure_schema(database: Database) -> None:
    """Create the tables in an empty database, and raise SetupError if an existing one is outdated.

    Upgrading is left to the operator, because other processes may be using the tables.
    """
    with database.begin_read() as session:
        version = read_schema_version(session)
    if 0 < version < SCHEMA_VERSION:
        raise SetupError(f"the database has schema {version}, not {SCHEMA_VERSION}. Run `kinspace migrate`.")
    upgrade_schema(database)
