"""Comparison of two models: their held-out metrics, and their nearest neighbours on a sample of images."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from sqlalchemy import select

from ..core import limits
from ..core.errors import ConflictError, InputError
from ..core.schemas.metrics import Score
from ..core.schemas.models import METRIC_LABELS, Comparison, ComparisonRequest, Figure, NeighbourLists, Paired
from ..core.validation import normalize_image_name
from ..db.engine import iter_batches
from ..db.features import find_extracted_digests, find_imported_extractors, lacks_vector
from ..db.jobs import find_snapshot_key
from ..db.models import get_collection, get_model
from ..db.search.memory_index import PointTable
from ..db.tables import Image, Model
from ..learning.metrics import is_significantly_larger
from ..models.artifacts import TrainedModel
from ..reports import render
from .context import AppContext
from .images import find_image, load_thumbnails
from .inference import compute_placements, ensure_features
from .snapshots import have_shared_judgments
from .status import describe_model

_BATCH_SIZE = 250


@dataclass(frozen=True)
class ComparisonSample:
    """A sample of a collection, placed in memory under models that may have no stored placements."""

    names: list[str]
    indexes: list[tuple[PointTable, np.ndarray]]
    """Per model, a search index and its (n_images, n_dimensions) points. An image's id is its row plus 1."""
    warnings: list[str]

    def find_nearest(self, row: int, k: int) -> list[list[str]]:
        """Return, for each model, the names of the `k` nearest neighbours of image `row`, excluding itself."""
        return [
            [
                self.names[image_id - 1]
                for image_id, _ in index.find_nearest(points[row], k, filter_ids=lambda ids: ids != row + 1)
            ]
            for index, points in self.indexes
        ]


def place_comparison_sample(
    context: AppContext, models: Sequence[Model], query_images: Sequence[Image]
) -> ComparisonSample:
    """Place `query_images`, followed by a sample of the collection's other images, under each of `models`.

    Newly extracted features are stored; placements are not.
    """
    extractor_ids = sorted({extractor_id for model in models for extractor_id in model.extractors})
    with context.database.begin_read() as session:
        imported = find_imported_extractors(session, extractor_ids)
        # Digest order is a deterministic shuffle, independent of names and ingestion order.
        query = select(Image).where(
            Image.collection_id == models[0].collection_id,
            ~Image.failed,
            ~lacks_vector(imported),
            Image.id.not_in([image.id for image in query_images]),
        )
        query = query.order_by(Image.digest, Image.name).limit(
            limits.MAX_COMPARISON_IMAGES - len(query_images)
        )
        images = [*query_images, *session.scalars(query)]
        extracted_digests = find_extracted_digests(session, extractor_ids, [image.digest for image in images])
    missing_rows = [row for row, image in enumerate(images) if image.digest not in extracted_digests]
    warnings = []
    if len(missing_rows) > limits.MAX_COMPARISON_EXTRACTIONS:
        images = images[: missing_rows[limits.MAX_COMPARISON_EXTRACTIONS]]
        warnings.append(
            f"One comparison extracts the features of at most {limits.MAX_COMPARISON_EXTRACTIONS} images. "
            "They are kept, so comparing again searches more."
        )
    names, points = [], [[] for _ in models]
    for batch in iter_batches(images, _BATCH_SIZE):
        rows = ensure_features(context, batch, extractor_ids)
        ready_images = [
            image
            for image in batch
            if all((image.digest, extractor_id) in rows for extractor_id in extractor_ids)
        ]
        names += [image.name for image in ready_images]
        for model, model_points in zip(models, points, strict=True):
            model_points += [
                placement.point for placement in compute_placements(context, model, ready_images, rows)
            ]
    if unplaced_names := [image.name for image in query_images if image.name not in names]:
        raise ConflictError(
            f'"{unplaced_names[0]}" cannot be read, or lacks an imported vector that a model uses.'
        )
    return ComparisonSample(
        names, [_build_index(*pair) for pair in zip(models, points, strict=True)] if names else [], warnings
    )


def _build_index(model: Model, points: list[np.ndarray]) -> tuple[PointTable, np.ndarray]:
    """Return a search index of `points`, and the points as an (n_images, n_dimensions) matrix."""
    matrix = np.array(points)
    index = PointTable(matrix.shape[1], model.by_dot_product, len(matrix))
    index.upsert_points(np.arange(1, len(matrix) + 1), matrix)
    return index, matrix


