"""Schemas for neighbour search, explanations, and the tokens that may only search one collection."""

from dataclasses import dataclass
from datetime import datetime
from typing import Annotated, Literal

from pydantic import Field

from .. import limits
from ..errors import KinspaceError
from ..metadata import MetadataValue
from .base import Failure, RequestSchema, Schema
from .images import Placement

ConditionText = Annotated[str, Field(max_length=limits.MAX_CONDITION_LENGTH)]

SEARCH_TOKEN_PREFIX = "kinspace-search-"
TOKEN_CACHE_SECONDS = 0.5
"""How long a server caches the search tokens that it has read."""


class SearchParams(RequestSchema):
    """The number of neighbours to return, and the filters on them."""

    k: int = Field(default=5, ge=1, le=limits.MAX_NEIGHBOURS)
    tags: tuple[str, ...] = Field(default=(), max_length=limits.MAX_FILTER_TAGS)
    """Return only images that have all of these tags."""
    where: tuple[ConditionText, ...] = Field(default=(), max_length=limits.MAX_CONDITIONS)
    """Return only images whose metadata meets all of these conditions."""
    distinct: str | None = None
    """Return only the nearest of the images that share a value in this column."""


class SearchRequest(SearchParams):
    """A search for the neighbours of several stored images."""

    names: list[str] = Field(min_length=1, max_length=limits.MAX_SEARCH_NAMES)


class Neighbour(Schema):
    """An image that a search found, and its distance from the query."""

    image: str
    distance: float
    """In a dot-product space, the negated dot product."""
    metadata: dict[str, MetadataValue] = Field(default_factory=dict)


class Neighbours(Schema):
    """The result of one search."""

    model: int
    query: Placement
    neighbours: list[Neighbour]
    """Nearest first. A stored image is not its own neighbour."""
    warning: str | None = None
    """Why the result cannot be trusted: the model learned nothing, or the query is unlike every anchor."""


@dataclass(frozen=True)
class Missed:
    """The result of a valid search for a name that is unknown or not placed."""

    error: KinspaceError


class Searches(Schema):
    """The results of a search for several names."""

    results: list[Neighbours]
    """In the order of the names."""
    failed: list[Failure]
    """The names that are unknown or not placed."""


class Box(Schema):
    """A rectangle in pixels from the upright image's top left corner. `right` and `bottom` are exclusive."""

    left: int
    top: int
    right: int
    bottom: int

    def __str__(self) -> str:
        """Return the box in the format that a search by region accepts."""
        return f"{self.left},{self.top},{self.right},{self.bottom}"


class Explanation(Schema):
    """A map of how much each region of an image contributes to a model's output."""

    image: str
    model: int
    """The number of the space, or of the tag model."""
    target: Literal["position", "dimension", "tag", "likeness"]
    label: str | None
    """The dimension, the tag or the other image."""
    value: float
    """The whole image's distance from the centre, coordinate, tag decision value, or negated distance to `label`."""
    width: int
    height: int
    cells: list[list[float]]
    """For each cell of a uniform lattice, row by row from the top: `value` minus the value without that cell."""
    box: Box
    """The box whose cells have the largest sum."""
    box_score: float
    """The sum of the cells in `box`."""
    held: list[str]
    """The blocks that the model reads but that cannot be localised. The map omits their contribution."""
    png: str | None = None
    """The rendered map in Base64, if it was requested."""
    warning: str | None = None
    """Set if the model learned nothing."""


class TokenRequest(RequestSchema):
    """A request to create a search token."""

    label: str = Field(default="", max_length=200, pattern=r"^[^\x00-\x1f]*$")
    """A note that identifies the token's holder."""


class TokenInfo(Schema):
    """A search token, without its secret value."""

    id: int
    label: str
    created: datetime
    revoked: bool


class NewToken(TokenInfo):
    """A newly created search token, with its secret value."""

    token: str
    """The secret value, which is returned only once."""
