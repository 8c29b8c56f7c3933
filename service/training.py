"""Starting and cancelling trainings, configuring automatic retraining, and training and exporting tags.

Starting a training stores a snapshot of the judgments and enqueues feature extraction. The scheduler does the rest.
"""

from collections.abc import Sequence
from typing import Any, BinaryIO

import numpy as np
from sqlalchemy import func, select
from sqlalchemy.orm import Session

from ..core.digests import compute_digest
from ..core.errors import ConflictError, InputError, NotFoundError
from ..core.schemas.images import TagFormat
from ..core.schemas.models import Cancelled, Retraining, TrainingInfo, TrainingRequest, TrainingState
from ..core.serialization import serialize_model
from ..db.faults import BLOCKING_OPERATIONS, Operation, clear_faults
from ..db.features import find_extracted_digests
from ..db.images import get_images_by_name
from ..db.jobs import EXTRACT_JOB_KIND, add_image_jobs, end_training, list_open_trainings, lock_results
from ..db.judgments import list_current_imports, list_imports_by_id
from ..db.models import (
    cancel_activations,
    get_collection,
    get_tagger,
    lock_collection,
    lock_collection_by_name,
)
from ..db.tables import ActivationPolicy, Collection, Image, Import, ModelKind, QueueName, Tagging, Training
from ..formats.annotations import read_labels
from ..formats.exports import TagRow, write_tags
from ..learning.classification import UNKNOWN, Labels
from ..models.job_counts import estimate_training_jobs
from ..models.recipe import Recipe
from ..models.recipe_files import resolve_default_recipe
from ..models.snapshot import Snapshot
from ..storage.object_store import get_result_key
from .context import AppContext, Upload
from .imports.readers import build_name_index, read_names_file, read_table_bytes
from .pictures import transfer_judgments_to_copies
from .snapshots import build_label_snapshot, build_snapshot, drop_anchors_without_vectors
from .status import get_training
from .studies.answers import import_studies

_PAGE_SIZE = 5000


def train_model(context: AppContext, collection_name: str, request: TrainingRequest) -> TrainingInfo:
    """Start a training on a snapshot of the current judgments, wake the scheduler, and return the progress."""
    activation = ActivationPolicy.ALWAYS if request.activate else ActivationPolicy.NEVER
    training_id = start_training(context, collection_name, request, activation)
    context.runtime.wake()
    return get_training(context, collection_name, training_id)


def check_recipe(context: AppContext, collection_name: str, text: str) -> str:
    """Return the name of the recipe `text`. Raise an error if the collection cannot be trained with it."""
    return context.resolve_recipe(collection_name, text)[0].name


def set_retraining(context: AppContext, collection_name: str, request: Retraining) -> Retraining:
    """Set the recipe for retraining whenever the judgments change, or disable retraining if it is None."""
    name = None if request.recipe is None else check_recipe(context, collection_name, request.recipe)
    with context.database.begin_write() as session:
        collection = lock_collection_by_name(session, collection_name)
        collection.retrain, collection.retrain_name = request.recipe, name
        clear_faults(session, collection.id, Operation.RETRAINING)
    return Retraining(recipe=name)


def cancel_trainings(context: AppContext, collection_name: str) -> Cancelled:
    """Cancel the collection's open trainings and any pending activation. The active model is unchanged."""
    with context.database.begin_write() as session:
        collection = lock_collection_by_name(session, collection_name)
        trainings, has_pending_activation = (
            list_open_trainings(session, collection.id),
            collection.next_model is not None,
        )
        for training in trainings:
            end_training(session, training, TrainingState.CANCELLED, "it was cancelled.")
        cancel_activations(session, collection)
        clear_faults(session, collection.id, *BLOCKING_OPERATIONS)
    return Cancelled(trainings=[training.id for training in trainings], activation=has_pending_activation)


def store_snapshot(context: AppContext, session: Session, snapshot: Snapshot) -> str:
    """Write the snapshot and return its key, which the caller must set on a training in the same transaction."""
    data = serialize_model(snapshot)
    key = compute_digest(data)
    lock_results(session, exclusive=False)
    context.store.put(get_result_key(key), data)
    return key


def start_training(
    context: AppContext, collection_name: str, request: TrainingRequest, activation: ActivationPolicy
) -> int:
    """Snapshot the judgments, insert a training with its extraction jobs, and return the training's id."""
    with context.database.begin_read() as session:
        collection = get_collection(session, collection_name)
    import_studies(context, collection.id)
    transfer_judgments_to_copies(context, collection.id)
    with context.database.begin_read() as session:
        snapshot = _build_request_snapshot(session, collection, request)
        snapshot_sizes = _read_import_sizes(session, collection)
    resolved_recipe, extractor_ids = context.resolve_recipe(
        collection_name, resolve_default_recipe(request.recipe, snapshot.judgments.kind)
    )
    recipe = resolved_recipe.model_dump(mode="json")
    if request.dimensions is not None:
        if snapshot.judgments.kind == "coords":
            raise InputError(
                "--dimensions is for answers and ratings. Coordinates define their own dimensions."
            )
        recipe["embedding"]["dimensions"] = [request.dimensions]
    plan = _plan_training(context, snapshot, recipe, extractor_ids, activation=activation)
    with context.database.begin_write() as session:
        locked_collection = lock_collection(session, collection.id)
        sizes = _read_import_sizes(session, locked_collection)
        if not snapshot_sizes.items() <= sizes.items():
            # An import lost rows or was deleted, so the snapshot may hold erased answers.
            current_snapshot, snapshot_sizes = (
                _build_request_snapshot(session, locked_collection, request),
                sizes,
            )
            if current_snapshot.judgments.kind != snapshot.judgments.kind:
                raise ConflictError("the kind of judgments changed concurrently. Start the training again.")
            plan = _plan_training(context, current_snapshot, recipe, extractor_ids, activation=activation)
        # A model that will not be activated does not satisfy a pending retraining.
        if activation != ActivationPolicy.NEVER and sizes == snapshot_sizes:
            locked_collection.judgments_changed_at = None
        return _insert_training(context, session, locked_collection, *plan)


