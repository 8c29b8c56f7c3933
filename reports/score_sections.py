"""The report sections that show metrics: summary, methods, baselines, curves, dimensions, errors and parameters."""

import math
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from ..core.arrays import Vector
from ..core.schemas.metrics import Curve, DimensionScore, MethodScore, Report, Score, Share
from .charts import Chart, Scale, Tick, build_dots_path, sample_row_indices
from .evidence import (
    BASELINES,
    BASELINES_WITH_COSINE,
    Evidence,
    Section,
    compute_error_ratio,
    compute_row_distances,
    get_baseline_mee,
)
from .formatting import (
    MISSING,
    format_amount,
    format_fixed,
    format_interval,
    format_percent,
    format_precise_percent,
)

_MIN_SCORE_RANGE = 0.04
"""The minimum range of a curve's y axis."""
_MIN_USEFUL_IMPROVEMENT = 0.005
"""The score improvement from the last doubling above which the report recommends more judgments."""

MAX_SCATTER_PLOTS = 24
MAX_SCATTER_POINTS = 600
_LEFT, _TOP, _SIDE, _MARGIN = 44, 1, 170, 7

MAX_BREAKDOWN_DIMENSIONS = 24

_MIN_BINS, _MAX_BINS = 8, 40
_PERCENTILE_STEP_COUNT = 100


@dataclass(frozen=True)
class SummaryMetric:
    """One formatted summary metric, with its explanation."""

    label: str
    value: str
    description: str
    interval: str = ""


@dataclass(frozen=True)
class MethodRow:
    """One method's row in the methods table."""

    score: MethodScore
    baseline: str | None
    """The description of the method if it is a baseline, otherwise None."""
    bar_percent: float
    """The method's MEE as a percentage of the largest MEE."""
    rvm_ratio: float | None
    rnm_ratio: float | None


@dataclass(frozen=True)
class BaselineRow:
    """One method's row in the table that compares a learned space with the baselines."""

    name: str
    baseline: str | None
    score: str
    interval: str
    bar_percent: float
    """The score as a percentage of the range from chance to perfect."""


@dataclass(frozen=True)
class CurvePlot:
    """The plot of one score curve, with SVG path data and a recommendation."""

    curve: Curve
    line_path: str
    dots_path: str
    chart: Chart
    recommendation: str


@dataclass(frozen=True)
class ScatterPlot:
    """A scatter plot of true values (x) against predicted values (y), on the same scale."""

    dots_path: str
    x_ticks: list[Tick]
    y_ticks: list[Tick]
    left: int = _LEFT
    top: int = _TOP
    side: int = _SIDE


@dataclass(frozen=True)
class DimensionView:
    """One dimension's metrics, method weights and scatter plot."""

    score: DimensionScore
    shares: list[Share]
    """The non-zero method weights, by descending magnitude."""
    scatter: ScatterPlot | None


@dataclass(frozen=True)
class DimensionsView:
    """The data of the dimensions section. The dimensions in `listed` have no plot."""

    plotted: list[DimensionView]
    listed: list[DimensionView]
    point_count: int


@dataclass(frozen=True)
class BreakdownCell:
    """One method's MAE on one dimension."""

    mae: float
    shade: int
    """The shading, from 0 at the best baseline's error to 100 at the lowest error."""
    is_lowest: bool


@dataclass(frozen=True)
class BreakdownView:
    """The table of MAE by method and dimension."""

    dimensions: list[str]
    rows: dict[str, list[BreakdownCell]]
    """The cells by method name, in ascending order of overall MAE."""


@dataclass(frozen=True)
class DistributionPlot:
    """SVG path data of the model's and the mean baseline's errors, with y as a percentage of the anchors."""

    chart: Chart
    model_path: str
    baseline_path: str


@dataclass(frozen=True)
class DistributionView:
    """The data of the section that plots the error distribution."""

    density: DistributionPlot
    cumulative: DistributionPlot
    median: float
    percentile_90: float


