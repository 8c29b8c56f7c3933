"""The client's file I/O: building requests from local files, and writing responses to files atomically.

Files are uploaded by content, so the server never opens a path of the client's.
"""

import hashlib
import io
import json
import os
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, BinaryIO, get_args

from pydantic import BaseModel, ValidationError

from ..core import limits
from ..core.errors import InputError, LimitError, format_validation_error
from ..core.files import open_atomic
from ..core.metadata import format_equality_condition
from ..core.schemas.base import Failure
from ..core.schemas.images import Placement
from ..core.schemas.models import ExportFormat, Selection
from ..core.schemas.sources import Access
from ..core.validation import is_path
from ..formats import exports
from ..formats.images.discovery import DiscoveryResult, batch_files, find_images, make_printable
from .transport import Connection

StrPath = str | os.PathLike[str]
Paths = StrPath | Iterable[StrPath]
Strings = str | Iterable[str]
Conditions = Strings | Mapping[str, Any]


class TableUploader:
    """Uploads tables of one `kind`. `options` holds the fields of `ImportOptions`, and `names`, the names file."""

    def __init__(self, api: Connection, kind: str, tables: Any, options: Mapping[str, Any]) -> None:
        self._api, self.kind, self._tables = api, kind, to_table_files(tables)
        self._options = {name: value for name, value in options.items() if value is not None}
        self._names_file = self._options.pop("names", None)

    def send(self, route: str, image_names: Iterable[str] | None = None, **fields: Any) -> bytes:
        """POST the tables to `route`/`kind`, and return the response body."""
        return self._post_tables(f"{route}/{self.kind}", image_names, **fields)

    def _post_tables(self, path: str, image_names: Iterable[str] | None = None, **fields: Any) -> bytes:
        with open_multipart(self._tables, options=json.dumps(self._options), **fields) as request:
            request["files"] += build_image_names_parts(image_names) + build_names_file_parts(
                self._names_file
            )
            return self._api.send("POST", path, **request)


def to_list(paths: Paths) -> list[StrPath]:
    """Return `paths` as a list. A single string or path becomes a list of one."""
    return [paths] if isinstance(paths, str | os.PathLike) else list(paths)


def to_paths(paths: Paths) -> list[Path]:
    """Return `paths` as a list of `Path` objects, with `~` expanded."""
    return [Path(path).expanduser() for path in to_list(paths)]


def is_url(path: StrPath) -> bool:
    """Return True if `path` is a string with a URL scheme."""
    return isinstance(path, str) and "://" in path


def to_source_location(source: StrPath) -> str:
    """Return `source` unchanged if it is a URL, and otherwise as an absolute path."""
    return str(source) if is_url(source) else os.path.abspath(Path(source).expanduser())


def to_table_files(tables: Any) -> dict[str, Path | bytes]:
    """Return `tables` as uploadable files by name. A DataFrame is serialized as CSV, and an array as `.npy`."""
    if hasattr(tables, "to_csv"):
        return {"DataFrame": tables.to_csv().encode()}
    if hasattr(tables, "dtype"):
        import numpy as np

        np.save(file := io.BytesIO(), tables, allow_pickle=False)
        return {"array": file.getvalue()}
    return {str(path): path for path in to_paths(tables)}


def find_uploadable_images(paths: Paths, prefix: str) -> DiscoveryResult:
    """Find the images under `paths`, and report those that are unreadable or too large as failures.

    Raise `InputError` if `paths` contain no images.
    """
    roots = to_paths(paths)
    scan = find_images(roots, prefix)
    files, failures = {}, list(scan.refused)
    for name, path in scan.files.items():
        try:
            with open_binary_file(path) as file:
                limits.check_file_size(file.seek(0, 2), limits.MAX_IMAGE_BYTES)
            files[name] = path
        except InputError as error:
            failures.append(Failure(image=name, cause=str(error).removeprefix(f"{path}: ")))
    if not files and not failures:
        raise InputError(f"there are no images in {', '.join(map(str, roots))}.")
    return DiscoveryResult(files, scan.skipped, failures)


def open_binary_file(path: Path) -> BinaryIO:
    """Open `path` for reading. Raise `InputError` if it cannot be opened."""
    try:
        return path.open("rb")
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}).") from error


def compute_file_digest(path: Path) -> str:
    """Return the SHA-256 of the file at `path`, in hexadecimal."""
    with open_binary_file(path) as file:
        return hashlib.file_digest(file, "sha256").hexdigest()  # pyright: ignore[reportArgumentType]


def iter_upload_batches(files: Mapping[str, Path]) -> Iterator[dict[str, Path]]:
    """Split `files` into batches whose file count and total size fit one request."""
    return map(dict, batch_files(files.items(), lambda file: file[1].stat().st_size))


@contextmanager
def open_multipart(files: Mapping[str, Path | bytes], **fields: Any) -> Iterator[dict[str, Any]]:
    """Yield the httpx arguments that upload `files` under their keys, with the `fields` that are not None."""
    with ExitStack() as stack:
        parts = [
            (
                "files",
                ("file", stack.enter_context(open_binary_file(file)) if isinstance(file, Path) else file),
            )
            for file in files.values()
        ]
        names = [make_printable(name) for name in files]
        yield {
            "files": parts,
            "data": {"names": names} | {name: value for name, value in fields.items() if value is not None},
        }


