"""Metadata, search tokens, sources with access of their own, and imports that can be undone."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "2"
down_revision = "1"

INTEGER = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
TEXT = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")
REVISED: dict[str, Any] = dict.fromkeys(("sqlite_where", "postgresql_where"), sa.text("revision > 0"))


def upgrade() -> None:
    for table, column in (
        ("collections", sa.Column("metadata_columns", sa.JSON(), nullable=False, server_default="{}")),
        ("collections", sa.Column("metadata_revision", INTEGER, nullable=False, server_default="0")),
        ("collections", sa.Column("metadata_since", INTEGER, nullable=False, server_default="0")),
        ("placements", sa.Column("revision", INTEGER, nullable=False, server_default="0")),
        ("sources", sa.Column("access", sa.JSON(), nullable=False, server_default="{}")),
        ("sources", sa.Column("in_place", sa.Boolean(), nullable=False, server_default=sa.false())),
        ("sources", sa.Column("watched", sa.Boolean(), nullable=False, server_default=sa.true())),
        ("imports", sa.Column("replaced_by", INTEGER, nullable=True)),
    ):
        op.add_column(table, column)
    op.create_index("placements_by_revision", "placements", ["model_id", "revision"], **REVISED)
    op.create_index("source_files_by_digest", "source_files", ["digest", "source_id"])
    op.create_table(
        "metadata_rows",
        sa.Column("collection_id", INTEGER, sa.ForeignKey("collections.id"), primary_key=True),
        sa.Column("name", TEXT, primary_key=True),
        sa.Column("cells", sa.JSON(), nullable=False),
        sa.Column("revision", INTEGER, nullable=False),
    )
    op.create_index("metadata_by_revision", "metadata_rows", ["collection_id", "revision"], **REVISED)
    op.create_table(
        "tokens",
        sa.Column("id", INTEGER, primary_key=True),
        sa.Column("collection_id", INTEGER, sa.ForeignKey("collections.id"), nullable=False),
        sa.Column("label", TEXT, nullable=False),
        sa.Column("digest", TEXT, nullable=False, unique=True),
        sa.Column("revoked", sa.Boolean(), nullable=False),
        sa.Column("created", sa.Double(), nullable=False),
        sqlite_autoincrement=True,
    )
