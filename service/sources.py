"""Image sources: authorization of locations, watching directories and buckets, and one-off copies from a bucket.

The functions that watch or copy expect a location that `authorize_location` has returned. `install_deployment` is here
because it watches the inbox bucket.
"""

import os
import re
from contextlib import closing
from pathlib import Path
from urllib.parse import urlsplit

from pydantic import ValidationError

from ..core.errors import (
    ConflictError,
    ForbiddenError,
    InputError,
    NotFoundError,
    SetupError,
    format_validation_error,
)
from ..core.schemas.images import Copied, Receipt
from ..core.schemas.sources import (
    Access,
    CopyRequest,
    SourceInfo,
    SourceRequest,
    WatchRequest,
    parse_stored_access,
)
from ..core.settings import Settings
from ..core.validation import DEFAULT_COLLECTION, normalize_name_prefix
from ..db.engine import Database
from ..db.models import find_collection, lock_collection_by_name
from ..db.schema import upgrade_schema
from ..db.sources import RESTRICTED_ACCESS_KEY, find_source, invalidate_source_files, may_have_only_copy
from ..db.tables import Source
from ..storage import account
from ..storage.sources import S3_SCHEME, BucketReader
from .context import AppContext, RuntimeFactory, open_context
from .ingestion import register_images
from .pictures import transfer_judgments_to_copies
from .source_files import fetch_source_files, iter_entry_batches
from .status import describe_source


def authorize_location(
    settings: Settings, location: str, is_operator: bool, access: Access | None = None
) -> str:
    """Return `location` in canonical form. Raise ForbiddenError if the caller may not use it with `access`.

    The operator holds the credentials anyway, and so is not restricted to KINSPACE_ALLOWED_SOURCES.
    """
    location, access = canonicalize_location(location), access or Access()
    if access.specified_options and not location.startswith(S3_SCHEME):
        raise InputError("an endpoint, a region and a profile are for s3:// sources only.")
    if not is_operator and not any(
        _is_within(location, parent) and access == allowed_access
        for parent, allowed_access in _list_allowed_sources(settings)
    ):
        options = "&".join(f"{name}={value}" for name, value in access.specified_options.items())
        raise ForbiddenError(
            "the server may not read that source. Its operator allows sources in KINSPACE_ALLOWED_SOURCES"
            + (f", this one as {location}?{options}." if options else ".")
        )
    if (
        settings.is_cluster
        and _is_within(location, S3_SCHEME + settings.s3_bucket)
        and _is_store_server(settings, access)
    ):
        raise ForbiddenError(f"{location} is Kinspace's own bucket.")
    return location


def canonicalize_location(location: str) -> str:
    """Return `location` as it is stored. Raise InputError unless it is an s3:// URL or an absolute path."""
    if location.isprintable():
        if location.startswith(S3_SCHEME):
            bucket, *parts = location.removeprefix(S3_SCHEME).rstrip("/").split("/")
            if re.fullmatch(r"[a-z0-9][a-z0-9.-]{1,61}[a-z0-9]", bucket) and not {"", ".", ".."} & set(parts):
                return S3_SCHEME + "/".join([bucket, *parts])
        elif os.path.isabs(location):
            return os.path.realpath(location)
    raise InputError(
        f"{location!a} is not a source. Give s3://BUCKET/PREFIX, or a directory's absolute path."
    )


def _list_allowed_sources(settings: Settings) -> list[tuple[str, Access]]:
    entries = settings.allowed_source_entries
    entries += [S3_SCHEME + settings.inbox] if settings.inbox else []
    return [_parse_allowed_source(entry) for entry in entries]


def _parse_allowed_source(text: str) -> tuple[str, Access]:
    """Parse a location with optional access options, such as s3://photos/new?profile=shop&region=eu-west-1."""
    match = re.fullmatch(r"(s3://.*?)\?((?:endpoint|region|profile)=.*)", text)
    if not match:
        return canonicalize_location(text), Access()
    try:
        access = Access.model_validate(dict(re.findall(r"([^&=]+)=?([^&]*)", match[2])))
    except ValidationError as error:
        cause = format_validation_error(error, keep_prefix=True)
        raise SetupError(f"KINSPACE_ALLOWED_SOURCES: {cause}.") from None
    return canonicalize_location(match[1]), access


def _is_within(location: str, parent: str) -> bool:
    if location.startswith(S3_SCHEME) or parent.startswith(S3_SCHEME):
        return f"{location}/".startswith(f"{parent}/")
    return Path(location).is_relative_to(parent)


def _is_store_server(settings: Settings, access: Access) -> bool:
    """Return True if `access` refers to the S3 server that holds Kinspace's object store."""
    if not access.specified_options:
        return True

    endpoint = access.endpoint or account.S3Account(access).get_endpoint_url(settings.s3_bucket)
    return _identify_server(endpoint) == _identify_server(settings.get_required("s3_endpoint"))


def _identify_server(endpoint: str) -> str:
    """Return a key that identifies the server of `endpoint`. All AWS regions have one, as they share bucket names."""
    url = urlsplit(endpoint.lower())
    if (url.hostname or "").endswith(".amazonaws.com"):
        return "aws"
    return url.netloc.removesuffix(":443" if url.scheme == "https" else ":80")


