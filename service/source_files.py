"""Batched reading of a source's files: hash each one and, unless the source is in place, copy it to the store."""

import hashlib
import io
import os
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from ..core import limits
from ..core.errors import ForbiddenError, InputError, NotFoundError
from ..core.schemas.sources import parse_stored_access
from ..core.validation import normalize_image_name
from ..db.sources import RESTRICTED_ACCESS_KEY
from ..db.tables import Source
from ..formats.images.discovery import (
    FILE_HEADER_BYTES,
    MAX_FILE_BATCH_BYTES,
    batch_files,
    contains_image,
    make_printable,
)
from ..storage.sources import (
    S3_SCHEME,
    SKIPPED_VERSION,
    BucketReader,
    DirectoryReader,
    SourceEntry,
    SourceReader,
)
from .context import AppContext
from .ingestion import reserve_digests, store_image_bytes

_FILE_READER_THREAD_COUNT = 4
_OBJECT_READER_THREAD_COUNT = 32


@dataclass(frozen=True)
class FetchedFile:
    """The result of reading one source file. If `digest` and `cause` are both None, the file is not an image."""

    entry: SourceEntry
    name: str
    digest: str | None = None
    cause: str | None = None
    is_access_denied: bool = False
    """True if the bucket denied access, which may be temporary."""


class _HashingWriter:
    """A writer that records a file's hash and first bytes, and forwards the data to `output_file` unless it is None."""

    def __init__(self, output_file: Any) -> None:
        self.hash, self.head, self._output_file = hashlib.sha256(), b"", output_file

    def write(self, data: bytes) -> None:
        """Process the next chunk of the file."""
        self.hash.update(data)
        self.head += data[: FILE_HEADER_BYTES - len(self.head)]
        if self._output_file is not None:
            self._output_file.write(data)


def open_source_reader(context: AppContext, source: Source) -> SourceReader:
    """Return the reader for the bucket prefix or directory of `source`."""
    if source.location.startswith(S3_SCHEME):
        return BucketReader(context.get_s3_reader(parse_stored_access(source.access)), source.location)
    root = Path(source.location)
    entries = context.settings.allowed_source_entries
    allowed_roots = [Path(os.path.realpath(entry)) for entry in entries if os.path.isabs(entry)]
    # RESTRICTED also holds in a scheduler whose KINSPACE_ALLOWED_SOURCES differs from the API's.
    if source.access.get(RESTRICTED_ACCESS_KEY) or any(map(root.is_relative_to, allowed_roots)):
        return DirectoryReader(root, [root, *allowed_roots])
    return DirectoryReader(root)


def iter_entry_batches(entries: Iterable[SourceEntry], in_place: bool = False) -> Iterator[list[SourceEntry]]:
    """Split `entries` into batches. With `in_place`, files are only streamed, so their sizes do not limit a batch."""
    return batch_files(entries, lambda entry: 0 if in_place else entry.size)


def fetch_source_files(
    context: AppContext,
    reader: SourceReader,
    entries: Sequence[SourceEntry],
    prefix: str,
    in_place: bool = False,
) -> list[FetchedFile]:
    """Read `entries`, and store or reserve the images among them for `register_images`.

    `prefix` is prepended to the image names. A file that was deleted or modified after the listing is omitted.
    """

    def fetch_entry(entry: SourceEntry, file: Any) -> FetchedFile | None:
        name = f"{prefix}/{entry.path}" if prefix else entry.path
        if entry.version == SKIPPED_VERSION:
            return FetchedFile(entry, make_printable(name))
        try:
            name = normalize_image_name(name)
            limits.check_file_size(entry.size, limits.MAX_IMAGE_BYTES)
            reader.copy_file(entry, writer := _HashingWriter(file))
        except NotFoundError:
            return None
        except (InputError, ForbiddenError) as error:
            return FetchedFile(
                entry,
                make_printable(name),
                cause=str(error),
                is_access_denied=isinstance(error, ForbiddenError),
            )
        if not contains_image(name, io.BytesIO(writer.head)):
            return FetchedFile(entry, name)
        return FetchedFile(entry, name, writer.hash.hexdigest())

    with ExitStack() as stack:
        files = [
            None if in_place else stack.enter_context(tempfile.SpooledTemporaryFile(MAX_FILE_BATCH_BYTES))
            for _ in entries
        ]
        with ThreadPoolExecutor(
            _OBJECT_READER_THREAD_COUNT if isinstance(reader, BucketReader) else _FILE_READER_THREAD_COUNT
        ) as executor:
            results = list(executor.map(fetch_entry, entries, files))
        fetched, digests, readers = [], {}, {}
        for result, file in zip(results, files, strict=True):
            if result and result.digest and digests.setdefault(result.name, result.digest) != result.digest:
                result = FetchedFile(
                    result.entry, result.name, cause="another file has the same name after normalization."
                )
            if result:
                fetched.append(result)
            if result and result.digest:
                readers[result.digest] = partial(lambda file: _rewind_file(file).read(), file)
        (reserve_digests if in_place else store_image_bytes)(context, readers)
    return fetched


def _rewind_file(file: Any) -> Any:
    file.seek(0)
    return file
