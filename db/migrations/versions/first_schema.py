"""The first schema."""

import sqlalchemy as sa
from alembic import op
from pgvector.sqlalchemy import VECTOR

revision = "1"
down_revision = None

INTEGER = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
TEXT = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")
POINT = sa.LargeBinary().with_variant(VECTOR(), "postgresql")


def upgrade() -> None:
    postgres = op.get_bind().dialect.name == "postgresql"
    if postgres:
        op.execute("CREATE EXTENSION IF NOT EXISTS vector")
    op.create_table(
        "collections",
        sa.Column("id", INTEGER, nullable=False),
        sa.Column("name", TEXT, nullable=False),
        sa.Column("images", INTEGER, nullable=False),
        sa.Column("failed", INTEGER, nullable=False),
        sa.Column("anchors", INTEGER, nullable=False),
        sa.Column("active_model", INTEGER, nullable=True),
        sa.Column("next_model", INTEGER, nullable=True),
        sa.Column("previous_model", INTEGER, nullable=True),
        sa.Column("active_tagger", INTEGER, nullable=True),
        sa.Column("next_tagger", INTEGER, nullable=True),
        sa.Column("retrain", TEXT, nullable=True),
        sa.Column("retrain_name", TEXT, nullable=True),
        sa.Column("judged", sa.Double(), nullable=True),
        sa.PrimaryKeyConstraint("id"),
        sa.UniqueConstraint("name"),
    )
    op.create_table(
        "contents",
        sa.Column("digest", TEXT, nullable=False),
        sa.Column("unused_since", sa.Double(), nullable=True),
        sa.Column("uploads", INTEGER, nullable=False),
        sa.PrimaryKeyConstraint("digest"),
    )
    op.create_index("ix_contents_unused_since", "contents", ["unused_since"])
    op.create_table(
        "extractors",
        sa.Column("id", INTEGER, nullable=False),
        sa.Column("identity", TEXT, nullable=False),
        sa.Column("pin", sa.LargeBinary(), nullable=False),
        sa.Column("vectors", TEXT, nullable=True),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_index("ix_extractors_identity", "extractors", ["identity"])
    op.create_table(
        "departed_anchors",
        sa.Column("collection_id", INTEGER, nullable=False),
        sa.Column("name", TEXT, nullable=False),
        sa.Column("digest", TEXT, nullable=False),
        sa.ForeignKeyConstraint(["collection_id"], ["collections.id"]),
        sa.ForeignKeyConstraint(["digest"], ["contents.digest"]),
        sa.PrimaryKeyConstraint("collection_id", "name"),
    )
    op.create_index("ix_departed_anchors_digest", "departed_anchors", ["digest"])
    op.create_table(
        "features",
        sa.Column("digest", TEXT, nullable=False),
        sa.Column("extractor_id", INTEGER, nullable=False),
        sa.Column("blocks", sa.LargeBinary(), nullable=False),
        sa.ForeignKeyConstraint(["digest"], ["contents.digest"], ondelete="CASCADE"),
        sa.ForeignKeyConstraint(["extractor_id"], ["extractors.id"]),
        sa.PrimaryKeyConstraint("digest", "extractor_id"),
    )
    op.create_table(
        "grouped_names",
        sa.Column("collection_id", INTEGER, nullable=False),
        sa.Column("name", TEXT, nullable=False),
        sa.Column("label", TEXT, nullable=False),
        sa.ForeignKeyConstraint(["collection_id"], ["collections.id"]),
        sa.PrimaryKeyConstraint("collection_id", "name"),
    )
    op.create_table(
        "vector_sets",
        sa.Column("id", INTEGER, nullable=False),
        sa.Column("collection_id", INTEGER, nullable=False),
        sa.Column("name", TEXT, nullable=False),
        sa.Column("columns", sa.JSON(), nullable=False),
        sa.Column("centre", sa.LargeBinary(), nullable=False),
        sa.Column("spread", sa.LargeBinary(), nullable=False),
        sa.Column("versions", sa.JSON(), nullable=False),
        sa.Column("written", INTEGER, nullable=False),
        sa.ForeignKeyConstraint(["collection_id"], ["collections.id"]),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_index("ix_vector_sets_collection_id", "vector_sets", ["collection_id"])
    op.create_table(
        "images",
        sa.Column("id", INTEGER, nullable=False),
        sa.Column("collection_id", INTEGER, nullable=False),
        sa.Column("name", TEXT, nullable=False),
        sa.Column("digest", TEXT, nullable=False),
        sa.Column("failed", sa.Boolean(), nullable=False),
        sa.Column("cause", TEXT, nullable=True),
        sa.ForeignKeyConstraint(["collection_id"], ["collections.id"]),
        sa.ForeignKeyConstraint(["digest"], ["contents.digest"]),
        sa.PrimaryKeyConstraint("id"),
        sa.UniqueConstraint("collection_id", "name"),
        sqlite_autoincrement=True,
    )
    op.create_index("images_by_failure", "images", ["collection_id", "failed", "name"])
    op.create_index("images_in_order", "images", ["collection_id", "id"])
    op.create_index("ix_images_digest", "images", ["digest"])
    op.create_table(
        "imports",
        sa.Column("id", INTEGER, nullable=False),
        sa.Column("collection_id", INTEGER, nullable=False),
        sa.Column("kind", TEXT, nullable=False),
        sa.Column("file", TEXT, nullable=False),
        sa.Column("dimensions", sa.JSON(), nullable=False),
        sa.Column("measure", TEXT, nullable=False),
        sa.Column("rows", sa.LargeBinary(), nullable=True),
        sa.Column("replaced", sa.Boolean(), nullable=False),
        sa.Column("created", sa.Double(), nullable=False),
        sa.ForeignKeyConstraint(["collection_id"], ["collections.id"]),
        sa.PrimaryKeyConstraint("id"),
        sqlite_autoincrement=True,
    )
    op.create_index("ix_imports_collection_id", "imports", ["collection_id"])
    op.create_table(
        "models",
        sa.Column("id", INTEGER, nullable=False),
        sa.Column("collection_id", INTEGER, nullable=False),
        sa.Column("kind", TEXT, nullable=False),
        sa.Column("number", INTEGER, nullable=False),
        sa.Column("key", TEXT, nullable=False),
        sa.Column("extractors", sa.JSON(), nullable=False),
        sa.Column("summary", sa.JSON(), nullable=False),
        sa.Column("unit", sa.Double(), nullable=False),
        sa.Column("placed", INTEGER, nullable=False),
        sa.Column("stranded", INTEGER, nullable=False),
        sa.Column("revision", INTEGER, nullable=False),
        sa.Column("indexed", sa.Boolean(), nullable=False),
        sa.Column("fill_after", INTEGER, nullable=False),
        sa.Column("fill_until", INTEGER, nullable=True),
        sa.Column("created", sa.Double(), nullable=False),
        sa.ForeignKeyConstraint(["collection_id"], ["collections.id"]),
        sa.PrimaryKeyConstraint("id"),
        sa.UniqueConstraint("collection_id", "kind", "number"),
        sqlite_autoincrement=True,
    )
    op.create_index("ix_models_fill_until", "models", ["fill_until"])
    op.create_table(
        "sources",
        sa.Column("id", INTEGER, nullable=False),
        sa.Column("collection_id", INTEGER, nullable=False),
        sa.Column("location", TEXT, nullable=False),
        sa.Column("prefix", TEXT, nullable=False),
        sa.Column("prune", sa.Boolean(), nullable=False),
        sa.Column("cause", TEXT, nullable=True),
        sa.ForeignKeyConstraint(["collection_id"], ["collections.id"]),
        sa.PrimaryKeyConstraint("id"),
        sa.UniqueConstraint("collection_id", "location"),
        sqlite_autoincrement=True,
    )
    op.create_table(
        "judged_names",
        sa.Column("import_id", INTEGER, nullable=False),
        sa.Column("name", TEXT, nullable=False),
        sa.Column("position", sa.LargeBinary(), nullable=True),
        sa.ForeignKeyConstraint(["import_id"], ["imports.id"], ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("import_id", "name"),
    )
    op.create_table(
        "placements",
        sa.Column("model_id", INTEGER, nullable=False),
        sa.Column("image_id", INTEGER, nullable=False),
        sa.Column("position", sa.LargeBinary(), nullable=False),
        sa.Column("point", POINT, nullable=False),
        sa.Column("anchor", sa.Boolean(), nullable=False),
        sa.Column("radius", sa.Double(), nullable=True),
        sa.Column("novelty", sa.Double(), nullable=False),
        sa.ForeignKeyConstraint(["image_id"], ["images.id"]),
        sa.ForeignKeyConstraint(["model_id"], ["models.id"]),
        sa.PrimaryKeyConstraint("model_id", "image_id"),
    )
    op.create_index("ix_placements_image_id", "placements", ["image_id"])
    op.create_table(
        "taggings",
        sa.Column("model_id", INTEGER, nullable=False),
        sa.Column("image_id", INTEGER, nullable=False),
        sa.Column("probabilities", sa.LargeBinary(), nullable=False),
        sa.Column("labelled", sa.Boolean(), nullable=False),
        sa.ForeignKeyConstraint(["image_id"], ["images.id"]),
        sa.ForeignKeyConstraint(["model_id"], ["models.id"]),
        sa.PrimaryKeyConstraint("model_id", "image_id"),
    )
    op.create_index("ix_taggings_image_id", "taggings", ["image_id"])
    op.create_table(
        "tag_matches",
        sa.Column("model_id", INTEGER, nullable=False),
        sa.Column("image_id", INTEGER, nullable=False),
        sa.Column("tag", INTEGER, nullable=False),
        sa.ForeignKeyConstraint(
            ["model_id", "image_id"], ["taggings.model_id", "taggings.image_id"], ondelete="CASCADE"
        ),
        sa.PrimaryKeyConstraint("model_id", "image_id", "tag"),
    )
    op.create_index("tag_matches_by_tag", "tag_matches", ["model_id", "tag", "image_id"])
    op.create_table(
        "source_files",
        sa.Column("id", INTEGER, nullable=False),
        sa.Column("source_id", INTEGER, nullable=False),
        sa.Column("path", TEXT, nullable=False),
        sa.Column("stamp", TEXT, nullable=False),
        sa.Column("name", TEXT, nullable=True),
        sa.Column("digest", TEXT, nullable=True),
        sa.Column("cause", TEXT, nullable=True),
        sa.ForeignKeyConstraint(["source_id"], ["sources.id"], ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("id"),
        sa.UniqueConstraint("source_id", "path"),
        sqlite_autoincrement=True,
    )
    op.create_index("ix_source_files_name", "source_files", ["name"])
    op.create_index("source_files_by_cause", "source_files", ["source_id", "cause"])
    op.create_index("source_files_in_order", "source_files", ["source_id", "id"])
    op.create_table(
        "trainings",
        sa.Column("id", INTEGER, nullable=False),
        sa.Column("collection_id", INTEGER, nullable=False),
        sa.Column("kind", TEXT, nullable=False),
        sa.Column("state", TEXT, nullable=False),
        sa.Column("recipe", sa.JSON(), nullable=False),
        sa.Column("extractors", sa.JSON(), nullable=False),
        sa.Column("snapshot", TEXT, nullable=False),
        sa.Column("anchors", INTEGER, nullable=False),
        sa.Column("planned", INTEGER, nullable=False),
        sa.Column("previous", TEXT, nullable=True),
        sa.Column("activation", TEXT, nullable=False),
        sa.Column("cause", TEXT, nullable=True),
        sa.Column("model_id", INTEGER, nullable=True),
        sa.Column("created", sa.Double(), nullable=False),
        sa.ForeignKeyConstraint(["collection_id"], ["collections.id"]),
        sa.ForeignKeyConstraint(["model_id"], ["models.id"]),
        sa.PrimaryKeyConstraint("id"),
        sqlite_autoincrement=True,
    )
    op.create_index("ix_trainings_collection_id", "trainings", ["collection_id"])
    op.create_index("ix_trainings_state", "trainings", ["state"])
    op.create_table(
        "jobs",
        sa.Column("id", INTEGER, nullable=False),
        sa.Column("collection_id", INTEGER, nullable=False),
        sa.Column("kind", TEXT, nullable=False),
        sa.Column("lane", TEXT, nullable=False),
        sa.Column("state", TEXT, nullable=False),
        sa.Column("due", sa.Double(), nullable=False),
        sa.Column("lease", TEXT, nullable=True),
        sa.Column("attempts", INTEGER, nullable=False),
        sa.Column("blocked", TEXT, nullable=True),
        sa.Column("training_id", INTEGER, nullable=True),
        sa.Column("model_id", INTEGER, nullable=True),
        sa.Column("images", sa.JSON(), nullable=False),
        sa.Column("extractors", sa.JSON(), nullable=False),
        sa.Column("size", INTEGER, nullable=False),
        sa.Column("first_image", INTEGER, nullable=True),
        sa.Column("last_image", INTEGER, nullable=True),
        sa.Column("patient", sa.Boolean(), nullable=False),
        sa.Column("key", TEXT, nullable=True),
        sa.Column("task", sa.LargeBinary(), nullable=True),
        sa.ForeignKeyConstraint(["collection_id"], ["collections.id"]),
        sa.ForeignKeyConstraint(["model_id"], ["models.id"]),
        sa.ForeignKeyConstraint(["training_id"], ["trainings.id"]),
        sa.PrimaryKeyConstraint("id"),
        sqlite_autoincrement=True,
    )
    op.create_index("ix_jobs_blocked", "jobs", ["blocked"])
    op.create_index("ix_jobs_collection_id", "jobs", ["collection_id"])
    op.create_index("ix_jobs_key", "jobs", ["key"])
    op.create_index("ix_jobs_model_id", "jobs", ["model_id"])
    op.create_index("ix_jobs_training_id", "jobs", ["training_id"])
    op.create_index("jobs_in_order", "jobs", ["state", "lane", "id"])
    op.create_table(
        "studies",
        sa.Column("id", INTEGER, nullable=False),
        sa.Column("collection_id", INTEGER, nullable=False),
        sa.Column("token", TEXT, nullable=False),
        sa.Column("revoked", sa.Boolean(), nullable=False),
        sa.Column("settings", sa.JSON(), nullable=False),
        sa.Column("images", sa.JSON(), nullable=False),
        sa.Column("respondents", INTEGER, nullable=False),
        sa.Column("answers", INTEGER, nullable=False),
        sa.Column("imported", INTEGER, nullable=False),
        sa.Column("fitted", INTEGER, nullable=False),
        sa.Column("fitted_at", sa.Double(), nullable=False),
        sa.Column("belief", sa.LargeBinary(), nullable=True),
        sa.Column("accuracy", sa.Double(), nullable=True),
        sa.ForeignKeyConstraint(["collection_id"], ["collections.id"]),
        sa.PrimaryKeyConstraint("id"),
        sa.UniqueConstraint("token"),
        sqlite_autoincrement=True,
    )
    op.create_index("ix_studies_collection_id", "studies", ["collection_id"])
    op.create_table(
        "screens",
        sa.Column("study_id", INTEGER, nullable=False),
        sa.Column("respondent", TEXT, nullable=False),
        sa.Column("number", INTEGER, nullable=False),
        sa.Column("purpose", TEXT, nullable=False),
        sa.Column("shown", sa.JSON(), nullable=False),
        sa.Column("skips", INTEGER, nullable=False),
        sa.Column("chosen", sa.JSON(), nullable=False),
        sa.Column("milliseconds", sa.Double(), nullable=True),
        sa.ForeignKeyConstraint(["study_id"], ["studies.id"]),
        sa.PrimaryKeyConstraint("study_id", "respondent", "number"),
    )
    if postgres:
        # Features do not compress, and trying is slow.
        op.execute("ALTER TABLE features ALTER COLUMN blocks SET STORAGE EXTERNAL")
    op.execute("INSERT INTO collections (name, images, failed, anchors) VALUES ('default', 0, 0, 0)")
