"""Schemas for training, listing, comparing, evaluating and exporting models, and for a collection's status."""

from enum import StrEnum
from typing import Literal

from pydantic import Field

from .. import limits
from ..metadata import MetadataKind
from .base import Failure, Id, Measure, ModelNumber, RequestSchema, Schema
from .images import Added, ImageCounts, TaggerInfo
from .imports import ImportKind
from .metrics import Exclusion, MethodScore, Score
from .sources import SourceInfo

ExportFormat = Literal["csv", "parquet", "xlsx", "npz", "mat"]

MODEL_FILE_MAGIC = b"kinspace-model sha256:"
"""The start of a model file's first line, which ends with the checksum of the rest. A `ModelCard` line follows."""

METRIC_LABELS = {
    "mee": "MEE",
    "mae": "MAE",
    "mse": "MSE",
    "r2": "R²",
    "mae_relative": "Relative MAE",
    "answer_accuracy": "Answer accuracy",
    "rating_correlation": "Rating correlation",
}
"""The display name of each metric of a `Score`."""

OmissionReason = Literal["anchor", "same-bytes", "near-copy", "similar", "waiting", "failed", "asked"]

WARNING_HEADER = "Kinspace-Warning"
"""The response header that holds an export's warning."""


class RecipeInfo(Schema):
    """A recipe and its TOML text."""

    name: str
    description: str
    text: str


class RecipeRequest(RequestSchema):
    """A request that specifies a recipe."""

    recipe: str = "default"
    """A built-in recipe's name, or a recipe's TOML."""


class TrainingState(StrEnum):
    """The stage that a training has reached."""

    EXTRACTING = "extracting"
    FITTING = "fitting"
    PLACING = "placing"
    DONE = "done"
    FAILED = "failed"
    CANCELLED = "cancelled"


OPEN_TRAINING_STATES = (TrainingState.EXTRACTING, TrainingState.FITTING, TrainingState.PLACING)


class TrainingRequest(RecipeRequest):
    """A request to train a model."""

    dimensions: int | None = Field(default=None, ge=1, le=limits.MAX_DIMENSIONS)
    """The number of dimensions to learn from answers or ratings. By default the grid search chooses it."""
    imports: list[Id] | None = Field(default=None, max_length=1000)
    """Train on these imports alone, not on all of the collection's judgments."""
    activate: bool = True
    """If false, the model is kept, and places nothing until it is activated."""


class ModelInfo(Schema):
    """A stored model's state and held-out score."""

    number: int
    state: Literal["active", "placing", "previous", "kept"]
    recipe: str
    dimensions: list[str]
    anchors: int
    placed: int
    learned: bool
    verdict: str
    held_out: Score
    measure: Measure
    warnings: list[str]


class TrainingInfo(Schema):
    """A training's progress and result."""

    id: int
    state: TrainingState
    planned: int = 0
    """The expected maximum number of fitting jobs."""
    done: int = 0
    total: int = 0
    """`done` and `total` count images while extracting or placing, and jobs while fitting."""
    cause: str | None = None
    """Why the training failed or is blocked."""
    blocked: bool = False
    model: ModelInfo | None = None
    tagger: TaggerInfo | None = None
    """Set instead of `model` if the training learned tags."""
    warnings: list[str] = []
    """The warnings of `status`, if the client waited."""


class ModelPage(Schema):
    """One page of a collection's models."""

    models: list[ModelInfo]
    next: int | None
    """The `after` value of the next page. Null on the last page."""


class Retraining(RequestSchema):
    """A collection's automatic retraining setting."""

    recipe: str | None
    """The recipe to train when the judgments change: a name or TOML, and a name in the response. Null disables it."""


class Cancelled(Schema):
    """The trainings and the activation that were cancelled."""

    trainings: list[int]
    activation: bool
    """Whether an activation was pending."""


class Status(Schema):
    """The current state of a collection."""

    collection: str
    images: ImageCounts
    anchors: int
    model: ModelInfo | None
    tagger: TaggerInfo | None = None
    training: TrainingInfo | None
    """The latest training."""
    retrain: str | None
    """The name of the recipe that is trained when the judgments change."""
    sources: list[SourceInfo]
    metadata: dict[str, MetadataKind] = {}
    """The kind of each metadata column, by name."""
    blocked: str | None
    warnings: list[str] = []
    """Problems that do not block the jobs, such as images that no job will place."""


