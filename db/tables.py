"""The ORM tables. A change here needs a migration.

A transaction that changes a collection's images, placements, models or jobs locks the collection's row first. This
keeps the counters exact and makes any other lock order irrelevant.
"""

from enum import StrEnum
from typing import Annotated, Any, ClassVar

from sqlalchemy import (
    JSON,
    BigInteger,
    Double,
    ForeignKey,
    ForeignKeyConstraint,
    Index,
    Integer,
    LargeBinary,
    Text,
    UniqueConstraint,
    text,
)
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from .columns import Float32Vector, Float64Vector, now

_PrimaryKey = Annotated[int, mapped_column(primary_key=True)]
_CollectionId = Annotated[int, mapped_column(ForeignKey("collections.id"))]
_CreatedAt = Annotated[float, mapped_column(default=now())]

# SQLite would otherwise give a deleted row's id to the next one, and a late job its result.
_NEVER_REUSE_IDS = {"sqlite_autoincrement": True}
# Only a query that asks for revisions may use such an index. With stale statistics, a join would scan it for each row.
_REVISION_INDEX_FILTER: dict[str, Any] = dict.fromkeys(
    ("sqlite_where", "postgresql_where"), text("revision > 0")
)


class Base(DeclarativeBase):
    """The declarative base, which maps Python types to column types."""

    type_annotation_map: ClassVar = {
        int: BigInteger().with_variant(Integer(), "sqlite"),
        float: Double(),
        # Names sort by their bytes in both databases.
        str: Text().with_variant(Text(collation="C"), "postgresql"),
        bytes: LargeBinary(),
        list[int]: JSON(),
        list[str]: JSON(),
        dict[str, Any]: JSON(),
    }


class Collection(Base):
    """A named set of images, with its counters, model pointers and metadata columns."""

    __tablename__ = "collections"
    id: Mapped[_PrimaryKey]
    name: Mapped[str] = mapped_column(unique=True)
    images: Mapped[int] = mapped_column(default=0)
    failed: Mapped[int] = mapped_column(default=0)
    anchors: Mapped[int] = mapped_column(default=0)
    active_model: Mapped[int | None]
    next_model: Mapped[int | None]
    """The model that is being backfilled. It becomes active when the backfill ends."""
    previous_model: Mapped[int | None]
    active_tagger: Mapped[int | None]
    next_tagger: Mapped[int | None]
    retrain: Mapped[str | None]
    """The recipe that the scheduler trains when the judgments change."""
    retrain_name: Mapped[str | None]
    judgments_changed_at: Mapped[float | None] = mapped_column("judged", key="judgments_changed_at")
    """The time of the first change to the judgments since the latest training began."""
    metadata_columns: Mapped[dict[str, Any]] = mapped_column(default=dict)
    """Each column's kind, in the order of a row's cells."""
    metadata_revision: Mapped[int] = mapped_column(default=0)
    metadata_since: Mapped[int] = mapped_column(default=0)
    """The latest revision that affected all rows, not only those stored with it. Older caches are invalid."""

    def count_waiting_images(self, placed_count: int) -> int:
        """Return the number of images that wait for a placement, given the active model's `placed_count`."""
        return self.images - self.failed - placed_count

    @property
    def live_model_ids(self) -> list[int]:
        """The ids of the active and pending models, under which a new image is placed or tagged."""
        model_ids = self.active_model, self.next_model, self.active_tagger, self.next_tagger
        return [model_id for model_id in model_ids if model_id is not None]

    @property
    def retained_model_ids(self) -> set[int | None]:
        """The ids of the models whose placements or tags are exempt from garbage collection."""
        return {*self.live_model_ids, self.previous_model}


class Content(Base):
    """Stored bytes, which images in any collection may share."""

    __tablename__ = "contents"
    digest: Mapped[str] = mapped_column(primary_key=True)
    unused_since: Mapped[float | None] = mapped_column(index=True)
    """Set when an upload begins, and when an image that had these bytes is deleted."""
    uploads: Mapped[int] = mapped_column(default=0)
    """The number of uploads that have begun and are not yet registered as images."""


