"""The respondent's side of a study: screens, answers, images and rate limits.

A respondent has only the study's token, which grants no other access. The link is public, so its use is rate limited;
each API process counts separately.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from urllib.parse import quote

import numpy as np
from limits import RateLimitItemPerMinute
from limits.storage import MemoryStorage
from limits.strategies import FixedWindowRateLimiter
from sqlalchemy import select
from sqlalchemy.orm import Session

from ...core import limits
from ...core.digests import compute_key
from ...core.errors import (
    ConflictError,
    InputError,
    LimitError,
    NotFoundError,
    RateError,
    SetupError,
    UnavailableError,
)
from ...core.limits import MAX_RESPONDENT_REQUESTS_PER_MINUTE, MAX_STUDY_EVENTS_PER_MINUTE
from ...core.schemas.studies import (
    CHOSEN_COUNT_BY_LAYOUT,
    SHOWN_COUNT_BY_LAYOUT,
    Reply,
    StudyRequest,
    Turn,
    Welcome,
)
from ...core.serialization import deserialize_model
from ...db.tables import Image, Screen, ScreenPurpose, Study
from ...formats.images.decoder import make_thumbnail
from ...learning.active_learning import EmbeddingPosterior
from ..context import AppContext

_RATE_LIMITER = FixedWindowRateLimiter(MemoryStorage())

_IMAGE_SIDE_PIXELS = 480
# SQLite makes concurrent writers sleep and retry. Waiting on a lock avoids those delays.
_WRITE_LOCK = threading.Lock()


def enforce_link_rate_limit(token: str, event_kind: str) -> None:
    """Count one event of `event_kind` on the link `token`. Raise RateError if that exceeds the limit per minute."""
    if not _RATE_LIMITER.hit(
        RateLimitItemPerMinute(MAX_STUDY_EVENTS_PER_MINUTE[event_kind]), token, event_kind
    ):
        raise RateError(
            f"a study's link takes at most {MAX_STUDY_EVENTS_PER_MINUTE[event_kind]:,} {event_kind} a minute."
        )


def enforce_respondent_rate_limit(token: str, respondent: str) -> None:
    """Count one answer against the limits of `respondent` and of the link. Raise RateError if either is exceeded.

    The respondent's limit is checked first, so that one misbehaving client does not exhaust the link's.
    """
    if not _RATE_LIMITER.hit(
        RateLimitItemPerMinute(MAX_RESPONDENT_REQUESTS_PER_MINUTE), token, "respondent", respondent
    ):
        raise RateError(
            f"a respondent may send at most {MAX_RESPONDENT_REQUESTS_PER_MINUTE:,} answers a minute."
        )
    enforce_link_rate_limit(token, "answers")


def get_study_welcome(context: AppContext, token: str) -> Welcome:
    """Return the content of the study's welcome screen."""
    with context.database.begin_read() as session:
        settings = StudyRequest(**_get_open_study(session, token).settings)
    return Welcome(
        question=settings.question,
        consent=settings.consent,
        layout=settings.layout,
        choose=CHOSEN_COUNT_BY_LAYOUT[settings.layout],
        screens=settings.screens,
    )


def join_study(context: AppContext, token: str, respondent: str) -> Turn:
    """Return the screen at which `respondent` resumes, registering the respondent on the first call."""
    with _begin_respondent_transaction(context, token, respondent) as (session, study, last_screen):
        if last_screen is None:
            if study.respondents >= limits.MAX_RESPONDENTS:
                raise LimitError(f"a study takes at most {limits.MAX_RESPONDENTS:,} respondents.")
            enforce_link_rate_limit(token, "new respondents")
            study.respondents += 1
        return _get_or_create_turn(context, session, study, respondent, last_screen)


def submit_answer(context: AppContext, token: str, reply: Reply) -> Turn:
    """Record `reply`, and return the next screen. Only the first answer to a screen counts, so a retry is safe."""
    with _begin_respondent_transaction(context, token, reply.respondent) as (session, study, last_screen):
        if last_screen is None or reply.number > last_screen.number:
            raise ConflictError("that screen has not been shown.")
        if reply.number == last_screen.number and last_screen.milliseconds is None:
            layout, chosen = study.settings["layout"], sorted(set(reply.chosen))
            if not (
                len(chosen) == CHOSEN_COUNT_BY_LAYOUT[layout] and chosen[-1] < SHOWN_COUNT_BY_LAYOUT[layout]
            ) and (chosen or not last_screen.skips):
                raise InputError(f"choose {CHOSEN_COUNT_BY_LAYOUT[layout]} of the images shown.")
            last_screen.chosen, last_screen.milliseconds = chosen, reply.milliseconds
            study.answers += 1
        return _get_or_create_turn(context, session, study, reply.respondent, last_screen)


def get_study_image(context: AppContext, token: str, image_index: int) -> bytes:
    """Return the study's image `image_index` as a JPEG that reveals neither its name nor its metadata."""
    with context.database.begin_read() as session:
        study = _get_open_study(session, token)
        names = _read_image_names(context, study.id)[image_index : image_index + 1]
        digest = session.scalar(
            select(Image.digest).where(Image.collection_id == study.collection_id, Image.name.in_(names))
        )
    if digest is None:
        raise NotFoundError("the study has no such image.")
    return _render_jpeg(context, digest)


@lru_cache(maxsize=2000)
def _render_jpeg(context: AppContext, digest: str) -> bytes:
    try:
        return make_thumbnail(context.read_image_bytes(digest), _IMAGE_SIDE_PIXELS)
    except SetupError:
        # The cause names the bucket and the image, which a respondent must not learn.
        raise UnavailableError("the image cannot be read now.") from None


