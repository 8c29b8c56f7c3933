"""Search tokens and the web page's sessions.

Only a token's hash is stored. Creating or revoking a token returns after every API process's cache has expired.

Sessions are database rows, so every API process sees a sign-out immediately. A cookie is a random id and its signature
under KINSPACE_TOKEN. Changing the token invalidates every cookie, and a cookie with an invalid signature costs no
query.
"""

import hmac
import secrets
import time
from datetime import UTC, datetime

from sqlalchemy import delete, insert, select

from ..core.digests import compute_digest
from ..core.errors import NotFoundError
from ..core.schemas.search import SEARCH_TOKEN_PREFIX, TOKEN_CACHE_SECONDS, NewToken, TokenInfo, TokenRequest
from ..db.columns import now
from ..db.models import get_collection
from ..db.tables import Collection, PageSession, Token
from .context import AppContext

SESSION_SECONDS = 12 * 3600


def create_token(context: AppContext, collection_name: str, request: TokenRequest) -> NewToken:
    """Create a search token for the collection. The result holds the only copy of its secret."""
    secret = SEARCH_TOKEN_PREFIX + secrets.token_urlsafe(32)
    with context.database.begin_write() as session:
        collection = get_collection(session, collection_name)
        session.add(
            token := Token(
                collection_id=collection.id, label=request.label, digest=compute_digest(secret.encode())
            )
        )
        session.flush()
        info = _describe_token(token)
    time.sleep(TOKEN_CACHE_SECONDS)
    return NewToken(**dict(info), token=secret)


def list_tokens(context: AppContext, collection_name: str) -> list[TokenInfo]:
    """Return the collection's search tokens, including revoked ones."""
    with context.database.begin_read() as session:
        query = select(Token).where(Token.collection_id == get_collection(session, collection_name).id)
        return list(map(_describe_token, session.scalars(query.order_by(Token.id))))


def revoke_token(context: AppContext, collection_name: str, token_id: int) -> TokenInfo:
    """Revoke the search token `token_id`, and return its description."""
    with context.database.begin_write() as session:
        collection, token = get_collection(session, collection_name), session.get(Token, token_id)
        if token is None or token.collection_id != collection.id:
            raise NotFoundError(f'the collection "{collection.name}" has no token {token_id}.')
        token.revoked = True
    time.sleep(TOKEN_CACHE_SECONDS)
    return _describe_token(token)


def read_valid_tokens(context: AppContext) -> dict[str, str]:
    """Return the collection name of each unrevoked token, keyed by the token's hash."""
    with context.database.begin_read() as session:
        return dict(
            session.execute(
                select(Token.digest, Collection.name).join(Collection).where(~Token.revoked)
            ).all()
        )


def _describe_token(token: Token) -> TokenInfo:
    created = datetime.fromtimestamp(round(token.created), UTC)
    return TokenInfo(id=token.id, label=token.label, created=created, revoked=token.revoked)


def create_session(context: AppContext) -> str:
    """Return the cookie value of a new session. Expired sessions are deleted."""
    session_id = secrets.token_urlsafe(32)
    cookie = f"{session_id}.{_compute_hmac(context, session_id)}"
    with context.database.begin_write() as session:
        session.execute(delete(PageSession).where(PageSession.expires <= now()))
        session.execute(
            insert(PageSession).values(digest=_compute_hmac(context, cookie), expires=now() + SESSION_SECONDS)
        )
    return cookie


def has_valid_signature(context: AppContext, cookie: str) -> bool:
    """Return True if `cookie` is signed with KINSPACE_TOKEN. The database is not queried."""
    session_id, _, signature = cookie.rpartition(".")
    return hmac.compare_digest(signature.encode(), _compute_hmac(context, session_id).encode())


def is_session_active(context: AppContext, cookie: str) -> bool:
    """Return True if the session of `cookie` exists and has not expired. An expired session is deleted."""
    query = select(PageSession.expires > now()).where(PageSession.digest == _compute_hmac(context, cookie))
    with context.database.begin_read() as session:
        is_active = session.scalar(query)
    if is_active is not None and not is_active:
        delete_session(context, cookie)
    return bool(is_active)


def delete_session(context: AppContext, cookie: str) -> None:
    """Delete the session of `cookie`, and all expired sessions."""
    condition = (PageSession.digest == _compute_hmac(context, cookie)) | (PageSession.expires <= now())
    with context.database.begin_write() as session:
        session.execute(delete(PageSession).where(condition))


def _compute_hmac(context: AppContext, text: str) -> str:
    return hmac.new(context.settings.get_required("token").encode(), text.encode(), "sha256").hexdigest()
