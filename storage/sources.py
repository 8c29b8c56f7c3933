"""Read-only access to a user's files, in a directory or under a bucket prefix."""

import errno
import os
import shutil
import stat
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from ..core.errors import InputError, NotFoundError, SetupError
from ..formats.images.discovery import is_image_candidate, walk_directory
from . import s3
from .object_store import ObjectDownload, ObjectReader, ObjectSummary

S3_SCHEME = "s3://"


SKIPPED_VERSION = ""
"""The version of an entry that cannot be an image, whatever its content. It is counted, but never read."""
_FORBIDDEN_LINK_VERSION = "forbidden link"
"""The version of a symlink whose target is outside the allowed directories."""
_FORBIDDEN_LINK_CAUSE = "the symlink's target is outside KINSPACE_ALLOWED_SOURCES."


@dataclass(frozen=True)
class SourceEntry:
    """A file in a source's listing."""

    path: str
    """The path relative to the source, with `/` separators."""
    version: str
    """The file version, which changes when the content does."""
    size: int
    age_seconds: float = float("inf")
    """The time since the last write. It is infinite for an object in a bucket, which is written atomically."""


class SupportsWrite(Protocol):
    """A binary stream that a file can be copied to."""

    def write(self, data: bytes, /) -> object: ...


class SourceReader(Protocol):
    """The interface for listing and reading a source's files."""

    def iter_entries(self) -> Iterator[SourceEntry]:
        """Yield the source's files. An incomplete listing raises an error, at the latest after the last entry."""
        ...

    def copy_file(self, entry: SourceEntry, target: SupportsWrite) -> None:
        """Write the file to `target`. Raise NotFoundError if it was deleted or changed since it was listed."""
        ...


class DirectoryReader:
    """A `SourceReader` for a directory tree."""

    def __init__(self, root: Path, allowed_roots: Sequence[Path] | None = None) -> None:
        """With `allowed_roots`, which are resolved paths, no symlink is followed to a target outside them."""
        self._root, self._allowed_roots = root, allowed_roots

    def iter_entries(self) -> Iterator[SourceEntry]:
        """Yield the files under the root. If any path could not be read, raise SetupError after the last entry."""
        if not self._is_allowed(os.path.realpath(self._root)):
            raise SetupError(f"{self._root}: {_FORBIDDEN_LINK_CAUSE}")
        errors: list[str] = []
        for name, path in walk_directory(
            self._root, lambda name, cause: errors.append(f"{self._root / name}: {cause}"), self._is_allowed
        ):
            if path and self._is_forbidden_link(path):
                yield SourceEntry(name, _FORBIDDEN_LINK_VERSION, 0)
                continue
            try:
                file_stat = path.stat() if path and is_image_candidate(name) else None
            except FileNotFoundError:
                continue
            except OSError as error:
                # A symlink loop is skipped, and does not make the listing incomplete.
                if error.errno != errno.ELOOP:
                    errors.append(f"{path}: {error.strerror}.")
                    continue
                file_stat = None
            if file_stat and stat.S_ISREG(file_stat.st_mode):
                yield SourceEntry(
                    name, _format_file_version(file_stat), file_stat.st_size, time.time() - file_stat.st_ctime
                )
            else:
                yield SourceEntry(name, SKIPPED_VERSION, 0)
        if errors:
            raise SetupError(errors[0])

    def copy_file(self, entry: SourceEntry, target: SupportsWrite) -> None:
        """Write the file to `target`. Raise NotFoundError if it is gone or changed, and InputError if unreadable."""
        if entry.version == _FORBIDDEN_LINK_VERSION:
            raise InputError(_FORBIDDEN_LINK_CAUSE)
        path = self._root / entry.path
        try:
            file = path.open("rb")
        except FileNotFoundError as error:
            raise NotFoundError(f"{entry.path} is gone.") from error
        except OSError as error:
            raise InputError(f"the file cannot be read: {error.strerror}.") from error
        with file:
            # Any component of the path may have become a symlink since the listing.
            if not self._is_allowed(_resolve_open_file(file.fileno(), path)):
                raise NotFoundError(f"{entry.path} has changed.")
            shutil.copyfileobj(file, target)
            if _format_file_version(os.fstat(file.fileno())) != entry.version:
                raise NotFoundError(f"{entry.path} has changed.")

    def _is_allowed(self, resolved_path: str | Path) -> bool:
        return self._allowed_roots is None or any(
            map(Path(resolved_path).is_relative_to, self._allowed_roots)
        )

    def _is_forbidden_link(self, path: Path) -> bool:
        return (
            self._allowed_roots is not None
            and os.path.islink(path)
            and not self._is_allowed(os.path.realpath(path))
        )


def _resolve_open_file(descriptor: int, path: Path) -> str:
    """Return the resolved path of an open file. Where /proc exists, a concurrent rename cannot falsify it."""
    try:
        return os.readlink(f"/proc/self/fd/{descriptor}")
    except OSError:
        return os.path.realpath(path)


def _format_file_version(file_stat: os.stat_result) -> str:
    return f"{file_stat.st_size}-{file_stat.st_mtime_ns}-{file_stat.st_ctime_ns}"


class BucketReader:
    """A `SourceReader` for the objects under `s3://BUCKET/PREFIX`."""

    def __init__(self, object_reader: ObjectReader, location: str) -> None:
        self._object_reader = object_reader
        self._bucket, _, prefix = location.removeprefix(S3_SCHEME).partition("/")
        self._prefix = prefix and f"{prefix}/"

    def iter_entries(self, after: str = "") -> Iterator[SourceEntry]:
        """Yield the objects whose relative paths follow `after`, in key order."""
        for summary in self._object_reader.iter_objects(
            self._bucket, self._prefix, after and self._prefix + after
        ):
            yield from self._convert_summary(summary)

    def find_single_object(self) -> tuple[BucketReader, list[SourceEntry]]:
        """Return a reader of the parent prefix, and a list with the location's own entry if it is an object."""
        key = self._prefix.removesuffix("/")
        parent_reader = BucketReader(
            self._object_reader, f"{S3_SCHEME}{self._bucket}/{key.rpartition('/')[0]}"
        )
        first = next(self._object_reader.iter_objects(self._bucket, key), None)
        if first is None or first.key != key:
            return parent_reader, []
        return parent_reader, list(parent_reader._convert_summary(first))

    def iter_new_entries(self, client: s3.S3Client) -> Iterator[SourceEntry]:
        """Yield new objects as the server notifies of them. Those created while no client listens are missed."""
        for summary in client.iter_notifications(self._bucket, self._prefix):
            yield from self._convert_summary(summary)

    def download(self, path: str) -> AbstractContextManager[ObjectDownload]:
        """Open the object at `path`, which is relative to the prefix."""
        return self._object_reader.download(self._bucket, self._prefix + path)

    def copy_file(self, entry: SourceEntry, target: SupportsWrite) -> None:
        """Write the object to `target`. Raise NotFoundError if it was deleted or changed since it was listed."""
        with self.download(entry.path) as download:
            if download.etag != entry.version:
                raise NotFoundError(f"{entry.path} has changed.")
            for chunk in download.chunks:
                target.write(chunk)

    def _convert_summary(self, summary: ObjectSummary) -> Iterator[SourceEntry]:
        """Yield the entry for `summary`, or nothing if it is a directory marker."""
        if is_image_candidate(path := summary.key.removeprefix(self._prefix)):
            yield SourceEntry(path, summary.etag, summary.size)
        elif not summary.key.endswith("/"):
            yield SourceEntry(path, SKIPPED_VERSION, 0)
