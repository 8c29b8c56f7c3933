"""The base classes and field types that the API's schemas share."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

Measure = Literal["euclidean", "dot"]
"""How similarity is measured between two positions: a small distance, or a large dot product."""

Id = Annotated[int, Field(ge=0, le=2**53)]
ModelNumber = Annotated[int, Field(ge=1, le=2**31 - 1)]


class Schema(BaseModel):
    """An immutable object that the API sends or receives."""

    model_config = ConfigDict(frozen=True, defer_build=True)


class RequestSchema(Schema):
    """An object that a caller sends. Unknown fields are rejected, not ignored."""

    model_config = ConfigDict(extra="forbid", defer_build=False)


class Failure(Schema):
    """An image that could not be processed, and the cause."""

    image: str
    cause: str
