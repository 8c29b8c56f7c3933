"""Importing studies' new answers as judgments, and refitting the posterior that selects their questions."""

from functools import cache

from sqlalchemy import Row, select, update

from ..core import serialization
from ..core.process import preload_modules
from ..core.schemas.studies import StudyRequest
from ..db.columns import now
from ..db.faults import Operation
from ..db.models import lock_collection
from ..db.tables import Study
from ..formats.judgments import answers
from ..learning import active_learning, judgments
from ..models import snapshot
from ..service.context import AppContext
from ..service.faults import run_per_item
from ..service.imports import deduplication
from ..service.studies.answers import StudyState, import_study_answers, read_study_state

_REFIT_GROWTH_FACTOR = 1.05
_MIN_REFIT_INTERVAL_SECONDS, _MAX_REFIT_INTERVAL_SECONDS = 5, 20


def update_studies(context: AppContext) -> None:
    """Import the new answers and refit the posterior of each study that is due.

    An update reads all of a study's answers, so a large study is updated less often.
    """
    is_due = (Study.answers >= _REFIT_GROWTH_FACTOR * Study.fitted) & (
        Study.fitted_at < now() - _MIN_REFIT_INTERVAL_SECONDS
    )
    is_due |= Study.fitted_at < now() - _MAX_REFIT_INTERVAL_SECONDS
    with context.database.begin_read() as session:
        query = select(Study.id, Study.collection_id).where(Study.answers > Study.fitted, is_due)
        studies = session.execute(query).all()
        has_open_study = session.scalar(select(Study.id).where(~Study.revoked).limit(1)) is not None
    if has_open_study:
        _preload_libraries()

    def update_study(study: Row[int, int]) -> None:
        if state := read_study_state(context, study.id):
            # The refit marks the study as up to date, so it comes last: a failed import is then retried.
            import_study_answers(context, state)
            _refit_posterior(context, state)

    run_per_item(context, Operation.STUDY_UPDATE, studies, update_study)


@cache
def _preload_libraries() -> None:
    """Load what an update needs before respondents arrive. Embedded, loading stalls the process that serves them."""
    import numpy as np

    preload_modules(answers, deduplication)
    active_learning.EmbeddingPosterior.fit(np.array([[0, 1, 2]], np.int32), np.ones(1), 3, 1)


def _refit_posterior(context: AppContext, state: StudyState) -> None:
    """Fit the study's posterior, score it on the held-out answers, and store both if `state` is still current."""
    import numpy as np

    study = state.study
    usable_answers, index_by_name = (
        snapshot.build_training_judgments([state.answers]),
        {name: index for index, name in enumerate(study.images)},
    )
    assert isinstance(usable_answers.judgments, judgments.Comparisons)
    rows = np.array([index_by_name[name] for name in usable_answers.names], np.int32)[
        usable_answers.judgments.rows
    ]
    triplets = usable_answers.judgments.model_copy(update={"rows": rows})
    values: dict[str, object] = {"fitted": study.answers, "fitted_at": now()}
    # A study that has only random questions has no adaptive answers, so it is fitted on four screens in five.
    is_training = triplets.adaptive | (StudyRequest(**study.settings).random_share == 1) & (
        triplets.screens % 5 > 0
    )
    if is_training.any():
        posterior = active_learning.EmbeddingPosterior.fit(
            rows[is_training],
            triplets.weights[is_training],
            len(index_by_name),
            len(np.unique(triplets.screens[is_training])),
        )
        validation = triplets.select(~is_training).score_positions(posterior.positions)
        values |= {
            "serialized_posterior": serialization.serialize_model(posterior),
            "accuracy": validation.score if validation.weight else None,
        }
    with context.database.begin_write() as session:
        lock_collection(session, study.collection_id)
        if state.is_still_valid(session):
            session.execute(update(Study).where(Study.id == study.id).values(values))
