"""Schemas for images, their placements and tags, the map, and the job queues."""

from typing import Literal

from pydantic import Field

from ..metadata import MetadataValue
from .base import Failure, RequestSchema, Schema
from .metrics import Intervals

TagFormat = Literal["csv", "parquet", "xlsx"]

ImageState = Literal["placed", "waiting", "failed"]

TAG_THRESHOLD = 0.5
"""An image has a tag if its probability is above this."""


class TagScore(Schema):
    """One tag's scores on images that were held out from the SVM, the choice of C and the calibration."""

    tag: str
    positives: int
    negatives: int
    precision: float | None
    """Null if no held-out image was given the tag."""
    recall: float
    average_precision: float
    intervals: Intervals = {}


class TagReport(Schema):
    """A tag model's hyperparameters and held-out scores."""

    recipe: str
    kernel: str
    C: float
    labelled: int
    folds: int
    held_out: list[TagScore]
    warnings: list[str]


class TaggerInfo(TagReport):
    """A stored tag model."""

    number: int
    tagged: int
    """The number of images that it has tagged."""


class ImageTags(Schema):
    """An image's tags under one tag model."""

    model: int
    tags: list[str]
    probabilities: dict[str, float]
    """The probability of every tag. It is 1 or 0 where the table of labels gave the value."""


class Placement(Schema):
    """An image's position under one model, with its radius and novelty."""

    image: str
    model: int
    """The model's number, or 0 for a model that was loaded from a file."""
    coordinates: dict[str, float]
    origin: Literal["anchor", "placed"]
    radius: float | None
    """Null if the image is too far from every anchor for an estimate."""
    novelty: float
    warning: str | None = Field(default=None, exclude_if=lambda warning: warning is None)
    """Set if the model learned nothing, and otherwise absent from the JSON."""


class Placements(Schema):
    """The placements of several images, and the images that failed."""

    placements: list[Placement]
    failed: list[Failure]


class ImageInfo(Schema):
    """A stored image's state, placement, tags and metadata."""

    image: str
    digest: str
    state: ImageState
    cause: str | None = None
    placement: Placement | None = None
    tags: ImageTags | None = None
    metadata: dict[str, MetadataValue] = {}


class ImagePage(Schema):
    """One page of a collection's images."""

    images: list[ImageInfo]
    next: str | None
    """The `after` value of the next page. Null on the last page."""


class Offer(RequestSchema):
    """An image that a client is about to upload."""

    image: str
    digest: str = Field(pattern="^[0-9a-f]{64}$")
    """SHA-256, in hexadecimal."""


class Receipt(Schema):
    """The result of adding one file."""

    image: str
    status: Literal["added", "replaced", "unchanged", "skipped", "refused"]
    id: int | None = None
    cause: str | None = None


class Receipts(Schema):
    """The results of adding several files."""

    files: list[Receipt]


class Backlog(Schema):
    """The images whose jobs have not finished."""

    images: int
    """The number of images that still wait for a job."""
    blocked: str | None
    """The cause that stops the jobs, if it needs the operator's intervention."""


class Added(Schema):
    """The result of adding files and directories."""

    added: int
    replaced: int
    unchanged: int
    skipped: int
    """The number of files that are not images."""
    failed: list[Failure]
    warnings: list[str] = []


class Removed(Schema):
    """The number of images that were removed."""

    removed: int


class Retried(Schema):
    """The result of retrying the failed images."""

    images: int
    first: int
    last: int
    """`first` and `last` bound the images' ids, for `backlog`."""
    failed: list[Failure] = []
    """The images that failed again, if the client waited."""


class Copied(Receipts):
    """The result of copying one page of objects from a bucket."""

    skipped: int
    next: str | None
    """The `after` value that copies the next page. Null after the last page."""


class ImageCounts(Schema):
    """The number of a collection's images in each state."""

    total: int
    placed: int
    waiting: int
    failed: int


class MapAxis(Schema):
    """A projection axis. A position's coordinate on it is `(position - origin) @ direction`."""

    label: str
    origin: list[float]
    direction: list[float]


class MapInfo(Schema):
    """The axes on which a model's map can be drawn."""

    model: int
    dimensions: list[str]
    projection: list[MapAxis]
    """The anchors' first two principal axes. Empty if the map can show all the dimensions directly."""
    axes: list[int]
    """The one or two axes to show first. Axes are numbered from 0: the dimensions, then the projection."""
    warning: str | None = None
    """Set if the model learned nothing."""


class Queue(Schema):
    """The job counts of one queue."""

    lane: str
    """The queue's name."""
    waiting: int
    running: int


class Queues(Schema):
    """The unfinished jobs of all collections, by queue."""

    queues: list[Queue]
    flower: str | None