def build_headline_section(report: Report, evidence: Evidence) -> Section | None:
    """Return the section with the model's summary metrics and their explanations."""
    score = report.held_out
    cosine = next((method for method in report.methods if method.name == "cosine"), Score())
    agreement = report.agreement
    metrics = [
        SummaryMetric(
            "Answers predicted",
            format_precise_percent(score.answer_accuracy),
            "Of the answers about images that the fit never saw. Chance is 50%.",
            format_interval(score, "answer_accuracy"),
        ),
        SummaryMetric(
            "Correlation with ratings",
            format_fixed(score.rating_correlation),
            "Between predicted distances and the ratings of images that the fit never saw.",
            format_interval(score, "rating_correlation"),
        ),
        SummaryMetric(
            "Plain cosine",
            format_fixed(cosine.rating_correlation)
            if report.judgments == "ratings"
            else format_precise_percent(cosine.answer_accuracy),
            "The same for the image features alone, which is what image search offers.",
            format_interval(cosine, "rating_correlation") or format_interval(cosine, "answer_accuracy"),
        ),
        SummaryMetric(
            "People agree",
            format_precise_percent(agreement and agreement.share),
            f"How often two answers are the same, on the {agreement.questions if agreement else 0:,} repeated questions.",
        ),
        SummaryMetric(
            "R²",
            format_fixed(score.r2),
            "The share of the variation that is predicted: 1 is all, 0 is none.",
            format_interval(score, "r2"),
        ),
        SummaryMetric(
            "Mean error (MEE)",
            format_amount(score.mee),
            "The mean distance from a predicted position to the given one, in your units.",
            format_interval(score, "mee"),
        ),
        SummaryMetric(
            "Error per dimension",
            format_percent(score.mae_relative),
            "The mean error on one dimension, as a share of that dimension's range.",
            format_interval(score, "mae_relative"),
        ),
        SummaryMetric(
            "RNM / MEE",
            format_fixed(compute_error_ratio(get_baseline_mee(report, "rnm"), score.mee)),
            "How many times as far off it would be to pick a random anchor's position.",
        ),
    ]
    available_metrics = [metric for metric in metrics if metric.value != MISSING]
    return Section("headline", "Accuracy", available_metrics) if available_metrics else None


def build_methods_section(report: Report, evidence: Evidence) -> Section | None:
    """Return the section that ranks the methods by MEE and compares them with the baselines."""
    scored_methods = [
        (method.mee, method)
        for method in report.methods
        if method.mee is not None and math.isfinite(method.mee)
    ]
    if not scored_methods:
        return None
    max_mee = max(mee for mee, _ in scored_methods) or 1.0
    rvm_mee, rnm_mee = get_baseline_mee(report, "rvm"), get_baseline_mee(report, "rnm")
    rows = [
        MethodRow(
            score,
            BASELINES.get(score.name),
            round(100 * mee / max_mee, 1),
            compute_error_ratio(rvm_mee, mee),
            compute_error_ratio(rnm_mee, mee),
        )
        for mee, score in sorted(scored_methods, key=lambda pair: pair[0])
    ]
    return Section("methods", "Methods", rows)


def build_baselines_section(report: Report, evidence: Evidence) -> Section | None:
    """Return the section that compares a learned space with cosine distance and the baselines."""
    if report.judgments == "coords":
        return None
    rows = []
    for method in report.methods:
        if method.answer_accuracy is not None:
            score, fraction = format_precise_percent(method.answer_accuracy), 2 * method.answer_accuracy - 1
        else:
            score, fraction = format_fixed(method.rating_correlation), method.rating_correlation or 0
        interval = format_interval(method, "answer_accuracy") or format_interval(method, "rating_correlation")
        rows.append(
            BaselineRow(
                method.name, BASELINES_WITH_COSINE.get(method.name), score, interval, round(100 * fraction, 1)
            )
        )
    return Section("rivals", "Methods", sorted(rows, key=lambda row: -row.bar_percent))


def build_curves_section(report: Report, evidence: Evidence) -> Section | None:
    """Return the section that plots the score against the numbers of dimensions and of judgments."""
    plots = [_build_curve_plot(report, curve) for curve in report.curves if len(curve.values) > 1]
    return Section("curves", "Would more help?", plots) if plots else None


def _build_curve_plot(report: Report, curve: Curve) -> CurvePlot:
    values, scores = np.array(curve.values), np.array(curve.scores)
    margin = max(_MIN_SCORE_RANGE - np.ptp(scores), 0) / 2
    chart = Chart.from_ranges(values.max(), scores.min() - margin, scores.max() + margin)
    dots_path = build_dots_path(chart.x_scale.to_pixels(values), chart.y_scale.to_pixels(scores))
    return CurvePlot(
        curve, chart.build_line_path(values, scores), dots_path, chart, _write_recommendation(report, curve)
    )


def _write_recommendation(report: Report, curve: Curve) -> str:
    if curve.against == "dimensions":
        return f"The model has {len(report.dimensions)}."
    improvement = curve.scores[-1] - curve.scores[-2]
    conclusion = (
        "so more are likely to help"
        if improvement > _MIN_USEFUL_IMPROVEMENT
        else "so more of the same will add little"
    )
    return f"The last doubling changed the score by {improvement:+.3f}, {conclusion}."


