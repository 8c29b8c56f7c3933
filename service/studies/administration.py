"""Study administration: image selection, and the creation, listing, revocation and export of studies."""

import secrets
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from ...core.arrays import stack_blocks
from ...core.errors import ConflictError, ImageError, NotFoundError
from ...core.schemas.studies import SHOWN_COUNT_BY_LAYOUT, StudyInfo, StudyRequest
from ...core.settings import count_usable_cores
from ...db.judgments import list_study_rows
from ...db.models import get_collection
from ...db.placements import build_placement_join
from ...db.tables import Collection, Image, Placement, Study
from ...features import colour, texture
from ...learning import active_learning, novelty
from ...models import extractor_spec
from ..context import AppContext
from .answers import accepts_answers, write_answers_csv

_OVERSAMPLING_FACTOR = 4


def start_study(context: AppContext, collection_name: str, request: StudyRequest) -> StudyInfo:
    """Create a study on a diverse selection of the collection's images, and return its description."""
    with context.database.begin_read() as session:
        collection = get_collection(session, collection_name)
    image_names = select_diverse_images(context, collection, request.images)
    if len(image_names) < SHOWN_COUNT_BY_LAYOUT[request.layout]:
        raise ConflictError(
            f"{request.layout} needs {SHOWN_COUNT_BY_LAYOUT[request.layout]} different images, "
            f'and "{collection.name}" has {len(image_names)}.'
        )
    settings = request.model_dump() | {"code": request.code or secrets.token_hex(4).upper()}
    study = Study(
        collection_id=collection.id, token=secrets.token_urlsafe(24), settings=settings, images=image_names
    )
    with context.database.begin_write() as session:
        session.add(study)
        session.flush()
        return _describe_study(session, study)


def list_studies(context: AppContext, collection_name: str) -> list[StudyInfo]:
    """Return the collection's studies, including revoked ones."""
    with context.database.begin_read() as session:
        studies = list_study_rows(session, get_collection(session, collection_name).id)
        return [_describe_study(session, study) for study in studies]


def revoke_study(context: AppContext, collection_name: str, study_id: int) -> StudyInfo:
    """Close study `study_id` to respondents. Its answers are kept."""
    with context.database.begin_write() as session:
        study = _get_study(session, collection_name, study_id)
        study.revoked = True
        return _describe_study(session, study)


def export_answers(context: AppContext, collection_name: str, study_id: int) -> bytes:
    """Return the answers of study `study_id` as CSV."""
    with context.database.begin_read() as session:
        return write_answers_csv(session, _get_study(session, collection_name, study_id))


def select_diverse_images(context: AppContext, collection: Collection, image_count: int) -> list[str]:
    """Return the sorted names of up to `image_count` diverse images from a random sample of the collection.

    Diversity is measured on placements or, if too few images are placed, on colour and texture features.
    """
    query = select(Image.name, Image.digest, Placement.point).outerjoin(
        Placement, build_placement_join(collection.active_model)
    )
    query = query.where(Image.collection_id == collection.id, ~Image.failed)
    with context.database.begin_read() as session:
        rows = session.execute(query.order_by(func.random()).limit(_OVERSAMPLING_FACTOR * image_count)).all()
    rows = list({row.digest: row for row in sorted(rows, key=lambda row: row.name, reverse=True)}.values())
    if len(rows) <= image_count:
        return sorted(row.name for row in rows)

    import numpy as np

    def extract_blocks(digest: str) -> dict[str, np.ndarray] | None:
        with suppress(ImageError, NotFoundError):
            picture = extractor_spec.decode_to_picture(context.read_image_bytes(digest))
            extractors = (
                extractor.load_cached(context.settings) for extractor in (colour.Colour(), texture.Texture())
            )
            return {
                name: block for extractor in extractors for name, block in extractor.extract(picture).items()
            }

    if len(placed_rows := [row for row in rows if row.point is not None]) > image_count:
        return sorted(
            placed_rows[row].name
            for row in active_learning.select_diverse_rows(
                np.array([row.point for row in placed_rows]), image_count
            )
        )
    with ThreadPoolExecutor(count_usable_cores(context.settings)) as executor:
        results = executor.map(extract_blocks, [row.digest for row in rows])
        blocks_by_name = {row.name: blocks for row, blocks in zip(rows, results, strict=True) if blocks}
    if len(blocks_by_name) <= image_count:
        return sorted(blocks_by_name)
    blocks = stack_blocks(list(blocks_by_name.values()))
    return sorted(
        np.array(list(blocks_by_name))[
            active_learning.select_diverse_rows(novelty.Sketch.fit(blocks).transform(blocks), image_count)
        ].tolist()
    )


def _get_study(session: Session, collection_name: str, study_id: int) -> Study:
    collection, study = get_collection(session, collection_name), session.get(Study, study_id)
    if study is None or study.collection_id != collection.id:
        raise NotFoundError(f'the collection "{collection.name}" has no study {study_id}.')
    return study


def _describe_study(session: Session, study: Study) -> StudyInfo:
    incompatibility_warning = (
        "The collection has judgments of another kind, so training does not use these answers. Export them."
    )
    return StudyInfo(
        id=study.id,
        link=f"/ask?study={study.token}",
        revoked=study.revoked,
        settings=StudyRequest(**study.settings),
        respondents=study.respondents,
        answers=study.answers,
        accuracy=study.accuracy,
        warning=None if accepts_answers(session, study.collection_id) else incompatibility_warning,
    )