class Image(Base):
    """A name for stored bytes. Replacing the bytes under a name creates a new row."""

    __tablename__ = "images"
    __table_args__ = (
        UniqueConstraint("collection_id", "name"),
        Index("images_in_order", "collection_id", "id"),
        Index("images_by_failure", "collection_id", "failed", "name"),
        _NEVER_REUSE_IDS,
    )
    id: Mapped[_PrimaryKey]
    collection_id: Mapped[_CollectionId]
    name: Mapped[str]
    digest: Mapped[str] = mapped_column(ForeignKey("contents.digest"), index=True)
    failed: Mapped[bool] = mapped_column(default=False)
    """A failed image has no placement."""
    cause: Mapped[str | None]


class DepartedAnchor(Base):
    """A judged image that was deleted from its source. It appears in no result, but training continues to use it."""

    __tablename__ = "departed_anchors"
    collection_id: Mapped[_CollectionId] = mapped_column(primary_key=True)
    name: Mapped[str] = mapped_column(primary_key=True)
    digest: Mapped[str] = mapped_column(ForeignKey("contents.digest"), index=True)


class Source(Base):
    """A watched directory or bucket prefix."""

    __tablename__ = "sources"
    __table_args__ = (UniqueConstraint("collection_id", "location"), _NEVER_REUSE_IDS)
    id: Mapped[_PrimaryKey]
    collection_id: Mapped[_CollectionId]
    location: Mapped[str]
    prefix: Mapped[str]
    prune: Mapped[bool] = mapped_column(default=False)
    """Whether the next complete listing's deletions are applied, however many files are missing from it."""
    cause: Mapped[str | None]
    """Why the latest listing was not fully applied."""
    access: Mapped[dict[str, Any]] = mapped_column(default=dict)
    """The connection options of its bucket. They contain no secret."""
    in_place: Mapped[bool] = mapped_column(default=False)
    """Whether images are read from the source instead of being copied."""
    watched: Mapped[bool] = mapped_column(default=True)


class SourceFile(Base):
    """The last ingested version of a source's file."""

    __tablename__ = "source_files"
    __table_args__ = (
        UniqueConstraint("source_id", "path"),
        Index("source_files_in_order", "source_id", "id"),
        Index("source_files_by_cause", "source_id", "cause"),
        Index("source_files_by_digest", "digest", "source_id"),
        _NEVER_REUSE_IDS,
    )
    id: Mapped[_PrimaryKey]
    source_id: Mapped[int] = mapped_column(ForeignKey("sources.id", ondelete="CASCADE"))
    path: Mapped[str]
    file_version: Mapped[str] = mapped_column("stamp", key="file_version")
    """The file version, which changes when the content does."""
    name: Mapped[str | None] = mapped_column(index=True)
    digest: Mapped[str | None]
    """The image called `name` belongs to the source for as long as it has this digest."""
    cause: Mapped[str | None]
    """Why the file was refused."""


class Extractor(Base):
    """A stored extractor spec. Machines whose features for the probe image differ get one row each."""

    __tablename__ = "extractors"
    id: Mapped[_PrimaryKey]
    identity: Mapped[str] = mapped_column(index=True)
    serialized_spec: Mapped[bytes] = mapped_column("pin", key="serialized_spec")
    """The serialized `ExtractorSpec`."""
    vectors: Mapped[str | None]
    """The name of the vector set that this is a version of. Such features are imported, never computed."""


class VectorSet(Base):
    """Imported vectors that were computed by one method. A later set of the same name replaces it."""

    __tablename__ = "vector_sets"
    id: Mapped[_PrimaryKey]
    collection_id: Mapped[_CollectionId] = mapped_column(index=True)
    name: Mapped[str]
    columns: Mapped[list[str]] = mapped_column(deferred=True)
    centre: Mapped[Any] = mapped_column(Float64Vector(), nullable=False, deferred=True)
    spread: Mapped[Any] = mapped_column(Float64Vector(), nullable=False, deferred=True)
    versions: Mapped[list[int]]
    """The extractor id of each version, oldest first. A correction adds a version."""
    written: Mapped[int]
    """The number of rows that have been written to the latest version."""


class Feature(Base):
    """The serialized feature blocks that one extractor gives for one image's bytes."""

    __tablename__ = "features"
    digest: Mapped[str] = mapped_column(ForeignKey("contents.digest", ondelete="CASCADE"), primary_key=True)
    extractor_id: Mapped[int] = mapped_column(ForeignKey("extractors.id"), primary_key=True)
    blocks: Mapped[bytes]


