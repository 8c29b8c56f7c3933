import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import text

from kinspace.core.errors import SetupError
from kinspace.db.images import begin_uploads, get_images_by_name, insert_images
from kinspace.db.models import lock_collection_by_name
from kinspace.db.schema import SCHEMA_VERSION, read_schema_version, upgrade_schema
from kinspace.db.tables import Base


def test_migrations_match_orm_tables(deployment):
    # The vector index of a large model is created on demand, not by a migration.
    options = {"include_name": lambda name, *_: not (name or "").startswith("placements_near_")}
    with deployment.open_context() as context, context.database.begin_read() as session:
        assert read_schema_version(session) == SCHEMA_VERSION
        changes = compare_metadata(
            MigrationContext.configure(session.connection(), opts=options), Base.metadata
        )
    assert changes == []


def test_newer_schema_version_is_rejected(embedded):
    with embedded.open_context() as context:
        upgrade_schema(context.database)
        with context.database.begin_write() as session:
            session.execute(text("UPDATE alembic_version SET version_num = '999'"))
    with pytest.raises(SetupError, match="newer Kinspace"):
        embedded.open_client()


def test_name_count_may_exceed_sql_parameter_limit(embedded):
    names = [f"{number}.jpg" for number in range(70_000)]
    with embedded.open_context() as context:
        upgrade_schema(context.database)
        with context.database.begin_write() as session:
            collection = lock_collection_by_name(session, "default")
            begin_uploads(session, ["0" * 64])
            insert_images(session, collection, dict.fromkeys(names, "0" * 64))
            assert len(get_images_by_name(session, collection.id, names)) == collection.images == 70_000
