"""Routes that manage search tokens."""

from fastapi import APIRouter, Depends

from ...core.schemas.base import Id
from ...core.schemas.search import NewToken, TokenInfo, TokenRequest
from ...service import tokens as tokens_service
from ..dependencies import ContextDependency, reject_session_cookie

router = APIRouter(tags=["tokens"], dependencies=[Depends(reject_session_cookie)])


@router.post("/tokens", status_code=201)
def create_token(
    context: ContextDependency, collection: str, request: TokenRequest | None = None
) -> NewToken:
    """Create a token that may only search this collection. Only this response contains it."""
    return tokens_service.create_token(context, collection, request or TokenRequest())


@router.get("/tokens")
def list_tokens(context: ContextDependency, collection: str) -> list[TokenInfo]:
    """List the collection's search tokens."""
    return tokens_service.list_tokens(context, collection)


@router.delete("/tokens/{id}")
def revoke_token(context: ContextDependency, collection: str, id: Id) -> TokenInfo:
    """Revoke a search token. No server accepts it once this request has returned."""
    return tokens_service.revoke_token(context, collection, id)
