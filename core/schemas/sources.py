"""Schemas for the buckets and directories that the server reads itself."""

import re
from typing import TYPE_CHECKING, Any

from pydantic import Field, field_validator

from .base import Failure, RequestSchema, Schema


class Access(RequestSchema):
    """The connection options of a bucket. Credentials come from AWS's default chain, in the server's processes."""

    endpoint: str | None = Field(default=None, max_length=300)
    """The URL of an S3 server other than AWS."""
    region: str | None = Field(default=None, pattern=r"^[A-Za-z0-9][A-Za-z0-9-]{0,62}$")
    profile: str | None = Field(default=None, pattern=r"^[A-Za-z0-9_.@+/:-]{1,128}$")
    """One of the server's AWS profiles."""

    @field_validator("endpoint")
    @classmethod
    def _validate_endpoint(cls, url: str | None) -> str | None:
        if url is not None and not re.fullmatch(
            r"https?://([\w.-]+|\[[0-9a-fA-F:]+\])(:\d{1,5})?/?", url, re.A
        ):
            raise ValueError("give a URL such as https://s3.example.com, with no user, password or path")
        return url and url.rstrip("/").lower()

    @property
    def specified_options(self) -> dict[str, str]:
        """The connection options that are set, by name."""
        return {name: value for name in Access.model_fields if (value := getattr(self, name))}

    @property
    def access(self) -> Access:
        """The connection options alone, without a subclass's fields."""
        return Access(**self.specified_options)

    if TYPE_CHECKING:

        def __hash__(self) -> int: ...


class SourceRequest(Access):
    """The location of a bucket prefix or a directory to read images from."""

    location: str = Field(max_length=4096)
    """`s3://BUCKET/PREFIX`, or the absolute path of a directory on the scheduler's machine."""
    prefix: str = ""
    """The directory prefix of each image's name."""


class WatchRequest(SourceRequest):
    """A request to keep a collection synchronized with a source."""

    prune: bool = False
    """Apply the deletions in the next complete listing, however many files are missing from it."""
    in_place: bool = True
    """False copies a bucket's images. A source that copies continues to do so, and a directory is always copied."""


class CopyRequest(SourceRequest):
    """A request to copy one page of objects from a bucket."""

    replace: bool = False
    after: str = ""


class SourceInfo(Schema):
    """The state of a watched source."""

    location: str
    prefix: str
    cause: str | None
    """Why the latest listing was not fully applied."""
    refused: list[Failure]
    """The first hundred files that could not be added."""
    skipped: int
    """The number of files that are hidden or not images."""
    in_place: bool = False
    """Whether images are read from the source instead of being copied."""
    endpoint: str | None = None
    region: str | None = None
    profile: str | None = None


def parse_stored_access(stored_options: dict[str, Any]) -> Access | None:
    """Return the `Access` in a `Source.access` value, or None for the KINSPACE_S3_* server and its keys.

    None is stored as an empty dict, and AWS with no options as three nulls.
    """
    return Access(**stored_options) if stored_options else None
