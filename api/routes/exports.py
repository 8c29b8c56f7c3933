"""Routes for exports and reports. GET covers every image, and POST takes a selection."""

import tempfile
from collections.abc import Callable, Iterator
from typing import Annotated, Any

from fastapi import APIRouter, Depends
from fastapi.responses import HTMLResponse, Response, StreamingResponse

from ...core.schemas.base import ModelNumber
from ...core.schemas.metrics import Report
from ...core.schemas.models import WARNING_HEADER, ExportFormat, Selection
from ...core.validation import ExportContent
from ...reports import tables as report_tables
from ...service import exports as exports_service
from ...service import reports as reports_service
from ...service.imports import readers as readers_service
from ..dependencies import ContextDependency
from .imports import ImageNames, NamesFile

router = APIRouter(tags=["outputs"])

_MEDIA_TYPES = {
    "csv": "text/csv",
    "parquet": "application/vnd.apache.parquet",
    "npz": "application/zip",
    "xlsx": "application/vnd.openxmlformats-officedocument.spreadsheetml.sheet",
    "mat": "application/x-matlab-data",
}


async def _select_all_images(model: ModelNumber | None = None) -> Selection:
    return Selection(model=model)


AllImages = Annotated[Selection, Depends(_select_all_images)]


@router.post("/export", response_class=StreamingResponse)
def export_some(
    context: ContextDependency, collection: str, selection: Selection, format: ExportFormat = "csv"
) -> StreamingResponse:
    """Export the placements of the selected images."""
    return build_attachment_response(
        "placements",
        format,
        lambda file: exports_service.export_placements(context, collection, selection, format, file),
    )


@router.get("/export", response_class=StreamingResponse, name="export")
def export_placements(
    context: ContextDependency,
    collection: str,
    what: ExportContent = "placements",
    format: ExportFormat = "csv",
    model: ModelNumber | None = None,
) -> StreamingResponse:
    """Export placements, predictions or distances for every image."""
    return export_chosen(context, collection, None, None, what, format, model)


@router.post("/export/chosen", response_class=StreamingResponse)
def export_chosen(
    context: ContextDependency,
    collection: str,
    among: ImageNames,
    listing: NamesFile,
    what: ExportContent = "placements",
    format: ExportFormat = "csv",
    model: ModelNumber | None = None,
) -> StreamingResponse:
    """Export the images in `among` or `listing`, in that order. An unknown or unplaced image is an error."""
    subset = readers_service.ImageSubset(among, listing)
    return build_attachment_response(
        what,
        format,
        lambda file: exports_service.export_subset(context, collection, what, model, subset, format, file),
    )


@router.post("/report")
def report_on_some(context: ContextDependency, collection: str, selection: Selection) -> Report:
    """Return the report for the selected images."""
    return reports_service.get_report(context, collection, selection)


@router.get("/report", name="report")
def get_report(context: ContextDependency, collection: str, selection: AllImages) -> Report:
    """Return the report for every image."""
    return report_on_some(context, collection, selection)


@router.post("/report.html", response_class=HTMLResponse, name="page_on_some")
def render_selection_report(context: ContextDependency, collection: str, selection: Selection) -> str:
    """Return the report for the selected images as HTML."""
    return reports_service.render_report(context, collection, selection)


@router.get("/report.html", response_class=HTMLResponse, name="page")
def render_report(context: ContextDependency, collection: str, selection: AllImages) -> str:
    """Return the report for every image as HTML."""
    return render_selection_report(context, collection, selection)


@router.post("/report.zip", response_class=Response, name="tables_on_some")
def export_selection_tables(context: ContextDependency, collection: str, selection: Selection) -> Response:
    """Return the report's tables for the selected images as a ZIP archive."""
    data = report_tables.build_tables_archive(report_on_some(context, collection, selection))
    headers = {"Content-Disposition": "attachment; filename=report.zip"}
    return Response(data, media_type="application/zip", headers=headers)


@router.get("/report.zip", response_class=Response, name="tables")
def export_report_tables(context: ContextDependency, collection: str, selection: AllImages) -> Response:
    """Return the report's tables for every image as a ZIP archive."""
    return export_selection_tables(context, collection, selection)


def build_attachment_response(
    name: str, format: str, write_content: Callable[[Any], str | None]
) -> StreamingResponse:
    """Return a download named `name`.`format`.

    `write_content` writes to a binary file, and may return a warning for the response's header.
    """
    # The file is written completely first, so that an error cannot appear as a truncated download.
    file = tempfile.TemporaryFile()  # noqa: SIM115
    try:
        warning = write_content(file)
    except BaseException:
        file.close()
        raise
    headers = {
        "Content-Length": str(file.tell()),
        "Content-Disposition": f"attachment; filename={name}.{format}",
    } | ({WARNING_HEADER: warning} if warning else {})

    def iter_chunks() -> Iterator[bytes]:
        with file:
            file.seek(0)
            yield from iter(lambda: file.read(2**20), b"")

    return StreamingResponse(iter_chunks(), media_type=_MEDIA_TYPES[format], headers=headers)
