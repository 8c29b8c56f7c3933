"""The digests and fingerprints of judged pictures, independent imports, page sessions and background faults."""

import sqlalchemy as sa
from alembic import op

revision = "3"
down_revision = "2"

INTEGER = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
TEXT = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")

# Schema 2 did not record which picture was judged, so it is the one that has the name now.
BIND_JUDGED_NAMES = """
UPDATE judged_names SET digest = coalesce(
    (SELECT images.digest FROM images JOIN imports ON imports.collection_id = images.collection_id
     WHERE imports.id = judged_names.import_id AND images.name = judged_names.name AND NOT images.failed),
    (SELECT departed.digest FROM departed_anchors AS departed
     JOIN imports ON imports.collection_id = departed.collection_id
     WHERE imports.id = judged_names.import_id AND departed.name = judged_names.name)
)
"""


def upgrade() -> None:
    for name in ("independent", "supersedes"):
        op.add_column("imports", sa.Column(name, sa.Boolean(), nullable=False, server_default=sa.false()))
    op.add_column("judged_names", sa.Column("digest", TEXT, nullable=True))
    op.execute(BIND_JUDGED_NAMES)
    op.create_index("ix_judged_names_digest", "judged_names", ["digest"])
    op.create_table(
        "fingerprints",
        sa.Column("digest", TEXT, primary_key=True),
        sa.Column("data", sa.LargeBinary(), nullable=False),
    )
    op.create_table(
        "page_sessions",
        sa.Column("digest", TEXT, primary_key=True),
        sa.Column("expires", sa.Double(), nullable=False),
    )
    op.create_table(
        "faults",
        sa.Column("collection_id", INTEGER, sa.ForeignKey("collections.id"), primary_key=True),
        sa.Column("operation", TEXT, primary_key=True),
        sa.Column("cause", TEXT, nullable=False),
        sa.Column("failure_count", INTEGER, nullable=False),
        sa.Column("retry_at", sa.Double(), nullable=False),
    )
