"""The object store's interface, keys and file system implementation, and the read-only interface to S3 sources."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from ..core.errors import ForbiddenError, KinspaceError, NotFoundError, SetupError, UnavailableError
from ..core.files import open_atomic

_OBJECT_ERROR_CODES = ("AccessDenied", "InvalidObjectState")
"""The S3 error codes that may concern a single object and not the whole bucket."""


class ObjectStore(Protocol):
    """A store of immutable objects, whose keys are ASCII paths. Writes are atomic.

    An unresponsive server raises UnavailableError. A full disk or rejected credentials raise SetupError.
    """

    def put(self, key: str, data: bytes) -> None:
        """Store `data` under `key`."""
        ...

    def get(self, key: str) -> bytes:
        """Return the object at `key`. Raise NotFoundError if there is none."""
        ...

    def delete(self, key: str) -> None:
        """Delete the object at `key`, if it exists."""
        ...

    def list_keys(self, prefix: str) -> Iterator[str]:
        """Yield every key under `prefix`, which is empty or ends with a slash. Interrupted writes are included."""
        ...


@dataclass(frozen=True)
class ObjectSummary:
    """An object in a bucket's listing."""

    key: str
    etag: str
    size: int


@dataclass(frozen=True)
class ObjectDownload:
    """An object's ETag, size in bytes and streamed content."""

    etag: str
    size: int
    chunks: Iterable[bytes]


class ObjectReader(Protocol):
    """Read-only access to an S3 server.

    An unresponsive server raises UnavailableError, and one that rejects the request raises SetupError.
    """

    def iter_objects(self, bucket: str, prefix: str, after: str = "") -> Iterator[ObjectSummary]:
        """Yield the objects under `prefix` whose keys follow `after`, in key order, with one page in memory."""
        ...

    def download(self, bucket: str, key: str) -> AbstractContextManager[ObjectDownload]:
        """Open the object `key`. Raise NotFoundError if it is missing, and ForbiddenError if denied or archived."""
        ...


class FileSystemStore:
    """An `ObjectStore` that keeps each object as a file under `root`."""

    def __init__(self, root: Path) -> None:
        self._root = root

    def put(self, key: str, data: bytes) -> None:
        """Write `data` atomically to the file of `key`."""
        with self._translate_errors(), open_atomic(self._root / key) as file:
            file.write(data)

    def get(self, key: str) -> bytes:
        """Return the object at `key`. Raise NotFoundError if there is none."""
        with self._translate_errors():
            try:
                return (self._root / key).read_bytes()
            except FileNotFoundError as error:
                raise NotFoundError(f"the stored object {key} is missing.") from error

    def delete(self, key: str) -> None:
        """Delete the object at `key`, if it exists."""
        with self._translate_errors():
            (self._root / key).unlink(missing_ok=True)

    def list_keys(self, prefix: str) -> Iterator[str]:
        """Yield every key under `prefix`, including the temporary files of interrupted writes."""

        def raise_unless_missing(error: OSError) -> None:
            if not isinstance(error, FileNotFoundError):
                raise error

        with self._translate_errors():
            for directory, _, file_names in (self._root / prefix).walk(on_error=raise_unless_missing):
                relative_directory = directory.relative_to(self._root)
                yield from ((relative_directory / name).as_posix() for name in file_names)

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise SetupError(f"cannot use {self._root}: {error.strerror}.") from error


def get_image_key(digest: str) -> str:
    """Return the object key of the image bytes that have `digest`."""
    return f"images/{digest[:2]}/{digest}"


def get_thumbnail_key(digest: str) -> str:
    """Return the object key of the thumbnail of the image that has `digest`."""
    return f"thumbnails/{digest[:2]}/{digest}"


def get_result_key(key: str) -> str:
    """Return the object key of a training's snapshot, or of the result of one of its jobs."""
    return f"results/{key}"


def get_model_key(key: str) -> str:
    """Return the object key of the model whose `Model.key` is `key`."""
    return f"models/{key}"


def translate_s3_error(
    location: str, status: int, code: str | None, message: str | None, reads_source_object: bool
) -> KinspaceError:
    """Return the error for an S3 error response from `location`, which describes the bucket and its server."""
    if code == "NoSuchKey":
        return NotFoundError(f"the object is missing from {location}.")
    cause = f"cannot use {location}: {(message or 'the request was rejected')[:300].rstrip('.')} ({code})."
    if reads_source_object and code in _OBJECT_ERROR_CODES:
        return ForbiddenError(cause)
    return (UnavailableError if status >= 500 or status in (408, 429) else SetupError)(cause)