def apply_stored_access(context: AppContext, collection_name: str, request: WatchRequest) -> WatchRequest:
    """Return `request` with the watched source's access options, if it specifies none itself (as with --prune)."""
    source = (
        None
        if request.specified_options
        else _find_watched_source(context, collection_name, canonicalize_location(request.location))
    )
    return request.model_copy(update=source.access) if source else request


def _find_watched_source(context: AppContext, collection_name: str, location: str) -> Source | None:
    with context.database.begin_read() as session:
        collection = find_collection(session, collection_name)
        source = find_source(session, collection.id, location) if collection else None
    return source if source and source.watched else None


def _resolve_access(context: AppContext, request: SourceRequest) -> Access | None:
    """Return the access options for `request`, or None for the server of KINSPACE_S3_*."""
    return request.access if request.specified_options or context.settings.s3_endpoint is None else None


def watch_source(
    context: AppContext, collection_name: str, request: WatchRequest, restricted: bool = False
) -> SourceInfo:
    """Start watching the location in `request`, or update its options, and return the source's description.

    With `restricted`, every scheduler confines a directory's symlinks to the allowed directories.
    """
    location, prefix = request.location, normalize_name_prefix(request.prefix)
    access, in_place = None, False
    if location.startswith(S3_SCHEME):
        watched_source = (
            None if request.specified_options else _find_watched_source(context, collection_name, location)
        )
        access = (
            parse_stored_access(watched_source.access)
            if watched_source
            else _resolve_access(context, request)
        )
        in_place = request.in_place
        next(BucketReader(context.get_s3_reader(access), location).iter_entries(), None)
    # On a cluster, only the scheduler needs access to the directory.
    elif not context.settings.is_cluster and not os.path.isdir(location):
        raise InputError(f"{location}: no such directory.")
    with context.database.begin_write() as session:
        collection = lock_collection_by_name(session, collection_name, create=True)
        source = find_source(session, collection.id, location)
        if source is None:
            source = Source(
                collection_id=collection.id, location=location, prefix=prefix, prune=False, in_place=in_place
            )
            session.add(source)
        elif source.watched and prefix and source.prefix != prefix:
            raise ConflictError(f"{location} is watched already, with another prefix. End that with --stop.")
        elif not source.watched and source.prefix != prefix:
            source.prefix = prefix
            invalidate_source_files(session, source.id, detach_images=True)
        if source.in_place and not in_place:
            source.in_place = False
            invalidate_source_files(session, source.id, detach_images=False)
        source.access, source.watched = access.model_dump() if access else {}, True
        if restricted and not location.startswith(S3_SCHEME):
            source.access = {RESTRICTED_ACCESS_KEY: True}
        source.prune |= request.prune
        session.flush()
        info = describe_source(session, source)
    context.runtime.start_background_tasks()
    return info


def stop_watching(context: AppContext, collection_name: str, location: str) -> None:
    """Stop watching `location`. Its images remain, and in-place images are still read from it."""
    with context.database.begin_write() as session:
        collection = lock_collection_by_name(session, collection_name)
        source = find_source(session, collection.id, location)
        if source is None or not source.watched:
            raise NotFoundError(f'the collection "{collection.name}" does not watch that source.')
        if may_have_only_copy(session, source):
            source.watched, source.prune, source.cause = False, False, None
        else:
            session.delete(source)


def copy_objects(context: AppContext, collection_name: str, request: CopyRequest) -> Copied:
    """Add the next batch of objects under the S3 prefix in `request`, starting after `request.after`."""
    if not request.location.startswith(S3_SCHEME):
        raise InputError("only s3://BUCKET/PREFIX can be copied. Upload files.")
    reader = BucketReader(context.get_s3_reader(_resolve_access(context, request)), request.location)
    entries = next(iter_entry_batches(reader.iter_entries(request.after)), [])
    after = entries[-1].path if entries else None
    if not entries and not request.after:
        reader, entries = reader.find_single_object()
    fetched = fetch_source_files(context, reader, entries, normalize_name_prefix(request.prefix))
    receipts = [
        Receipt(image=file.name, status="refused", cause=file.cause) for file in fetched if file.cause
    ]
    if digests := {file.name: file.digest for file in fetched if file.digest}:
        with context.database.begin_write() as session:
            collection = lock_collection_by_name(session, collection_name, create=True)
            receipts += register_images(
                session, collection, digests, lambda existing: request.replace
            ).values()
        context.runtime.wake()
        if collection.anchors:
            transfer_judgments_to_copies(context, collection.id, list(digests))
    return Copied(files=receipts, skipped=len(entries) - len(receipts), next=after)


def install_deployment(settings: Settings, create_runtime: RuntimeFactory) -> int:
    """Migrate the schema, create the buckets and watch the inbox, as `kinspace migrate` does. This is idempotent.

    Return the schema version before the migration.
    """
    with closing(Database(settings)) as database:
        previous_version = upgrade_schema(database)
    with closing(open_context(settings, create_runtime)) as context:
        if settings.is_cluster:
            context.s3.make_bucket(settings.s3_bucket)
        if settings.inbox:
            location = authorize_location(settings, S3_SCHEME + settings.inbox, is_operator=True)
            context.s3.make_bucket(settings.inbox)
            watch_source(context, DEFAULT_COLLECTION, WatchRequest(location=location, in_place=False))
    return previous_version