def start_tag_training(
    context: AppContext, collection_name: str, file_name: str, names: list[str], labels: Labels, recipe: str
) -> int:
    """Insert a tag training on the `labels` of the images in `names`, and return the training's id."""
    with context.database.begin_read() as session:
        collection = get_collection(session, collection_name)
        snapshot = build_label_snapshot(session, collection.id, file_name, names, labels)
    resolved_recipe, extractor_ids = context.resolve_recipe(collection_name, recipe)
    plan = _plan_training(
        context, snapshot, resolved_recipe.model_dump(mode="json"), extractor_ids, kind=ModelKind.TAGS
    )
    with context.database.begin_write() as session:
        return _insert_training(context, session, lock_collection(session, collection.id), *plan)


def _plan_training(
    context: AppContext, snapshot: Snapshot, recipe: dict[str, Any], extractor_ids: list[int], **columns: str
) -> tuple[Training, Snapshot]:
    """Return an unsaved training with the extra `columns`, and `snapshot` without the anchors that lack a vector."""
    with context.database.begin_read() as session:
        snapshot = drop_anchors_without_vectors(session, snapshot, extractor_ids)
    blocks = [
        block for extractor_id in extractor_ids for block in context.get_extractor_spec(extractor_id).probe
    ]
    training = Training(
        state=TrainingState.EXTRACTING,
        recipe=recipe,
        extractors=extractor_ids,
        anchors=len(snapshot.names),
        planned=estimate_training_jobs(Recipe.model_validate(recipe), snapshot, blocks),
        **columns,
    )
    return training, snapshot


def _insert_training(
    context: AppContext, session: Session, collection: Collection, training: Training, snapshot: Snapshot
) -> int:
    """Store `training` and `snapshot`, enqueue the extraction of missing features, and return the training's id."""
    training.collection_id, training.snapshot = collection.id, store_snapshot(context, session, snapshot)
    clear_faults(session, collection.id, *BLOCKING_OPERATIONS)
    session.add(training)
    session.flush()
    extracted_digests = find_extracted_digests(session, training.extractors, snapshot.digests)
    images = get_images_by_name(session, collection.id, snapshot.names).values()
    image_ids = [image.id for image in images if image.digest not in extracted_digests]
    columns = {"kind": EXTRACT_JOB_KIND, "training_id": training.id, "extractors": training.extractors}
    add_image_jobs(session, collection.id, image_ids, QueueName.TRAINING, **columns)
    return training.id


def _build_request_snapshot(session: Session, collection: Collection, request: TrainingRequest) -> Snapshot:
    return build_snapshot(
        session,
        _select_imports(session, collection, request.imports),
        count_in_full=request.imports is not None,
    )


def _select_imports(
    session: Session, collection: Collection, import_ids: list[int] | None
) -> Sequence[Import]:
    """Return the imports with `import_ids`, or the current imports if it is None."""
    if import_ids is None:
        imports = list_current_imports(session, collection.id)
    else:
        imports = list_imports_by_id(session, collection.id, import_ids)
        if unknown_ids := set(import_ids) - {import_row.id for import_row in imports}:
            raise NotFoundError(f'the collection "{collection.name}" has no import {min(unknown_ids)}.')
    if not imports:
        raise InputError(
            f'the collection "{collection.name}" has no judgments. Add some with `kinspace import`.'
        )
    return imports


def _read_import_sizes(session: Session, collection: Collection) -> dict[int, int | None]:
    """Return the byte size of each import's rows, keyed by import id. Only an erasure changes a size."""
    query = select(Import.id, func.length(Import.rows)).where(Import.collection_id == collection.id)
    return dict(session.execute(query).all())


def train_tags(
    context: AppContext, collection_name: str, file: Upload, names_file: Upload | None, recipe: str
) -> TrainingInfo:
    """Start a tag training on the labels in `file` alone, wake the scheduler, and return the progress."""
    name_index = build_name_index(context, collection_name, None)
    names, labels_by_tag = read_labels(
        file.name, read_table_bytes(file), name_index, read_names_file(names_file)
    )
    tags = sorted(labels_by_tag, key=str.casefold)
    values = np.array([[labels_by_tag[tag].get(name, UNKNOWN) for tag in tags] for name in names], np.int8)
    training_id = start_tag_training(
        context, collection_name, file.name, names, Labels(tags=tags, values=values), recipe
    )
    context.runtime.wake()
    return get_training(context, collection_name, training_id)


def export_tags(context: AppContext, collection_name: str, format: TagFormat, output_file: BinaryIO) -> None:
    """Write the active tag model's probabilities for each tagged image to `output_file`, sorted by name."""
    with context.database.begin_read() as session:
        model = get_tagger(session, get_collection(session, collection_name))
        query = select(Image.name, Tagging.labelled, Tagging.probabilities).join(Tagging)
        query = query.where(Tagging.model_id == model.id).order_by(Image.name)
        pages = (
            [TagRow(name, labelled, probabilities.tolist()) for name, labelled, probabilities in rows]
            for rows in session.connection()
            .execute(query.execution_options(yield_per=_PAGE_SIZE))
            .partitions()
        )
        write_tags(output_file, format, model.tags, pages)