class CollectionInfo(Schema):
    """A collection's name, image count and active model."""

    name: str
    images: int
    model: int | None


class Selection(RequestSchema):
    """The images and the model of an export or a report. The default is every image, under the active model."""

    images: list[str] | None = None
    model: ModelNumber | None = None
    failed: list[Failure] = []
    """Files that the client could not send, for the report to list."""


class RunResult(Schema):
    """The result of `kinspace run`."""

    out: str
    images: Added
    excluded: list[Exclusion]
    placed: int
    model: ModelInfo


class Need(Schema):
    """An extractor that the model requires to place images."""

    kind: str
    version: str
    """The versions of the decoder and of the extractor's code, then the digest of any weights or files."""
    repository: str | None = None
    """The weights' name on Hugging Face."""
    sha256: str | None = None
    """The digest of the repository's model.safetensors."""
    files: list[str] = []
    """Files on the exporting machine, such as an ONNX network. The model file does not include them."""


class ModelCard(Schema):
    """The human-readable JSON header of a model file."""

    format: int
    kinspace: str
    """The version that wrote the file."""
    recipe: str
    dimensions: list[str]
    anchors: int
    verdict: str
    held_out: Score
    needs: list[Need]


class ComparisonRequest(RequestSchema):
    """A request to compare two models."""

    first: ModelNumber
    second: ModelNumber
    images: list[str] = Field(default=[], max_length=limits.MAX_COMPARISON_QUERIES)
    """The images whose neighbours are compared. By default, a sample of `sample` images."""
    sample: int = Field(default=8, ge=0, le=limits.MAX_COMPARISON_QUERIES)
    k: int = Field(default=5, ge=1, le=limits.MAX_COMPARISON_NEIGHBOURS)
    page: bool = False
    """Whether the response also contains the comparison as an HTML page with thumbnails."""


class Figure(Schema):
    """One model's held-out value of one metric."""

    value: float | None
    interval: tuple[float, float] | None


class Paired(Schema):
    """Mean held-out errors on the anchors whose judgments both models have, as fractions of the baseline's error."""

    anchors: int
    errors: tuple[float, float]
    difference: float
    """The second model's error minus the first's."""
    interval: tuple[float, float]
    """The 95% confidence interval of `difference`."""
    better: int | None
    """The number of the model that is clearly better, if one is."""


class NeighbourLists(Schema):
    """One image's neighbours under each of two models."""

    image: str
    first: list[str]
    second: list[str]
    """`first` and `second` are each sorted nearest first."""
    shared: int


class Comparison(Schema):
    """A comparison of two models' held-out scores and neighbours."""

    models: tuple[ModelInfo, ModelInfo]
    figures: dict[str, tuple[Figure, Figure]]
    """Both models' values, for each metric that either has."""
    paired: Paired | None
    """Null unless at least two anchors have the same judgments in both."""
    verdict: str
    neighbours: list[NeighbourLists]
    overlap: float | None
    """The fraction of `neighbours` that both models find."""
    searched: int
    """The number of images that were searched for neighbours."""
    images: int
    """The number of images in the collection, excluding failed ones."""
    warnings: list[str]
    page: str | None = None


class LeftOut(Schema):
    """The judgments that an evaluation omitted for one reason."""

    reason: OmissionReason
    cause: str
    """A description of `reason`."""
    judgments: int
    """The number of coordinate rows, triplets or rated pairs. Each counts under one reason."""
    images: list[str]


class Scored(Schema):
    """The scores of a model and of the baselines on a set of judgments."""

    new_images: bool
    """False for new questions about images that the model trained on."""
    images: int
    judgments: int
    """The number of coordinate rows, triplets or rated pairs."""
    summary: str
    score: Score
    baselines: list[MethodScore]


class Evaluation(Scored):
    """The result of scoring a model on new judgments."""

    model: int
    kind: ImportKind
    on_trained_images: Scored | None = None
    """If the file covers both new and training images, the scores on the new questions about the training images."""
    left_out: list[LeftOut]
    warnings: list[str]


class ExportResult(Schema):
    """The file that an export wrote."""

    file: str
    warning: str | None = None
    """Set if the model learned nothing."""