def build_access_fields(endpoint: str | None, region: str | None, profile: str | None) -> dict[str, str]:
    """Validate a bucket's access options, and return those that are set as request fields."""
    try:
        return Access(endpoint=endpoint, region=region, profile=profile).specified_options
    except ValidationError as error:
        # The traceback is suppressed, because a URL may hold a password.
        raise InputError(f"{format_validation_error(error)}.") from None


@contextmanager
def open_model_part(file: StrPath) -> Iterator[tuple[str, BinaryIO]]:
    """Yield the multipart (file name, stream) pair for a model's `file`. Raise `LimitError` if it is too large."""
    (path,) = to_paths(file)
    with open_binary_file(path) as stream:
        if path.stat().st_size > limits.MAX_MODEL_BYTES:
            raise LimitError(f"{path}: a model's file may be at most {limits.MAX_MODEL_BYTES // 2**20} MB.")
        yield make_printable(path.name), stream


def build_search_fields(k: int, tags: Strings, where: Conditions, distinct: str | None) -> dict[str, Any]:
    """Return the request fields of a search. A mapping in `where` is converted to condition strings."""
    if isinstance(where, Mapping):
        where = [
            format_equality_condition(
                str(column),
                values if isinstance(values, Iterable) and not isinstance(values, str) else [values],
            )
            for column, values in where.items()
        ]
    return {"k": k, "tag": to_list(tags), "where": to_list(where)} | (
        {"distinct": distinct} if distinct else {}
    )


def build_image_names_parts(image_names: Iterable[str] | None) -> list[tuple[str, tuple[str, bytes]]]:
    """Return the multipart part that restricts a request to `image_names`, or no part if it is None."""
    return (
        [] if image_names is None else [("among", ("names", "\n".join(image_names).encode(errors="replace")))]
    )


def build_names_file_parts(names_file: StrPath | None) -> list[tuple[str, tuple[str, bytes]]]:
    """Return the multipart part that contains `names_file`, or no part if it is None."""
    parts = []
    for path in to_paths(names_file or []):
        with open_binary_file(path) as file:
            parts.append(("listing", (str(path), file.read(limits.MAX_TABLE_BYTES + 1))))
    return parts


def post_images[R: BaseModel](
    api: Connection,
    response_type: type[R],
    route: str,
    inputs: Mapping[tuple[str, str], StrPath | None],
    **fields: Any,
) -> R:
    """POST `inputs` and `fields` to `route`, and return the parsed response.

    Each key of `inputs` is a (file field, text field) pair. A path is uploaded in the former, and any other value
    except None is sent in the latter.
    """
    with ExitStack() as stack:
        files = {}
        for (file_field, text_field), path_or_text in inputs.items():
            if path_or_text is not None and is_path(path_or_text):
                (path,) = to_paths(path_or_text)
                files[file_field] = (make_printable(path.name), stack.enter_context(open_binary_file(path)))
            elif path_or_text is not None:
                fields[text_field] = make_printable(str(path_or_text))
        data = {name: value for name, value in fields.items() if value is not None}
        return api.send_request(response_type, "POST", route, files=files, data=data)


def get_export_format(path: Path) -> ExportFormat:
    """Return the export format that the extension of `path` names, or raise `InputError`."""
    for format in get_args(ExportFormat):
        if path.suffix.lower() == f".{format}":
            return format
    raise InputError(f"{path}: the name must end in .csv, .parquet, .xlsx, .npz or .mat.")


def download_file(api: Connection, path: Path, route: str, selection: Selection, **params: str) -> None:
    """POST `selection` to `route`, and stream the response to `path`."""
    with api.stream("POST", route, json=selection.model_dump(), params=params) as response:
        write_file(path, response.iter_bytes())


def download_report(api: Connection, html_path: Path, selection: Selection) -> None:
    """Write the HTML report to `html_path`, and its tables to the directory `tables` beside it."""
    download_file(api, html_path, "report.html", selection)
    zipped_tables = api.send("POST", "report.zip", json=selection.model_dump())
    with zipfile.ZipFile(io.BytesIO(zipped_tables)) as archive:
        for name in archive.namelist():
            write_file(html_path.parent / "tables" / Path(name).name, [archive.read(name)])


def write_file(path: Path, chunks: Iterable[bytes]) -> None:
    """Write `chunks` to `path` atomically."""
    with translate_write_errors(path), open_atomic(path) as file:
        file.writelines(chunks)


@contextmanager
def translate_write_errors(path: Path) -> Iterator[None]:
    """Convert an `OSError` in the block to an `InputError` that names `path`."""
    try:
        yield
    except OSError as error:
        raise InputError(f"{path}: cannot be written ({error.strerror}).") from error


def create_placements_writer(path: Path) -> Callable[[list[Placement]], None]:
    """Return a function that writes placements to `path` as an export.

    The extension is validated immediately, before any image is placed.
    """
    format = get_export_format(path)

    def write_placements(placements: list[Placement]) -> None:
        import numpy as np

        page = exports.PlacementPage(
            images=[placement.image for placement in placements],
            coordinates=np.array([list(placement.coordinates.values()) for placement in placements]),
            origins=[placement.origin for placement in placements],
            radius=np.array([placement.radius for placement in placements], float),
            novelty=np.array([placement.novelty for placement in placements]),
        )
        with translate_write_errors(path), open_atomic(path) as file:
            exports.write_placements(file, format, list(placements[0].coordinates), [page])

    return write_placements