@lru_cache(maxsize=64)
def _read_image_names(context: AppContext, study_id: int) -> list[str]:
    with context.database.begin_read() as session:
        return session.get_one(Study, study_id).images


@lru_cache(maxsize=64)
def _load_posterior(context: AppContext, study_id: int, fitted_count: int) -> EmbeddingPosterior | None:
    """Return the study's posterior, or None before the first fit. `fitted_count` is only a cache key."""
    with context.database.begin_read() as session:
        data = session.get_one(Study, study_id).serialized_posterior
    return None if data is None else deserialize_model(EmbeddingPosterior, data)


def _get_open_study(session: Session, token: str, lock: bool = False) -> Study:
    """Return the open study with `token`, locking its row if `lock` is set, and count one request on its link."""
    query = select(Study).where(Study.token == token, ~Study.revoked)
    if (study := session.scalar(query.with_for_update(key_share=True) if lock else query)) is None:
        raise NotFoundError("this link is not valid, or its study has closed.")
    enforce_link_rate_limit(token, "requests")
    return study


@lru_cache(maxsize=1024)
def _require_valid_link(context: AppContext, token: str) -> None:
    """Raise NotFoundError for an invalid `token`, so that the rate limiter allocates memory only for valid ones."""
    with context.database.begin_read() as session:
        _get_open_study(session, token)


@contextmanager
def _begin_respondent_transaction(
    context: AppContext, token: str, respondent: str
) -> Iterator[tuple[Session, Study, Screen | None]]:
    """Yield a write session, the locked study, and the latest screen of `respondent`, if there is one."""
    # Checked before taking the lock, so that rate-limited requests do not delay other respondents.
    _require_valid_link(context, token)
    enforce_respondent_rate_limit(token, respondent)
    with _WRITE_LOCK, context.database.begin_write() as session:
        study = _get_open_study(session, token, lock=True)
        query = select(Screen).where(Screen.study_id == study.id, Screen.respondent == respondent)
        yield session, study, session.scalar(query.order_by(Screen.number.desc()).limit(1))


def _get_or_create_turn(
    context: AppContext, session: Session, study: Study, respondent: str, screen: Screen | None
) -> Turn:
    """Return `screen` if it is unanswered; otherwise create the next screen, or return the completion code."""
    settings = StudyRequest(**study.settings)
    has_probe = settings.layout != "2-of-3"
    if screen is None or screen.milliseconds is not None:
        number = screen.number + 1 if screen else 0
        if number == settings.screens:
            redirect = settings.redirect.replace("{respondent}", quote(respondent)).replace(
                "{code}", quote(settings.code)
            )
            return Turn(number=number, code=settings.code, redirect=redirect or None)
        remaining_skips = (
            screen.skips - (not screen.chosen)
            if screen
            else 0
            if has_probe
            else int(settings.skip_share * settings.screens)
        )
        purpose = _choose_purpose(study, settings, respondent, number)
        shown = _choose_question(context, session, study, settings, purpose)
        screen = Screen(
            study_id=study.id,
            respondent=respondent,
            number=number,
            purpose=purpose,
            shown=shown,
            skips=remaining_skips,
        )
        session.add(screen)
    probe = screen.shown[0] if has_probe else None
    return Turn(number=screen.number, probe=probe, options=screen.shown[has_probe:], skips=screen.skips)


def _choose_purpose(study: Study, settings: StudyRequest, respondent: str, number: int) -> ScreenPurpose:
    """Return the purpose of screen `number`. Each respondent gets equally many catch trials, at random indices."""
    generator = np.random.default_rng(int(compute_key(study.id, respondent), 16))
    rank, catch_count = (
        generator.permutation(settings.screens)[number],
        round(settings.catch_share * settings.screens),
    )
    if rank < catch_count:
        return ScreenPurpose.CATCH
    return (
        ScreenPurpose.RANDOM
        if generator.random(settings.screens)[number] < settings.random_share
        else ScreenPurpose.ADAPTIVE
    )


def _choose_question(
    context: AppContext, session: Session, study: Study, settings: StudyRequest, purpose: ScreenPurpose
) -> list[int]:
    """Return the indices of the study images to show on a screen, excluding removed and failed images."""
    names, shown_count, generator = (
        _read_image_names(context, study.id),
        SHOWN_COUNT_BY_LAYOUT[settings.layout],
        np.random.default_rng(),
    )
    posterior = (
        _load_posterior(context, study.id, study.fitted) if purpose == ScreenPurpose.ADAPTIVE else None
    )
    candidates = np.arange(len(names))
    valid_names_query = select(Image.name).where(Image.collection_id == study.collection_id, ~Image.failed)
    while len(candidates) >= shown_count:
        shown = (
            posterior.select_question(candidates, shown_count, generator)
            if posterior
            else generator.choice(candidates, shown_count, replace=False).tolist()
        )
        valid_names = set(
            session.scalars(valid_names_query.where(Image.name.in_([names[index] for index in shown])))
        )
        if len(valid_names) == shown_count:
            if purpose == ScreenPurpose.CATCH:
                shown[generator.integers(1, shown_count)] = shown[0]
            return generator.permutation(shown).tolist() if settings.layout == "2-of-3" else shown
        candidates = np.setdiff1d(candidates, [index for index in shown if names[index] not in valid_names])
    raise ConflictError("too few of the study's images are left.")