def build_dimensions_section(report: Report, evidence: Evidence) -> Section | None:
    """Return the section with each dimension's error and the weights of the methods that predict it."""
    if not report.held_out.per_dimension:
        return None
    shares: dict[str, list[Share]] = defaultdict(list)
    for share in sorted(report.shares, key=lambda share: -abs(share.weight)):
        if share.weight:
            shares[share.dimension].append(share)
    rows = sample_row_indices(len(evidence.anchors), MAX_SCATTER_POINTS)
    dimensions: list[DimensionView] = []
    for score in report.held_out.per_dimension:
        scatter = None
        if len(dimensions) < MAX_SCATTER_PLOTS and score.r2 is not None:
            column = report.dimensions.index(score.dimension)
            scatter = _build_scatter_plot(
                evidence.true_positions[rows, column], evidence.predicted[rows, column]
            )
        dimensions.append(DimensionView(score, shares[score.dimension], scatter))
    view = DimensionsView(dimensions[:MAX_SCATTER_PLOTS], dimensions[MAX_SCATTER_PLOTS:], len(rows))
    return Section("dimensions", "Dimensions", view)


def _build_scatter_plot(y_true: Vector, y_pred: Vector) -> ScatterPlot:
    low, high = float(min(y_true.min(), y_pred.min())), float(max(y_true.max(), y_pred.max()))
    x_scale = Scale(low, high, _LEFT + _MARGIN, _LEFT + _SIDE - _MARGIN)
    y_scale = Scale(low, high, _TOP + _SIDE - _MARGIN, _TOP + _MARGIN)
    return ScatterPlot(
        build_dots_path(x_scale.to_pixels(y_true), y_scale.to_pixels(y_pred)),
        x_scale.compute_ticks(4),
        y_scale.compute_ticks(4),
    )


def build_breakdown_section(report: Report, evidence: Evidence) -> Section | None:
    """Return the section with every method's MAE on each dimension."""
    methods = sorted(
        (entry for entry in report.methods if entry.per_dimension), key=lambda entry: entry.mae or 0
    )
    if not methods:
        return None
    errors = np.array(
        [[score.mae for score in entry.per_dimension[:MAX_BREAKDOWN_DIMENSIONS]] for entry in methods]
    )
    baseline_errors = errors[[entry.name in BASELINES for entry in methods]]
    min_error, baseline_error = (
        errors.min(axis=0),
        baseline_errors.min(axis=0) if len(baseline_errors) else errors.max(axis=0),
    )
    shades = np.divide(
        baseline_error - errors,
        baseline_error - min_error,
        out=np.zeros_like(errors),
        where=baseline_error > min_error,
    )
    rows = {
        method.name: [
            BreakdownCell(float(mae), round(100 * shade), shade == 1)
            for mae, shade in zip(maes, row_shades, strict=True)
        ]
        for method, maes, row_shades in zip(methods, errors, shades.clip(0), strict=True)
    }
    dimensions = [score.dimension for score in methods[0].per_dimension[:MAX_BREAKDOWN_DIMENSIONS]]
    return Section("breakdown", "Methods by dimension", BreakdownView(dimensions, rows))


def build_distribution_section(report: Report, evidence: Evidence) -> Section | None:
    """Return the section that plots the distribution of held-out errors, with that of the mean baseline."""
    errors = evidence.errors[np.isfinite(evidence.errors)]
    if report.judgments != "coords" or not len(errors) or not np.ptp(evidence.true_positions, axis=0).any():
        return None
    error_series = (
        errors,
        compute_row_distances(evidence.true_positions, evidence.true_positions.mean(axis=0)),
    )
    max_error = float(max(values.max() for values in error_series))

    edges = np.linspace(0, max_error, np.clip(round(1.5 * len(errors) ** 0.5), _MIN_BINS, _MAX_BINS) + 1)
    histograms = [100 * np.histogram(series, edges)[0] / len(series) for series in error_series]
    chart = Chart.from_ranges(max_error, 0, float(np.max(histograms)))
    density = DistributionPlot(
        chart, *(chart.build_line_path(edges.repeat(2), np.pad(values.repeat(2), 1)) for values in histograms)
    )

    percentiles, chart = np.linspace(0, 100, _PERCENTILE_STEP_COUNT + 1), Chart.from_ranges(max_error, 0, 100)
    cumulative = DistributionPlot(
        chart,
        *(chart.build_line_path(np.percentile(values, percentiles), percentiles) for values in error_series),
    )
    view = DistributionView(density, cumulative, *np.percentile(errors, [50, 90]).tolist())
    return Section("distribution", "Spread of the error", view)


def build_parameters_section(report: Report, evidence: Evidence) -> Section | None:
    """Return the section that lists the parameters that the grid search selected for each method."""
    tuned_methods = [method for method in report.tuned if method.parameters]
    return Section("parameters", "Chosen parameters", tuned_methods) if tuned_methods else None
