"""The job for a batch of images: extract missing features, then place and tag the images under the live models."""

from collections.abc import Callable

from sqlalchemy.orm import Session

from ..db.columns import now
from ..db.features import find_imported_extractors, write_features
from ..db.images import clear_read_errors, list_valid_images, record_read_errors
from ..db.jobs import add_image_jobs
from ..db.placements import find_placed_ids, write_placements, write_taggings
from ..db.sources import invalidate_files_by_digest
from ..db.tables import Collection, Image, Job, Model, ModelKind, QueueName
from ..service.context import AppContext
from ..service.inference import compute_placements, compute_taggings, extract_missing_features
from .leases import CommitCallback


def run_image_job(
    context: AppContext, job: Job, report_progress: Callable[[], None]
) -> tuple[CommitCallback, str]:
    """Compute the results of `job`. Return the callback that commits them, and a one-line summary."""
    with context.database.begin_read() as session:
        images = list_valid_images(session, job.images)
        live_model_ids = session.get_one(Collection, job.collection_id).live_model_ids
        models = [session.get_one(Model, id) for id in live_model_ids]
        placed_ids_by_model = {model: find_placed_ids(session, model, job.images) for model in models}
        extractor_ids = sorted(
            {*job.extractors, *(id for model in placed_ids_by_model for id in model.extractors)}
        )
        imported_features = find_imported_extractors(session, extractor_ids)
    # A new image is decoded even if there is nothing to extract, so that a corrupt file is detected.
    always_decode = not job.model_id and all(id in imported_features for id in extractor_ids)
    rows, new_rows, causes, lost_digests = extract_missing_features(
        context,
        [image.digest for image in images],
        extractor_ids,
        imported_features,
        always_decode=always_decode,
        progress=report_progress,
    )

    readable_images = [image for image in images if image.digest not in causes]
    extracted_digests = {digest for digest, _ in new_rows}
    recovered_ids = [
        image.id for image in readable_images if image.cause and image.digest in extracted_digests
    ]
    placements, taggings = {}, {}
    for model, placed_ids in placed_ids_by_model.items():
        ready_images = [
            image
            for image in readable_images
            if image.id not in placed_ids and all((image.digest, id) in rows for id in model.extractors)
        ]
        if model.kind == ModelKind.TAGS:
            taggings[model.id] = compute_taggings(context, model, ready_images, rows)
        else:
            placements[model.id] = compute_placements(context, model, ready_images, rows)

    def commit_results(session: Session, collection: Collection, job: Job) -> None:
        # An image may have been removed or replaced meanwhile, and a model deactivated.
        digests_by_id = {image.id: image.digest for image in list_valid_images(session, job.images)}
        current_digests = set(digests_by_id.values())
        write_features(session, {key: row for key, row in new_rows.items() if key[0] in current_digests})
        for model_id in set(placements) & collection.retained_model_ids:
            write_placements(
                session,
                model_id,
                [placement for placement in placements[model_id] if placement.image_id in digests_by_id],
            )
        for model_id in set(taggings) & collection.retained_model_ids:
            write_taggings(
                session,
                model_id,
                [tagging for tagging in taggings[model_id] if tagging.image_id in digests_by_id],
            )
        causes_by_id = {id: causes[digest] for id, digest in digests_by_id.items() if digest in causes}
        if recovered_ids:
            clear_read_errors(session, Image.id.in_(recovered_ids))
        if lost_digests:
            invalidate_files_by_digest(session, collection.id, lost_digests)
        if job.retry_on_decode_error:
            due_time = now() + context.settings.write_seconds
            add_image_jobs(session, collection.id, list(causes_by_id), QueueName.BULK, due=due_time)
        else:
            record_read_errors(session, collection, causes_by_id)
        session.delete(job)

    failure_messages = (f"{image.name}: {causes[image.digest]}" for image in images if image.digest in causes)
    return commit_results, " ".join(
        [f"{len(readable_images)} of {len(images)} images read.", *failure_messages]
    )