def compare_models(context: AppContext, collection_name: str, request: ComparisonRequest) -> Comparison:
    """Compare the two models in `request` by held-out metrics, paired errors and nearest neighbours."""
    numbers = request.first, request.second
    if request.first == request.second:
        raise InputError("give two different models. `kinspace models` lists them.")
    with context.database.begin_read() as session:
        collection = get_collection(session, collection_name)
        models = [get_model(session, collection, number) for number in numbers]
        snapshot_keys = [find_snapshot_key(session, model.id) for model in models]
        query_images = [
            find_image(session, collection, name)[0]
            for name in dict.fromkeys(map(normalize_image_name, request.images))
        ]
    first, second = (context.load_model(model.key) for model in models)
    query_count = len(query_images) or request.sample
    sample = (
        place_comparison_sample(context, models, query_images)
        if query_count
        else ComparisonSample([], [], [])
    )
    neighbours = [
        _compare_neighbours(sample, row, request.k) for row in range(min(query_count, len(sample.names)))
    ]
    neighbour_count = sum(len(lists.first) for lists in neighbours)
    paired = _compute_paired_errors(first, second, numbers, have_shared_judgments(context, *snapshot_keys))
    result = Comparison(
        models=(describe_model(collection, models[0]), describe_model(collection, models[1])),
        figures=_pair_metrics(first.report.held_out, second.report.held_out),
        paired=paired,
        verdict=_format_verdict(paired, numbers) if paired else _explain_unpaired(first, second),
        neighbours=neighbours,
        overlap=sum(lists.shared for lists in neighbours) / neighbour_count if neighbour_count else None,
        searched=len(sample.names),
        images=collection.images - collection.failed,
        warnings=_list_warnings(first, second, numbers, paired) + sample.warnings,
    )
    if not request.page:
        return result

    html = render.render_comparison(result, lambda names: load_thumbnails(context, collection.id, names))
    return result.model_copy(update={"page": html})


def _compare_neighbours(sample: ComparisonSample, row: int, k: int) -> NeighbourLists:
    first, second = sample.find_nearest(row, k)
    return NeighbourLists(
        image=sample.names[row], first=first, second=second, shared=len({*first} & {*second})
    )


def _pair_metrics(first: Score, second: Score) -> dict[str, tuple[Figure, Figure]]:
    """Return both models' figures for each measure that at least one of them has."""

    def get_figure(score: Score, measure: str) -> Figure:
        return Figure(value=getattr(score, measure), interval=score.intervals.get(measure))

    pairs = {measure: (get_figure(first, measure), get_figure(second, measure)) for measure in METRIC_LABELS}
    return {
        measure: pair for measure, pair in pairs.items() if any(figure.value is not None for figure in pair)
    }


def _compute_paired_errors(
    first: TrainedModel, second: TrainedModel, numbers: tuple[int, int], shares_judgments: bool
) -> Paired | None:
    """Return the paired difference in held-out error with its 95% interval, or None with fewer than 2 anchors."""
    from scipy.special import stdtrit

    errors = np.array(first.compute_paired_errors(second, shares_judgments), float)
    first_errors, second_errors = errors[:, np.isfinite(errors).all(axis=0)]
    if (anchor_count := len(first_errors)) < 2:
        return None
    difference = float(np.mean(second_errors - first_errors))
    margin = float(
        stdtrit(anchor_count - 1, 0.975) * np.std(second_errors - first_errors, ddof=1) / anchor_count**0.5
    )
    is_significant = abs(difference) > margin and (
        is_significantly_larger(first_errors, second_errors)
        or is_significantly_larger(second_errors, first_errors)
    )
    return Paired(
        anchors=anchor_count,
        errors=(first_errors.mean(), second_errors.mean()),
        difference=difference,
        interval=(difference - margin, difference + margin),
        better=numbers[difference < 0] if is_significant else None,
    )


def _explain_unpaired(first: TrainedModel, second: TrainedModel) -> str:
    """Return the verdict for two models whose held-out errors cannot be paired."""
    kind, other_kind = first.report.judgments, second.report.judgments
    if len(first.anchors.row_indices.keys() & second.anchors.row_indices.keys()) < 2:
        cause = "The models share too few anchors"
    elif kind != other_kind:
        cause = f"One model trained on {kind} and the other on {other_kind}"
    elif kind == "coords":
        cause = "The models were given different coordinates for their common anchors"
    elif first.judgments_digest and second.judgments_digest:
        cause = f"The models trained on different {kind}"
    else:
        cause = f"The models are not known to have trained on the same {kind}"
    return (
        f"{cause}, so their held-out errors do not show which is better. "
        "Score both on one table of new judgments with `kinspace evaluate --model`."
    )


def _format_verdict(paired: Paired, numbers: tuple[int, int]) -> str:
    opening = f"Model {paired.better} is clearly better" if paired.better else "Neither is clearly better"
    return (
        f"{opening} on the {paired.anchors:,} anchors whose judgments both have: held out, model {numbers[0]} makes "
        f"{paired.errors[0]:.1%} of the error of guessing, and model {numbers[1]} {paired.errors[1]:.1%} "
        f"(a difference of {100 * paired.difference:+.1f} points, 95% interval "
        f"{100 * paired.interval[0]:+.1f} to {100 * paired.interval[1]:+.1f})."
    )


def _list_warnings(
    first: TrainedModel, second: TrainedModel, numbers: tuple[int, int], paired: Paired | None
) -> list[str]:
    first_report, second_report = first.report, second.report
    warnings = [
        f"Model {number}: {report.verdict}"
        for number, report in zip(numbers, (first_report, second_report), strict=True)
        if not report.learned
    ]
    if paired is None:
        warnings.append(
            "The models' figures may be on different judgments, and then measure different things."
        )
    elif first_report.judgments == "coords" and paired.anchors < max(
        first_report.anchors, second_report.anchors
    ):
        warnings.append(
            "The models have different anchors or coordinates, so only the paired errors are comparable."
        )
    return warnings