class Import(Base):
    """One imported table of judgments."""

    __tablename__ = "imports"
    __table_args__ = _NEVER_REUSE_IDS
    id: Mapped[_PrimaryKey]
    collection_id: Mapped[_CollectionId] = mapped_column(index=True)
    kind: Mapped[str]
    file: Mapped[str]
    dimensions: Mapped[list[str]]
    measure: Mapped[str] = mapped_column(default="euclidean")
    rows: Mapped[bytes | None] = mapped_column(deferred=True)
    """All of the file's answers or ratings, serialized."""
    replaced: Mapped[bool] = mapped_column(default=False)
    replaced_by: Mapped[int | None]
    """The id of the import that replaced or contains it."""
    independent: Mapped[bool] = mapped_column(default=False)
    """True if it was imported with `--append`: its rows count even where an earlier import has equal ones."""
    supersedes: Mapped[bool] = mapped_column(default=False)
    """True if it replaced other imports by correcting them, not because of `--replace`."""
    created: Mapped[_CreatedAt]


class JudgedName(Base):
    """An image that an import judges. It is referenced by name, so the import outlives the image's removal."""

    __tablename__ = "judged_names"
    import_id: Mapped[int] = mapped_column(ForeignKey("imports.id", ondelete="CASCADE"), primary_key=True)
    name: Mapped[str] = mapped_column(primary_key=True)
    position: Mapped[bytes | None]
    """Its imported coordinates, from `encode_vectors`. Imports are read in bulk and compared by these bytes."""
    digest: Mapped[str | None] = mapped_column(index=True)
    """The digest of the picture that was judged. Null while no readable image has had the name."""


class Fingerprint(Base):
    """A judged picture's perceptual fingerprint, which identifies its copies after its bytes are deleted."""

    __tablename__ = "fingerprints"
    digest: Mapped[str] = mapped_column(primary_key=True)
    data: Mapped[bytes]


class GroupedName(Base):
    """The group label of an image name."""

    __tablename__ = "grouped_names"
    collection_id: Mapped[_CollectionId] = mapped_column(primary_key=True)
    name: Mapped[str] = mapped_column(primary_key=True)
    label: Mapped[str]


class MetadataRow(Base):
    """An image's metadata. It is keyed by name, so it survives the replacement of the image's bytes."""

    __tablename__ = "metadata_rows"
    __table_args__ = (Index("metadata_by_revision", "collection_id", "revision", **_REVISION_INDEX_FILTER),)

    collection_id: Mapped[_CollectionId] = mapped_column(primary_key=True)
    name: Mapped[str] = mapped_column(primary_key=True)
    cells: Mapped[list[str]]
    """One string per column, empty where there is no value. Columns added since the row was written are absent."""
    revision: Mapped[int]


class Token(Base):
    """A token that may only search one collection."""

    __tablename__ = "tokens"
    __table_args__ = _NEVER_REUSE_IDS

    id: Mapped[_PrimaryKey]
    collection_id: Mapped[_CollectionId]
    label: Mapped[str]
    digest: Mapped[str] = mapped_column(unique=True)
    revoked: Mapped[bool] = mapped_column(default=False)
    created: Mapped[_CreatedAt]


class PageSession(Base):
    """A signed-in browser. Signing out deletes the row."""

    __tablename__ = "page_sessions"
    digest: Mapped[str] = mapped_column(primary_key=True)
    """A keyed hash of the cookie's value."""
    expires: Mapped[float]


class Fault(Base):
    """The latest failure of a background operation on a collection. Its next success deletes the row."""

    __tablename__ = "faults"
    collection_id: Mapped[_CollectionId] = mapped_column(primary_key=True)
    operation: Mapped[str] = mapped_column(primary_key=True)
    cause: Mapped[str]
    failure_count: Mapped[int] = mapped_column(default=1)
    retry_at: Mapped[float] = mapped_column(default=0)
    """The earliest time of the next attempt."""


class ActivationPolicy(StrEnum):
    """The policy for activating a training's model."""

    ALWAYS = "always"
    UNLESS_WORSE = "unless-worse"
    NEVER = "never"


class ModelKind(StrEnum):
    """What a model predicts: positions in a space, or tags."""

    SPACE = "space"
    TAGS = "tags"


