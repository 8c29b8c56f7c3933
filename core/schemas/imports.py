"""Schemas for importing, listing, undoing and erasing judgments, and for importing groups and features."""

from datetime import datetime
from typing import Literal

from pydantic import Field

from .base import Measure, RequestSchema, Schema
from .metrics import Exclusion

TripletOrder = Literal["anchor-near-far", "odd-last", "odd-first", "central-first"]

ImportKind = Literal["coords", "answers", "similarities", "distances"]

MIN_CATCH_PASS_RATE = 0.75
"""The fraction of their catch trials that a respondent must pass: both of two, or three of four."""


class ReadingOptions(RequestSchema):
    """The options that apply to both answer files and rating files."""

    columns: dict[str, str] = Field(
        default={}, description="ROLE=HEADING: the column for a role. Separate several headings with commas."
    )
    where: dict[str, str] = Field(
        default={}, description="COLUMN=VALUE: read only the rows that have this value."
    )
    first_index: Literal[0, 1] | None = Field(
        default=None, description="The index of the first line of the names file."
    )


class AnswerOptions(ReadingOptions):
    """Options for reading a file of answers whose column names do not determine its layout."""

    order: TripletOrder | None = Field(default=None, description="What three unnamed columns mean.")
    choice: Literal["item", "from-0", "from-1"] | None = Field(
        default=None, description="Whether a choice is an image, or its position counted from 0 or from 1."
    )


class RatingOptions(ReadingOptions):
    """Options for reading a file of ratings. `columns` and `where` apply to a list of pairs."""


class ImportOptions(AnswerOptions):
    """Options for reading a table. Each kind of table accepts a subset of them."""

    measure: Measure = Field(default="euclidean", description="The similarity measure between positions.")


class Imported(Schema):
    """The result of importing judgments."""

    imports: list[int]
    kind: ImportKind
    rows: int
    dimensions: list[str]
    anchors: int
    """The number of the collection's anchors after the import."""
    added: float
    """The number of rows or answers that were new to the collection."""
    excluded: list[Exclusion] = []
    """The respondents who are excluded from training. Their answers are kept."""
    superseded: list[int] = []
    """The imports that this one corrects. Training no longer uses them."""
    warnings: list[str]


class ImportedGroups(Schema):
    """The result of importing groups."""

    rows: int
    groups: int
    """The number of the collection's groups after the import."""


class ImportedFeatures(Schema):
    """The result of importing feature vectors."""

    name: str
    rows: int
    columns: int
    added: int
    corrected: int
    images: int
    """The number of images that lacked these vectors and are now queued for placement."""
    first: int
    last: int
    """`first` and `last` bound those images' ids, for `backlog`."""
    warnings: list[str]


class ImportInfo(Schema):
    """One import of judgments."""

    id: int
    time: datetime
    kind: ImportKind
    file: str
    rows: int
    images: int
    state: Literal["current", "contained", "replaced"]
    """Training uses the current imports. Every row of a contained import is also in another one."""
    by: int | None
    """The import that contains it or replaced it, if that is known."""


class Undone(Schema):
    """The result of undoing an import."""

    undone: ImportInfo
    restored: list[int]
    """The imports that are current again."""
    anchors: int
    """The number of the collection's anchors after the undo."""


class RespondentInfo(Schema):
    """A respondent who has judgments in the collection."""

    id: str
    answers: int
    """The number of their stored answers and ratings. One that is in several files counts once."""
    excluded: bool
    """Whether they are excluded from training for failing catch trials."""


class Erasure(RequestSchema):
    """A request to erase a respondent's data."""

    respondent: str = Field(min_length=1)


class Erased(Schema):
    """The result of erasing a respondent."""

    answers: int
    imports: list[int]
    """The imports that contained their answers. An import that contained nothing else was deleted."""
    studies: list[int]
    cancelled: list[int]
    """The trainings that were in progress and were cancelled."""
    anchors: int
    """The number of the collection's anchors after the erasure."""
    warnings: list[str]
