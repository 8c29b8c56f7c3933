"""Formatting of the API's results as lines of text."""

from collections.abc import Iterator, Mapping
from itertools import zip_longest

from ..core.schemas import images as image_schemas
from ..core.schemas import metrics, models
from .output import format_table


def format_image_counts(counts: image_schemas.ImageCounts) -> str:
    """Return the status line with the number of images in each state."""
    return f"images      {counts.total:,}: {counts.placed:,} placed, {counts.waiting:,} waiting, {counts.failed:,} failed"


def format_column_kinds(kinds_by_column: Mapping[str, str]) -> str:
    """Return the metadata columns as a comma-separated list of "name (kind)"."""
    return ", ".join(f"{name} ({kind})" for name, kind in kinds_by_column.items())


def format_exclusions(excluded: list[metrics.Exclusion]) -> list[str]:
    """Return one warning for each respondent in `excluded`."""
    return [
        f"The respondent {exclusion.respondent} is left out of training. {exclusion.cause}"
        for exclusion in excluded
    ]


def format_metric(
    score: metrics.Score | metrics.DimensionScore | image_schemas.TagScore, metric: str
) -> str | None:
    """Return `metric` of `score` with its confidence interval, as "0.8012 [0.751, 0.842]", or None if it is unset."""
    value, interval = getattr(score, metric), score.intervals.get(metric)
    if value is None:
        return None
    return f"{value:.4g}" + (f" [{interval[0]:.3g}, {interval[1]:.3g}]" if interval else "")


def format_score_columns(scores: list[metrics.Score]) -> dict[str, list[str | None]]:
    """Return the formatted metrics of `scores` by heading, omitting the metrics that no score has."""
    metrics_by_heading = {
        "MEE": "mee",
        "MAE": "mae",
        "R²": "r2",
        "accuracy": "answer_accuracy",
        "correlation": "rating_correlation",
    }
    columns = {
        heading: [format_metric(score, name) for score in scores]
        for heading, name in metrics_by_heading.items()
    }
    return {
        heading: values for heading, values in columns.items() if any(value is not None for value in values)
    }


def format_score_table(scores: Mapping[str, metrics.Score]) -> Iterator[str]:
    """Return the lines of a table with one row for each method in `scores`."""
    columns = format_score_columns(list(scores.values()))
    return format_table([("method", *columns), *zip(scores, *columns.values(), strict=True)])


def format_source_errors(status: models.Status) -> Iterator[str]:
    """Yield one line for each source's error and for each file that a source rejected."""
    for source in status.sources:
        if source.cause:
            yield f"{source.location}: {source.cause}"
        yield from (f"{source.location}: {failure.image}: {failure.cause}" for failure in source.refused)


def format_status(status: models.Status) -> Iterator[str]:
    """Yield the lines that `kinspace status` prints."""
    model, training = status.model, status.training
    yield f"collection  {status.collection}"
    yield format_image_counts(status.images)
    yield f"anchors     {status.anchors:,}"
    yield f"model       {f'{model.number} ({model.recipe}). {model.verdict}' if model else 'none'}"
    if tagger := status.tagger:
        yield f"tags        model {tagger.number}: {len(tagger.held_out):,} tags, {tagger.tagged:,} images tagged"
    if training and (training.state != "done" or training.cause):
        yield f"training    {training.id}, {training.state}: {training.cause or f'{training.done:,} of {training.total:,}'}"
    if status.metadata:
        yield f"metadata    {format_column_kinds(status.metadata)}"
    if status.retrain:
        yield f"retrain     {status.retrain}, when the judgments change"
    for source in status.sources:
        skipped = f" (skipped {source.skipped:,} that are not images)" if source.skipped else ""
        yield f"watching    {source.location}{skipped}"
    yield from (f"trouble     {error}" for error in format_source_errors(status))
    yield from (f"warning     {warning}" for warning in status.warnings)
    if status.blocked:
        yield f"blocked     {status.blocked}"


def format_comparison(result: models.Comparison) -> Iterator[str]:
    """Yield the lines that `kinspace models compare` prints."""
    headings = [f"model {model.number}" for model in result.models]
    attributes = [
        (model.state, model.recipe, model.anchors, len(model.dimensions)) for model in result.models
    ]
    rows = list(zip(("state", "recipe", "anchors", "dimensions"), *attributes, strict=True))
    rows += [
        (models.METRIC_LABELS[name], *map(_format_estimate, pair)) for name, pair in result.figures.items()
    ]
    yield from format_table([("", *headings), *rows])
    yield from ("", result.verdict)
    if result.overlap is not None:
        yield (
            f"They share {result.overlap:.0%} of these neighbours, "
            f"sought among {result.searched:,} of {result.images:,} images."
        )
        yield ""
        neighbour_rows = [
            row
            for query in result.neighbours
            for row in zip_longest([query.image], query.first, query.second, [query.shared], fillvalue="")
        ]
        yield from format_table([("image", *headings, "shared"), *neighbour_rows])


def _format_estimate(estimate: models.Figure) -> str | float | None:
    if estimate.value is None or estimate.interval is None:
        return estimate.value
    return f"{estimate.value:.4g} ({estimate.interval[0]:.4g} to {estimate.interval[1]:.4g})"
