"""The Alembic entry point, which runs the migrations on the connection that `db.schema.upgrade_schema` supplies."""

from alembic import context

context.configure(connection=context.config.attributes["connection"], transactional_ddl=True)
context.run_migrations()
