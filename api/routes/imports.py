"""Routes that import judgments, groups, features and metadata, undo imports and erase respondents."""

from typing import Annotated, Any

from fastapi import APIRouter, Depends, File, Form, UploadFile
from pydantic import Json

from ...core.errors import InputError
from ...core.metadata import ImportedMetadata
from ...core.schemas.base import Id
from ...core.schemas.imports import (
    Erased,
    Erasure,
    Imported,
    ImportedFeatures,
    ImportedGroups,
    ImportInfo,
    ImportKind,
    ImportOptions,
    RespondentInfo,
    Undone,
)
from ...core.validation import DEFAULT_VECTOR_SET
from ...formats import image_names
from ...service.context import Upload
from ...service.imports import annotations as annotations_service
from ...service.imports import erasure as erasure_service
from ...service.imports import features as features_service
from ...service.imports import judgments as judgments_service
from ...service.imports import readers as readers_service
from ..dependencies import ContextDependency, Uploads

router = APIRouter(tags=["imports"])


async def _parse_image_names(
    among: Annotated[bytes | None, File(description="Only these images: UTF-8, one name per line.")] = None,
) -> list[str] | None:
    try:
        return None if among is None else among.decode().split("\n")
    except UnicodeDecodeError as error:
        raise InputError("among: the names are not UTF-8.") from error


ImageNames = Annotated[list[str] | None, Depends(_parse_image_names)]


async def _parse_names_file(
    listing: Annotated[
        UploadFile | None, File(description="The names file, if images are identified by index or row.")
    ] = None,
) -> Upload | None:
    return listing and Upload(listing.filename or "listing", listing.file)


NamesFile = Annotated[Upload | None, Depends(_parse_names_file)]
Replace = Annotated[bool, Form()]


def _parse_tables(
    kind: ImportKind,
    uploads: Uploads,
    listing: NamesFile,
    options: Annotated[
        Json[ImportOptions] | None, Form(description="How to read the tables, as JSON.")
    ] = None,
) -> Any:
    return readers_service.JudgmentTables(kind, uploads, options or ImportOptions(), listing)


Tables = Annotated[Any, Depends(_parse_tables)]


@router.post("/imports/features", status_code=201)
def import_features(
    context: ContextDependency,
    collection: str,
    uploads: Uploads,
    listing: NamesFile,
    name: Annotated[str, Form(description="The name of these features in recipes.")] = DEFAULT_VECTOR_SET,
    replace: Replace = False,
) -> ImportedFeatures:
    """Add or correct feature vectors. Images that were waiting for a vector are placed in the background."""
    return features_service.import_features(context, collection, uploads, name, listing, replace)


@router.post("/imports/groups", status_code=201)
def import_groups(
    context: ContextDependency,
    collection: str,
    uploads: Uploads,
    listing: NamesFile,
    among: ImageNames,
    replace: Replace = False,
) -> ImportedGroups:
    """Import the groups of images that cross-validation holds out together."""
    return annotations_service.import_groups(context, collection, uploads, listing, replace, among)


@router.post("/imports/metadata", status_code=201)
def import_metadata(
    context: ContextDependency,
    collection: str,
    uploads: Uploads,
    listing: NamesFile,
    replace: Replace = False,
    text: Annotated[
        list[str] | None, Form(description="Columns to keep as text, regardless of their values.")
    ] = None,
    skip_missing: Annotated[bool, Form(description="Skip the rows that name no image.")] = False,
) -> ImportedMetadata:
    """Attach metadata columns to images. Searches return them and can filter by them."""
    return annotations_service.import_metadata(
        context,
        collection,
        uploads,
        listing,
        replace=replace,
        text_columns=text or (),
        skip_missing=skip_missing,
    )


@router.post("/checks/groups", status_code=204)
def check_groups(collection: str, uploads: Uploads, listing: NamesFile, among: ImageNames) -> None:
    """Validate tables of groups against the images in `among`. Nothing is stored."""
    annotations_service.read_group_labels(uploads, listing, image_names.NameIndex(among or []))


@router.post("/imports/{kind}", status_code=201)
def import_tables(
    context: ContextDependency,
    collection: str,
    tables: Tables,
    among: ImageNames,
    replace: Replace = False,
    append: Annotated[bool, Form(description="The rows are independent of every earlier import's.")] = False,
    supersede: Annotated[bool, Form(description="Each file corrects an earlier import.")] = False,
) -> Imported:
    """Add the new judgments. A file that changes an earlier import requires `append` or `supersede`."""
    return judgments_service.import_judgment_tables(
        context, collection, tables, replace, among, append=append, supersede=supersede
    )


@router.post("/checks/{kind}", status_code=204)
def check_tables(collection: str, tables: Tables, among: ImageNames) -> None:
    """Validate tables of judgments for training on the images in `among`. Nothing is stored."""
    judgments_service.validate_judgment_tables(tables, among or [])


@router.get("/imports")
def list_imports(context: ContextDependency, collection: str) -> list[ImportInfo]:
    """List the imports of judgments, oldest first."""
    return judgments_service.list_imports(context, collection)


@router.delete("/imports/{id}")
def undo_import(context: ContextDependency, collection: str, id: Id) -> Undone:
    """Revert the judgments to what they would be without this import. Existing models do not change."""
    return judgments_service.undo_import(context, collection, id)


@router.get("/respondents")
def list_respondents(context: ContextDependency, collection: str) -> list[RespondentInfo]:
    """List the respondents who gave answers or ratings."""
    return erasure_service.list_respondents(context, collection)


@router.post("/erasures")
def erase_respondent(context: ContextDependency, collection: str, erasure: Erasure) -> Erased:
    """Permanently erase one respondent's answers and id. The id is in the body, because paths are logged."""
    return erasure_service.erase_respondent(context, collection, erasure.respondent)
