"""Listing, activation, export and import of models, and placement with an exported model file."""

import math
from collections.abc import Sequence

from sqlalchemy import select
from sqlalchemy.orm import Session

from ..core import limits
from ..core.digests import compute_digest
from ..core.errors import KinspaceError
from ..core.schemas.images import Placement, Placements
from ..core.schemas.metrics import NOT_LEARNED_WARNING
from ..core.schemas.models import ModelInfo, ModelPage, TrainingState
from ..core.serialization import serialize_model
from ..core.validation import normalize_collection_name as validate_collection_name
from ..db.jobs import OVERRIDDEN_ACTIVATION_CAUSE, end_training, list_open_trainings
from ..db.models import (
    choose_model,
    create_model,
    explain_withheld_activation,
    get_collection,
    get_model,
    is_model_of_kind,
    lock_collection_by_name,
)
from ..db.tables import ActivationPolicy, Collection, Model, ModelKind
from ..models.artifacts import TrainedModel, summarize_report
from ..models.model_file import check_reproduced, read_model_file, write_model_file
from ..storage.object_store import get_model_key
from .context import AppContext, Upload
from .inference import extract_from_uploads, extract_rows
from .recipes import authorize_paths
from .status import describe_model


def list_models(context: AppContext, collection_name: str, after: int, limit: int) -> ModelPage:
    """Return up to `limit` of the collection's space models with numbers above `after`."""
    with context.database.begin_read() as session:
        collection = get_collection(session, collection_name)
        query = select(Model).where(is_model_of_kind(collection, ModelKind.SPACE), Model.number > after)
        models = session.scalars(query.order_by(Model.number).limit(limit + 1)).all()
    return ModelPage(
        models=[describe_model(collection, model) for model in models[:limit]],
        next=models[limit - 1].number if len(models) > limit else None,
    )


def get_model_info(context: AppContext, collection_name: str, model_number: int) -> ModelInfo:
    """Return the description of model `model_number`. If it is placing, ensure that the runtime is running."""
    with context.database.begin_read() as session:
        collection = get_collection(session, collection_name)
        info = describe_model(collection, get_model(session, collection, model_number))
    if info.state == "placing":
        context.runtime.ensure_running()
    return info


def activate_model(context: AppContext, collection_name: str, model_number: int) -> ModelInfo:
    """Start the activation of model `model_number`, and return its description."""
    with context.database.begin_write() as session:
        collection = lock_collection_by_name(session, collection_name)
        model = get_model(session, collection, model_number)
        begin_activation(session, collection, model)
    context.runtime.wake()
    return describe_model(collection, model)


def begin_activation(session: Session, collection: Collection, model: Model) -> None:
    """Make `model` the next model, which becomes active once it has placed the remaining images.

    Open trainings of the same kind can no longer override it. The caller holds the collection's lock.
    """
    if model.id != collection.next_model:
        choose_model(session, collection, model)
    for training in list_open_trainings(session, collection.id):
        if training.kind != model.kind:
            continue
        if training.model_id is None and training.activation != ActivationPolicy.NEVER:
            # The training ends with this cause. One that was requested without activation gets none.
            training.activation, training.cause = ActivationPolicy.NEVER, OVERRIDDEN_ACTIVATION_CAUSE
        elif training.model_id not in (None, model.id):
            end_training(session, training, TrainingState.DONE, OVERRIDDEN_ACTIVATION_CAUSE)


def export_model(context: AppContext, collection_name: str, model_number: int) -> bytes:
    """Return model `model_number` as the content of a model file."""
    with context.database.begin_read() as session:
        model = get_model(session, get_collection(session, collection_name), model_number)
    return write_model_file(context.load_model(model.key))


def import_model(
    context: AppContext, collection_name: str, file: Upload, activate: bool, is_operator: bool
) -> ModelInfo:
    """Store the model in `file` in the collection, creating it if needed. With `activate`, start its activation."""
    validate_collection_name(collection_name)
    trained = _open_model_file(context, file, is_operator)
    extractor_ids = [
        context.register_extractor(spec.compute_local_spec(context.settings))
        for spec in trained.extractor_specs
    ]
    data = serialize_model(trained)
    key = compute_digest(data)
    context.store.put(get_model_key(key), data)
    with context.database.begin_write() as session:
        collection = lock_collection_by_name(session, collection_name, create=True)
        model = create_model(
            session,
            collection,
            ModelKind.SPACE,
            key=key,
            extractor_ids=extractor_ids,
            summary=summarize_report(trained.report),
            unit=trained.space.unit,
        )
        withheld_cause = explain_withheld_activation(session, collection, model) if activate else None
        if activate and not withheld_cause:
            begin_activation(session, collection, model)
    if activate:
        context.runtime.wake()
    info = describe_model(collection, model)
    return info.model_copy(update={"warnings": [withheld_cause, *info.warnings]}) if withheld_cause else info


def place_with_model_file(
    context: AppContext, file: Upload, uploads: Sequence[Upload], is_operator: bool
) -> Placements:
    """Place `uploads` under the model in `file`, without storing anything."""
    trained = _open_model_file(context, file, is_operator)
    extractors = [(spec, spec.extractor.load_cached(context.settings)) for spec in trained.extractor_specs]
    extracted, failures = extract_from_uploads(context, uploads, lambda data: extract_rows(data, extractors))
    if not extracted:
        return Placements(placements=[], failed=failures)
    blocks = {}
    for index, spec in enumerate(trained.extractor_specs):
        blocks |= spec.deserialize_blocks([rows[index] for _, rows in extracted])
    prediction = trained.space.place(blocks)
    placements = [
        Placement(
            image=name,
            model=0,
            coordinates=dict(zip(trained.space.dimensions, prediction.positions[row].tolist(), strict=True)),
            origin="placed",
            radius=None if math.isnan(prediction.radius[row]) else prediction.radius[row],
            novelty=prediction.novelty[row],
            warning=None if trained.report.learned else NOT_LEARNED_WARNING,
        )
        for row, (name, _) in enumerate(extracted)
    ]
    return Placements(placements=placements, failed=failures)


def _open_model_file(context: AppContext, file: Upload, is_operator: bool) -> TrainedModel:
    """Read and validate the model in `file`, and verify that this process reproduces its features."""
    try:
        trained = read_model_file(file.read(limits.MAX_MODEL_BYTES))
        authorize_paths(
            context.settings,
            [path for spec in trained.extractor_specs for path in spec.extractor.list_file_paths()],
            is_operator,
        )
        for spec in trained.extractor_specs:
            check_reproduced(spec, context.settings)
    except KinspaceError as error:
        raise type(error)(f"{file.name}: {error}") from error
    return trained
