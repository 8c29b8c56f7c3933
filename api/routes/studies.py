"""Routes for studies. The respondents' routes take the study's token instead of the server's."""

from typing import Annotated

from fastapi import APIRouter, Path, Query, Response

from ...core.schemas.base import Id
from ...core.schemas.studies import Arrival, Reply, StudyInfo, StudyRequest, Turn, Welcome
from ...formats import exports
from ...service.studies import administration as administration_service
from ...service.studies import screens as screens_service
from ..dependencies import ContextDependency
from .exports import build_attachment_response

router = APIRouter(tags=["studies"])
respondent_router = APIRouter(prefix="/v1/study", tags=["respondents"])

StudyToken = Annotated[str, Query(pattern=r"^[\w-]+$", max_length=100, description="From the study's link.")]


@router.post("/studies", status_code=201)
def start_study(context: ContextDependency, collection: str, request: StudyRequest) -> StudyInfo:
    """Start a study, and return it with its link."""
    return administration_service.start_study(context, collection, request)


@router.get("/studies")
def list_studies(context: ContextDependency, collection: str) -> list[StudyInfo]:
    """List the collection's studies."""
    return administration_service.list_studies(context, collection)


@router.delete("/studies/{id}")
def revoke_study(context: ContextDependency, collection: str, id: Id) -> StudyInfo:
    """Disable a study's link. Its answers are kept."""
    return administration_service.revoke_study(context, collection, id)


@router.get("/studies/{id}/answers.csv", response_class=Response)
def export_answers(context: ContextDependency, collection: str, id: Id) -> Response:
    """Export a study's answers as CSV."""
    headers = {"Content-Disposition": f"attachment; filename=study-{id}.csv"}
    return Response(
        administration_service.export_answers(context, collection, id), media_type="text/csv", headers=headers
    )


@router.get("/studies/{id}/answers.xlsx", response_class=Response)
def export_workbook(context: ContextDependency, collection: str, id: Id) -> Response:
    """Export a study's answers as an Excel workbook."""
    data = exports.convert_answers_to_xlsx(administration_service.export_answers(context, collection, id))
    return build_attachment_response(f"study-{id}", "xlsx", lambda file: file.writelines([data]))


@respondent_router.get("", name="welcome")
def get_welcome(context: ContextDependency, study: StudyToken) -> Welcome:
    """Return the content of the study's first page."""
    return screens_service.get_study_welcome(context, study)


@respondent_router.post("/turn", name="arrive")
def get_next_screen(context: ContextDependency, study: StudyToken, arrival: Arrival) -> Turn:
    """Return the respondent's next screen, which stays the same until it is answered."""
    return screens_service.join_study(context, study, arrival.respondent)


@respondent_router.post("/answers", name="answer")
def submit_answer(context: ContextDependency, study: StudyToken, reply: Reply) -> Turn:
    """Store the answer idempotently, and return the next screen."""
    return screens_service.submit_answer(context, study, reply)


@respondent_router.get("/images/{number}", response_class=Response, name="picture")
def get_study_image(
    context: ContextDependency, study: StudyToken, number: Annotated[int, Path(ge=0, le=10_000)]
) -> Response:
    """Return one of the study's images as a JPEG."""
    headers = {"Cache-Control": "private, max-age=3600"}
    return Response(
        screens_service.get_study_image(context, study, number), media_type="image/jpeg", headers=headers
    )