class Training(Base):
    """One run of a recipe on a snapshot of a collection's judgments."""

    __tablename__ = "trainings"
    __table_args__ = _NEVER_REUSE_IDS
    id: Mapped[_PrimaryKey]
    collection_id: Mapped[_CollectionId] = mapped_column(index=True)
    kind: Mapped[str] = mapped_column(default=ModelKind.SPACE)
    state: Mapped[str] = mapped_column(index=True)
    recipe: Mapped[dict[str, Any]]
    extractors: Mapped[list[int]]
    """One extractor id for each of the recipe's features."""
    snapshot: Mapped[str]
    anchors: Mapped[int]
    planned: Mapped[int] = mapped_column(default=0)
    """The expected maximum number of fitting jobs."""
    previous: Mapped[str | None]
    """The key of the model that a learned space is aligned with."""
    activation: Mapped[str] = mapped_column(default=ActivationPolicy.ALWAYS)
    cause: Mapped[str | None]
    model_id: Mapped[int | None] = mapped_column(ForeignKey("models.id"))
    created: Mapped[_CreatedAt]


class Model(Base):
    """A trained model, numbered within its collection and kind. `key` locates its file in the object store."""

    __tablename__ = "models"
    __table_args__ = (UniqueConstraint("collection_id", "kind", "number"), _NEVER_REUSE_IDS)
    id: Mapped[_PrimaryKey]
    collection_id: Mapped[_CollectionId]
    kind: Mapped[str] = mapped_column(default=ModelKind.SPACE)
    number: Mapped[int]
    key: Mapped[str]
    extractors: Mapped[list[int]]
    """One extractor id for each of the model's extractor specs."""
    summary: Mapped[dict[str, Any]]
    unit: Mapped[float]
    """The distance in the user's units that corresponds to a distance of 1 between `Placement.point` values."""
    placed: Mapped[int] = mapped_column(default=0)
    """The number of images that it has placed or tagged."""
    missing_vector_count: Mapped[int] = mapped_column("stranded", key="missing_vector_count", default=0)
    """The number of images that lacked an imported vector or were unreadable when the latest backfill ended."""
    revision: Mapped[int] = mapped_column(default=0)
    """Incremented by every change to its placements."""
    indexed: Mapped[bool] = mapped_column(default=False)
    backfill_after_id: Mapped[int] = mapped_column("fill_after", key="backfill_after_id", default=0)
    backfill_until_id: Mapped[int | None] = mapped_column("fill_until", key="backfill_until_id", index=True)
    """Set during a backfill, which covers the images whose ids are in (`fill_after`, `fill_until`]."""
    created: Mapped[_CreatedAt]

    @property
    def by_dot_product(self) -> bool:
        """Whether similarity is the dot product, not Euclidean distance."""
        return self.summary.get("measure") == "dot"

    @property
    def tags(self) -> list[str]:
        """A tag model's tag names, in the order of its probabilities."""
        return [score["tag"] for score in self.summary["held_out"]]


class Placement(Base):
    """An image's position under a space model. `point` is the scaled form that searches use."""

    __tablename__ = "placements"
    __table_args__ = (Index("placements_by_revision", "model_id", "revision", **_REVISION_INDEX_FILTER),)
    model_id: Mapped[int] = mapped_column(ForeignKey("models.id"), primary_key=True)
    image_id: Mapped[int] = mapped_column(ForeignKey("images.id"), primary_key=True, index=True)
    position: Mapped[Any] = mapped_column(Float64Vector(), nullable=False)
    point: Mapped[Any] = mapped_column(Float32Vector(), nullable=False)
    anchor: Mapped[bool]
    radius: Mapped[float | None]
    novelty: Mapped[float]
    revision: Mapped[int] = mapped_column(default=0)
    """The model's revision after this row was written."""


class Tagging(Base):
    """An image's tag probabilities under a tag model."""

    __tablename__ = "taggings"
    model_id: Mapped[int] = mapped_column(ForeignKey("models.id"), primary_key=True)
    image_id: Mapped[int] = mapped_column(ForeignKey("images.id"), primary_key=True, index=True)
    probabilities: Mapped[Any] = mapped_column(Float64Vector(), nullable=False)
    labelled: Mapped[bool]


class TagMatch(Base):
    """A tag that an image has, for searches to filter by."""

    __tablename__ = "tag_matches"
    __table_args__ = (
        ForeignKeyConstraint(
            ["model_id", "image_id"], ["taggings.model_id", "taggings.image_id"], ondelete="CASCADE"
        ),
        Index("tag_matches_by_tag", "model_id", "tag", "image_id"),
    )
    model_id: Mapped[_PrimaryKey]
    image_id: Mapped[_PrimaryKey]
    tag: Mapped[_PrimaryKey]
    """An index into `Model.tags`."""


