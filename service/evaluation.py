"""Evaluation of a model on a file of new judgments. docs/evaluate.md specifies which judgments are scored."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..core import limits
from ..core.arrays import Indices, Vector
from ..core.errors import InputError, LimitError, format_list
from ..core.schemas.base import Measure
from ..core.schemas.imports import ImportKind, ImportOptions
from ..core.schemas.metrics import MethodScore, Score
from ..core.schemas.models import Evaluation, LeftOut, OmissionReason, Scored
from ..db.annotations import read_groups
from ..db.engine import iter_batches
from ..db.features import find_extracted_digests
from ..db.images import get_images_by_name
from ..db.models import get_collection, get_model
from ..db.tables import Model
from ..formats.coordinates import Coordinates
from ..formats.image_names import NameIndex
from ..formats.judgments.ratings import Ratings
from ..formats.judgments.types import Answers
from ..learning.evaluation import BaselineEvaluator, compute_cosine_vectors, convert_to_dissimilarities
from ..learning.judgments import Comparisons, Relations
from ..learning.metrics import MIN_BOOTSTRAP_UNITS
from ..learning.novelty import group_near_duplicates, merge_groups_by_label
from ..models.artifacts import TrainedModel
from ..models.snapshot import build_training_judgments
from .context import AppContext, Upload
from .imports.readers import JudgmentTables, build_name_index
from .inference import build_feature_blocks, ensure_features
from .pictures import group_copies
from .tags import get_model_warning

_BATCH_SIZE = 500
_MAX_PAIRWISE_IMAGES = 10_000
"""Near-copy detection compares all pairs. With more images than this, only equal digests count as copies."""

MIN_SCORED_JUDGMENTS = 3
_MIN_RELIABLE_GROUPS = 20
_TRAINED_REASONS: tuple[OmissionReason, ...] = ("anchor", "same-bytes", "near-copy", "similar")
_CAUSE_BY_REASON: dict[OmissionReason, str] = {
    "anchor": "the model trained on an image of that name",
    "same-bytes": "the model trained on the same bytes under another name",
    "near-copy": "the model trained on a re-saved or resized copy of the image",
    "similar": "the model trained on an image with very similar features, which would inflate its score",
    "waiting": "the image still waits for this model's features",
    "failed": "the image failed",
    "asked": "training had judgments of the same question, on these images or very similar ones",
}

ParsedJudgments = Coordinates | Answers | Ratings


@dataclass(frozen=True)
class JudgedImages:
    """The images of a judgments file, with their positions under a model and their relation to its anchors."""

    names: list[str]
    reasons: list[OmissionReason | None]
    """For each image, the reason that it cannot be scored as a new image, or None."""
    anchor_indices: Indices
    """(n_images,): the index of the anchor that each image is, or is a copy of, or -1."""
    evaluator: BaselineEvaluator
    anchor_group_names: list[str]
    """The names of the new images that share a user-defined group with an anchor."""

    def get_reason_mask(self, *reasons: OmissionReason | None) -> Vector:
        """Return the (n_images,) mask of the images whose reason is one of `reasons`."""
        return np.array([reason in reasons for reason in self.reasons], bool)


class JudgmentScorer:
    """Scores a model on judgments, and accumulates the results in `parts`, `left_out` and `warnings`."""

    def __init__(self, trained: TrainedModel, images: JudgedImages) -> None:
        self._trained, self._images, self._new_mask = trained, images, images.get_reason_mask(None)
        self.parts: list[Scored] = []
        self.left_out: list[LeftOut] = []
        self.warnings: list[str] = []
        if images.anchor_group_names:
            self.warnings.append(
                f"These images are in a group with an anchor, which may inflate the score: "
                f"{format_list(images.anchor_group_names)}."
            )

    def score_coordinates(self, coordinates: Coordinates, measure: Measure) -> None:
        """Score the new images' coordinates: directly on the model's axes, or else by distances under `measure`."""
        judgment_rows = np.arange(len(coordinates.names))[:, None]
        rows = np.flatnonzero(
            self._exclude_by_reason(judgment_rows, ("failed", "waiting", *_TRAINED_REASONS))
        )
        if len(rows) < MIN_SCORED_JUDGMENTS:
            return
        evaluator = self._images.evaluator
        if aligned := align_to_model_axes(coordinates, self._trained):
            scores = evaluator.score_coordinates(rows, aligned.values[rows], aligned.dimensions)
        else:
            scores = evaluator.score_relations(
                convert_to_dissimilarities(rows, coordinates.values[rows], measure), self._new_mask
            )
            self.warnings.append(
                "The file and the model share no axes, so the figure is the correlation between their distances."
            )
        self._add_part(scores, True, rows, len(rows), "coordinates")

    def score_relations(self, relations: Relations) -> None:
        """Score answers or ratings in two parts: those about new images, and new questions about trained images."""
        relations = relations.select(self._exclude_by_reason(relations.rows, ("failed", "waiting")))
        involves_new = relations.get_test_mask(self._new_mask)
        new_relations, trained_relations = relations.select(involves_new), relations.select(~involves_new)
        if self._trained.report.judgments == "coords":
            # An anchor's position is a training target, so a judgment of it does not test the model.
            self._exclude_by_reason(trained_relations.rows, _TRAINED_REASONS)
            trained_relations = trained_relations.select(np.zeros(len(trained_relations.rows), bool))
        else:
            trained_relations = trained_relations.select(~self._exclude_trained_questions(trained_relations))
        noun = "triplets" if isinstance(relations, Comparisons) else relations.noun
        for part, predicted_mask in (
            (new_relations, self._new_mask),
            (trained_relations, np.ones(len(self._new_mask), bool)),
        ):
            if len(part.rows) >= MIN_SCORED_JUDGMENTS:
                scores = self._images.evaluator.score_relations(part, predicted_mask)
                rows = np.flatnonzero(part.get_judged_mask(len(predicted_mask)) & predicted_mask)
                self._add_part(scores, part is new_relations, rows, len(part.rows), noun)
            elif len(part.rows):
                image_kind = "new" if part is new_relations else "trained"
                self.warnings.append(
                    f"Too few {noun} are about {image_kind} images to be scored: {len(part.rows)}."
                )
        if isinstance(relations, Comparisons) and relations.adaptive.any():
            self.warnings.append("A model chose some of these questions, which makes them harder than most.")

    def _exclude_by_reason(self, rows: Indices, reasons: Sequence[OmissionReason]) -> Vector:
        """Record the judgments that involve an image with one of `reasons` in `left_out`, and return the others' mask.

        `rows` is (n_judgments, n_images_per_judgment).
        """
        kept_mask = np.ones(len(rows), bool)
        for reason in reasons:
            reason_mask = self._images.get_reason_mask(reason)
            excluded_mask = kept_mask & reason_mask[rows].any(axis=1)
            if excluded_mask.any():
                names = sorted(
                    self._images.names[row] for row in np.unique(rows[excluded_mask]) if reason_mask[row]
                )
                self.left_out.append(
                    LeftOut(
                        reason=reason,
                        cause=_CAUSE_BY_REASON[reason],
                        judgments=int(excluded_mask.sum()),
                        images=names,
                    )
                )
            kept_mask &= ~excluded_mask
        return kept_mask

    def _exclude_trained_questions(self, relations: Relations) -> Vector:
        """Record the `relations` that training may have included in `left_out`, and return their mask.

        A copy of an anchor counts as that anchor.
        """
        trained, rows = self._trained, self._images.anchor_indices[relations.rows]
        asked_mask, cause = np.asarray((rows >= 0).all(axis=1)), _CAUSE_BY_REASON["asked"]
        if trained.report.judgments != ("answers" if isinstance(relations, Comparisons) else "ratings"):
            asked_mask[:] = False
        elif trained.space.questions is None:
            cause = (
                "the model trained on their images, and is too old to say on which questions. Train it again"
            )
        else:
            questions = relations.model_copy(update={"rows": rows}).compute_question_ids(
                len(trained.anchors.names)
            )
            asked_mask &= np.isin(questions, trained.space.questions).any(axis=1)
        if asked_mask.any():
            self.left_out.append(
                LeftOut(reason="asked", cause=cause, judgments=int(asked_mask.sum()), images=[])
            )
        return asked_mask

    def _add_part(
        self, scores: list[MethodScore], has_new_images: bool, rows: Indices, judgment_count: int, noun: str
    ) -> None:
        """Append a result to `parts`. `scores` holds the model's score followed by the baselines' scores."""
        score = Score.model_validate(scores[0].model_dump())
        if score.answer_accuracy is not None:
            result = f"predicts {score.format_metric('answer_accuracy', '.1%')} of the answers"
        elif score.rating_correlation is not None:
            result = f"has distances that correlate {score.format_metric('rating_correlation', '.2f')} with those given"
        else:
            r2_text = "" if score.r2 is None else f"has an R² of {score.format_metric('r2', '.2f')}, and "
            result = f"{r2_text}misses by {score.format_metric('mee', '.3g')} on average"
        if has_new_images:
            subject = "the coordinates of" if noun == "coordinates" else f"{judgment_count:,} {noun} about"
            summary = f"On {subject} {len(rows):,} images that it never saw, the model {result}."
        else:
            summary = (
                f"On {judgment_count:,} {noun} that training never had, the model {result}. The images are not new: "
                "the model trained on them, so this does not say how well it places others."
            )
        group_count = len(np.unique(self._images.evaluator.groups[rows]))
        if group_count < _MIN_RELIABLE_GROUPS:
            quality = "rough" if group_count >= MIN_BOOTSTRAP_UNITS else "missing or unreliable"
            self.warnings.append(
                f"With only {group_count} distinct images or groups, the intervals are {quality}."
            )
        self.parts.append(
            Scored(
                new_images=has_new_images,
                images=len(rows),
                judgments=judgment_count,
                summary=summary,
                score=score,
                baselines=scores[1:],
            )
        )


def evaluate_model(
    context: AppContext,
    collection_name: str,
    files: Sequence[Upload],
    *,
    kind: ImportKind | None,
    options: ImportOptions,
    names_file: Upload | None,
    model_number: int | None,
) -> Evaluation:
    """Score model `model_number`, or the active model, on the one judgments file in `files`.

    If `kind` is None, it is detected from the file.
    """
    with context.database.begin_read() as session:
        model = get_model(session, get_collection(session, collection_name), model_number)
    if len(files) != 1:
        raise InputError("give one file of judgments.")
    trained, name_index = context.load_model(model.key), build_name_index(context, collection_name, None)
    tables = JudgmentTables(kind or "answers", files, options, names_file)
    kind, parsed = (kind, tables.read(name_index)[0]) if kind else _detect_kind(tables, name_index, trained)
    if isinstance(parsed, Coordinates):
        scorer = JudgmentScorer(trained, place_judged_images(context, model, parsed.names))
        scorer.warnings += parsed.list_warnings(files[0].name)
        scorer.score_coordinates(parsed, options.measure)
    else:
        usable_judgments = build_training_judgments([parsed])
        scorer = JudgmentScorer(trained, place_judged_images(context, model, usable_judgments.names))
        scorer.warnings += [
            f"The respondent {exclusion.respondent} is left out. {exclusion.cause}"
            for exclusion in usable_judgments.excluded
        ]
        scorer.score_relations(usable_judgments.judgments)
    if not scorer.parts:
        causes = "".join(
            f" Left out {exclusion.judgments:,}: {exclusion.cause}." for exclusion in scorer.left_out
        )
        raise InputError(
            f"{files[0].name}: fewer than {MIN_SCORED_JUDGMENTS} of its judgments "
            f"can be scored with model {model.number}.{causes}"
        )
    main_part, *other_parts = scorer.parts
    return Evaluation(
        **dict(main_part),
        model=model.number,
        kind=kind,
        on_trained_images=next(iter(other_parts), None),
        left_out=scorer.left_out,
        warnings=[*filter(None, [get_model_warning(model)]), *scorer.warnings],
    )


def _detect_kind(
    tables: JudgmentTables, name_index: NameIndex, trained: TrainedModel
) -> tuple[ImportKind, ParsedJudgments]:
    """Parse the file as coordinates or else as answers, and return its kind and content.

    A rating matrix also parses as coordinates, so coordinates are accepted only with the model's dimensions.
    """
    causes = []
    kinds: tuple[ImportKind, ...] = ("coords", "answers")
    for kind in kinds:
        try:
            parsed = replace(tables, kind=kind).read(name_index)[0]
        except LimitError as error:
            if kind == "answers":
                raise
            causes.append(f"As {kind}: {error}")
        except InputError as error:
            causes.append(f"As {kind}: {error}")
        else:
            if not isinstance(parsed, Coordinates) or align_to_model_axes(parsed, trained):
                return kind, parsed
            causes.append("As coords: its columns are not dimensions that the model was given.")
    raise InputError(
        f"{tables.files[0].name}: the kind of judgments cannot be detected. Specify it with --kind coords, "
        "answers, similarities or distances.\n" + "\n".join(causes)
    )


def place_judged_images(context: AppContext, model: Model, names: list[str]) -> JudgedImages:
    """Place the images in `names` under `model`, and determine which of them are new to it.

    Missing features are extracted for at most `limits.COMPARED_EXTRACTIONS` images; the others count as waiting.
    """
    trained = context.load_model(model.key)
    space, anchors = trained.space, trained.anchors
    with context.database.begin_read() as session:
        images_by_name = get_images_by_name(session, model.collection_id, names)
        group_labels = read_groups(session, model.collection_id)
        extracted_digests = find_extracted_digests(
            session, model.extractors, [image.digest for image in images_by_name.values()]
        )
    valid_images = [
        (row, images_by_name[name])
        for row, name in enumerate(names)
        if name in images_by_name and not images_by_name[name].failed
    ]
    reasons: list[OmissionReason | None] = ["failed"] * len(names)
    unextracted_rows = {row for row, image in valid_images if image.digest not in extracted_digests}
    deferred_rows = set(sorted(unextracted_rows)[limits.MAX_COMPARISON_EXTRACTIONS :])
    anchor_by_digest = {digest: row for row, digest in enumerate(anchors.digests)}
    positions, anchor_indices = np.zeros((len(names), len(space.dimensions))), np.full(len(names), -1)
    placed_rows, sketches, unit_feature_batches = [], [], []
    for batch in iter_batches(valid_images, _BATCH_SIZE):
        feature_rows = ensure_features(
            context, [image for row, image in batch if row not in deferred_rows], model.extractors
        )
        ready_images = []
        for row, image in batch:
            reasons[row] = "waiting"
            if all((image.digest, extractor_id) in feature_rows for extractor_id in model.extractors):
                ready_images.append((row, image))
        if not ready_images:
            continue
        blocks = build_feature_blocks(
            context, feature_rows, [image.digest for _, image in ready_images], model.extractors
        )
        predicted, duplicate_indices = (
            space.ensemble.predict(blocks),
            space.novelty_detector.score_images(blocks).duplicate_index,
        )
        sketches.append(space.novelty_detector.sketch.transform(blocks))
        unit_feature_batches.append(compute_cosine_vectors(blocks, space.novelty_detector.sketch))
        for (row, image), position, duplicate_index in zip(
            ready_images, predicted, duplicate_indices.tolist(), strict=True
        ):
            anchor_index = anchors.row_indices.get((image.name, image.digest))
            positions[row] = position if anchor_index is None else anchors.positions[anchor_index]
            matches: list[tuple[OmissionReason, int]] = [
                ("anchor", -1 if anchor_index is None else anchor_index),
                ("same-bytes", anchor_by_digest.get(image.digest, -1)),
                ("near-copy", duplicate_index),
            ]
            reasons[row], anchor_indices[row] = next(
                (candidate for candidate in matches if candidate[1] >= 0), (None, -1)
            )
            if reasons[row] == "near-copy" and not group_copies(
                context, [image.digest, anchors.digests[duplicate_index]]
            ):
                reasons[row] = "similar"
            placed_rows.append(row)

    copy_labels, unit_features = (
        np.arange(len(names)),
        np.zeros((len(names), unit_feature_batches[0].shape[1] if placed_rows else 1), np.float32),
    )
    if placed_rows:
        unit_features[placed_rows] = np.concatenate(unit_feature_batches)
        copy_labels[placed_rows] = len(names) + (
            group_near_duplicates(np.concatenate(sketches))
            if len(placed_rows) <= _MAX_PAIRWISE_IMAGES
            else np.unique([images_by_name[names[row]].digest for row in placed_rows], return_inverse=True)[1]
        )
    groups = merge_groups_by_label(copy_labels, [group_labels.get(name, "") for name in names])
    anchor_labels = {group_labels[name] for name in anchors.names if name in group_labels}
    anchor_group_names = [
        name
        for name, reason in zip(names, reasons, strict=True)
        if not reason and group_labels.get(name) in anchor_labels
    ]
    evaluator = BaselineEvaluator(positions, space.measure, unit_features, groups, anchors.positions)
    return JudgedImages(names, reasons, anchor_indices, evaluator, anchor_group_names)


def align_to_model_axes(coordinates: Coordinates, trained: TrainedModel) -> Coordinates | None:
    """Return `coordinates` in the model's dimension order, or None unless it trained on the same dimensions."""
    return (
        coordinates.reorder_dimensions(trained.space.dimensions)
        if trained.report.judgments == "coords"
        else None
    )
