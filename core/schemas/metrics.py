"""Schemas for a model's held-out metrics, which are the content of report.json."""

from typing import Literal

from .base import Failure, Measure, Schema

Intervals = dict[str, tuple[float, float]]
"""The 95% confidence interval of each metric, by name. Older models have none."""


NOT_LEARNED_WARNING = (
    "Nothing was learned: this model does not clearly beat guessing on held-out images, "
    "so its positions and neighbours cannot be trusted."
)
"""ASCII, because it is also sent as an HTTP header."""


class DimensionScore(Schema):
    """Errors on one dimension. `r2` and `mae_relative` are null where it is constant."""

    dimension: str
    mae: float
    mse: float
    r2: float | None
    mae_relative: float | None
    intervals: Intervals = {}


class Score(Schema):
    """Held-out errors in the user's units. `mae_relative` is a fraction of each dimension's range.

    A space that was learned from answers has only `answer_accuracy`, and one from ratings only `rating_correlation`.
    """

    mee: float | None = None
    mae: float | None = None
    mse: float | None = None
    r2: float | None = None
    mae_relative: float | None = None
    answer_accuracy: float | None = None
    rating_correlation: float | None = None
    intervals: Intervals = {}
    per_dimension: list[DimensionScore] = []

    def format_metric(self, metric: str, format_spec: str) -> str:
        """Return `metric` as in "0.80 (95% CI 0.75 to 0.84)", with each number formatted by `format_spec`."""
        text = format(getattr(self, metric), format_spec)
        if interval := self.intervals.get(metric):
            return f"{text} (95% CI {interval[0]:{format_spec}} to {interval[1]:{format_spec}})"
        return text


class MethodScore(Score):
    """The score of one method, or of a baseline: `mean`, `rvm` or `rnm`."""

    name: str


class Share(Schema):
    """The weight of one method in the prediction of one dimension."""

    dimension: str
    method: str
    weight: float


class Tuned(Schema):
    """The hyperparameters that the grid search chose for one method, on all the anchors."""

    method: str
    parameters: dict[str, str]


class Agreement(Schema):
    """The agreement between repeated answers to the same question."""

    share: float
    """The fraction of pairs of answers to one question that are equal."""
    questions: int
    """The number of questions that were asked more than once."""


class Curve(Schema):
    """The score as a function of the number of dimensions or of judgments."""

    against: str
    tested_on: str
    values: list[float]
    scores: list[float]


class Exclusion(Schema):
    """A respondent who is excluded from training, and the cause."""

    respondent: str
    cause: str


class Report(Schema):
    """A model's validation report."""

    collection: str = ""
    model: int = 0
    recipe: str
    method: str
    """The entry of `methods` that the model uses. `held_out` repeats its score."""
    dimensions: list[str]
    anchors: int
    copies: int
    """The number of anchors in `copy_groups`. Where that is null, it includes those with very similar features."""
    copy_groups: list[list[str]] | None = None
    """The names of the anchors that show one picture: re-saved, converted or resized. Null in older models."""
    similar_anchors: int = 0
    """The number of other anchors that were held out with another because their features are very similar."""
    folds: int
    learned: bool
    verdict: str
    """A plain sentence on whether the model can be trusted."""
    held_out: Score
    methods: list[MethodScore]
    shares: list[Share] = []
    judgments: Literal["coords", "answers", "ratings"] = "coords"
    measure: Measure = "euclidean"
    chosen: dict[str, str] = {}
    """The hyperparameters that the grid search chose for a learned space."""
    tuned: list[Tuned] = []
    agreement: Agreement | None = None
    curves: list[Curve] = []
    warnings: list[str] = []
    failed: list[Failure] = []
    version: str | None = None
    """The version of Kinspace that trained the model. Null in older models."""
    methods_paragraph: str = ""
    """A methods paragraph for a paper. It is generated when the report is requested."""
    references: list[str] = []
    """The works that `methods_paragraph` cites."""