class JobState(StrEnum):
    """The stage that a job has reached."""

    WAITING = "waiting"
    SENT = "sent"
    RUNNING = "running"
    DONE = "done"


class QueueName(StrEnum):
    """The job queues, in descending order of priority."""

    ARRIVALS = "arrivals"
    TRAINING = "training"
    BULK = "bulk"


class Job(Base):
    """A unit of work. An image job is deleted when done. A training's job remains, as the record of its result."""

    __tablename__ = "jobs"
    __table_args__ = (Index("jobs_in_order", "state", "queue_name", "id"), _NEVER_REUSE_IDS)
    id: Mapped[_PrimaryKey]
    collection_id: Mapped[_CollectionId] = mapped_column(index=True)
    kind: Mapped[str]
    queue_name: Mapped[str] = mapped_column("lane", key="queue_name")
    """A `QueueName` value."""
    state: Mapped[str] = mapped_column(default=JobState.WAITING)
    due: Mapped[float] = mapped_column(default=0)
    """If waiting, the earliest time to send it. If sent, the time of sending. If running, the lease's expiry."""
    lease: Mapped[str | None]
    attempts: Mapped[int] = mapped_column(default=0)
    blocked: Mapped[str | None] = mapped_column(index=True)
    """The cause for which the job was postponed: an outage, or a problem that the operator must fix."""
    training_id: Mapped[int | None] = mapped_column(ForeignKey("trainings.id"), index=True)
    model_id: Mapped[int | None] = mapped_column(ForeignKey("models.id"), index=True)

    images: Mapped[list[int]] = mapped_column(default=list)
    extractors: Mapped[list[int]] = mapped_column(default=list)
    """The ids of extractors to run in addition to those of the live models."""
    size: Mapped[int] = mapped_column(default=0)
    first_image: Mapped[int | None]
    last_image: Mapped[int | None]
    retry_on_decode_error: Mapped[bool] = mapped_column("patient", key="retry_on_decode_error", default=False)
    """Whether to retry on a decode error instead of failing the image, because its file may still be being written."""

    key: Mapped[str | None] = mapped_column(index=True)
    task: Mapped[bytes | None] = mapped_column(deferred=True)


class Study(Base):
    """A study that collects answers from respondents through its own link."""

    __tablename__ = "studies"
    __table_args__ = _NEVER_REUSE_IDS
    id: Mapped[_PrimaryKey]
    collection_id: Mapped[_CollectionId] = mapped_column(index=True)
    token: Mapped[str] = mapped_column(unique=True)
    revoked: Mapped[bool] = mapped_column(default=False)
    settings: Mapped[dict[str, Any]]
    images: Mapped[list[str]] = mapped_column(deferred=True)
    respondents: Mapped[int] = mapped_column(default=0)
    answers: Mapped[int] = mapped_column(default=0)
    imported: Mapped[int] = mapped_column(default=0)
    """The number of answers that have been imported as the collection's judgments."""
    fitted: Mapped[int] = mapped_column(default=0)
    """The number of answers at the latest fit of `belief`."""
    fitted_at: Mapped[float] = mapped_column(default=0)
    serialized_posterior: Mapped[bytes | None] = mapped_column(
        "belief", key="serialized_posterior", deferred=True
    )
    """The serialized `EmbeddingPosterior` that selects questions."""
    accuracy: Mapped[float | None]


class ScreenPurpose(StrEnum):
    """The reason why a screen was selected."""

    ADAPTIVE = "adaptive"
    RANDOM = "random"
    CATCH = "catch"


class Screen(Base):
    """A question for one respondent. It is stored when first shown, so that a reload shows the same one."""

    __tablename__ = "screens"
    study_id: Mapped[int] = mapped_column(ForeignKey("studies.id"), primary_key=True)
    respondent: Mapped[str] = mapped_column(primary_key=True)
    number: Mapped[int] = mapped_column(primary_key=True)
    purpose: Mapped[str]
    shown: Mapped[list[int]]
    """Indices into `Study.images`. The probe, if any, comes first."""
    skips: Mapped[int]
    """The number of skips that the respondent has left."""
    chosen: Mapped[list[int]] = mapped_column(default=list)
    milliseconds: Mapped[float | None]
    """The response time. Null until the screen is answered."""
