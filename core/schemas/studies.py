"""Schemas for studies, which collect answers from respondents."""

from typing import Annotated, Literal

from pydantic import Field

from .base import RequestSchema, Schema

Layout = Literal["2-of-3", "1-of-12", "4-of-12"]
Respondent = Annotated[str, Field(pattern=r"^[\w.@:+-]+$", max_length=100)]

SHOWN_COUNT_BY_LAYOUT: dict[Layout, int] = {"2-of-3": 3, "1-of-12": 13, "4-of-12": 13}
"""The number of images on a screen, including the probe if there is one."""
CHOSEN_COUNT_BY_LAYOUT: dict[Layout, int] = {"2-of-3": 2, "1-of-12": 1, "4-of-12": 4}
"""The number of images that a respondent chooses on a screen."""


class StudyRequest(RequestSchema):
    """The settings of a study."""

    question: str = Field(min_length=1, max_length=1000)
    layout: Layout = "2-of-3"
    consent: str = Field(default="", max_length=50_000)
    screens: int = Field(default=40, ge=1, le=2000)
    """The number of screens per respondent."""
    catch_share: float = Field(default=0.1, ge=0, le=0.5)
    skip_share: float = Field(default=0.2, ge=0, le=1)
    """The fraction of their screens that a respondent may skip. It applies only to the 2-of-3 layout."""
    random_share: float = Field(default=0.15, ge=0, le=1)
    """The fraction of questions that are drawn at random. Accuracy is measured on these."""
    images: int = Field(default=300, ge=13, le=2000)
    """The maximum number of images in the study."""
    code: str = Field(default="", max_length=100)
    """The completion code that a respondent receives. By default it is random."""
    redirect: str = Field(default="", pattern=r"^(https?://\S+)?$", max_length=2008)
    """The URL that a respondent is sent to on completion. `{respondent}` and `{code}` are substituted."""


class StudyInfo(Schema):
    """A study's settings and progress."""

    id: int
    link: str
    """The path of the study's page, relative to the server's URL."""
    revoked: bool
    settings: StudyRequest
    respondents: int
    answers: int
    accuracy: float | None
    """The accuracy of the model that selects questions, on the random questions, which it is not fitted on."""
    warning: str | None


class Welcome(Schema):
    """The information that a respondent sees before the first screen."""

    question: str
    consent: str
    layout: Layout
    choose: int
    screens: int


class Arrival(RequestSchema):
    """A request that identifies a respondent."""

    respondent: Respondent


class Reply(Arrival):
    """A respondent's answer to one screen."""

    number: int = Field(ge=0, le=2000)
    chosen: list[Annotated[int, Field(ge=0, le=11)]] = Field(max_length=4)
    """Zero-based indices into the screen's options. An empty list skips the screen."""
    milliseconds: float = Field(ge=0, le=1e10)


class Turn(Schema):
    """A respondent's next screen, or the completion of their session."""

    number: int
    """The number of screens that the respondent has answered."""
    probe: int | None = None
    options: list[int] = []
    """Indices into the study's images. Empty on completion."""
    skips: int = 0
    code: str | None = None
    redirect: str | None = None
