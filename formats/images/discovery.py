"""Discovery of image files: format detection by content and extension, directory traversal, naming and batching."""

import os
import re
import stat
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

from ...core.errors import InputError
from ...core.schemas.base import Failure
from ...core.validation import normalize_image_name, normalize_name_prefix

FILE_HEADER_BYTES = 1024
"""The number of leading bytes that `detect_image_format` inspects."""

READABLE_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "GIF", "BMP", "AVIF", "HEIF")
"""Pillow's names for the formats that are decoded. MPO is a kind of JPEG."""

RAW_FORMAT = "camera RAW"

KINSPACE_PNG_TEXT = ("Software", "Kinspace")
"""The keyword and value of the text chunk that identifies a PNG rendered by Kinspace."""

# The first match wins: Canon's RAW begins as a TIFF, and an AVIF also carries HEIF's brands.
_SIGNATURES = {
    RAW_FORMAT: rb"II\*\0....CR|IIR[OS]|MMOR|IIU\0|II....HEAPCCDR|FUJIFILMCCD-RAW|FOVb|\0MRM|....ftypcrx ",
    "JPEG": rb"\xff\xd8\xff",
    "PNG": rb"\x89PNG\r\n\x1a\n",
    "WEBP": rb"RIFF....WEBP",
    "TIFF": rb"II[*+]\0|MM\0[*+]",
    "GIF": rb"GIF8[79]a",
    "BMP": rb"BM.{12}[\x0c\x28\x34\x38\x40\x6c\x7c]\0\0\0",
    "AVIF": rb"....ftyp(?:m[is]f1(?:....){1,8})?avi[fs]",
    "HEIF": rb"....ftyp(?:hei[cxms]|hev[cxms]|m[is]f1)",
    "JPEG XL": rb"\xff\x0a|\0\0\0\x0cJXL ",
    "JPEG 2000": rb"\xff\x4f\xff\x51|\0\0\0\x0cjP  ",
    "Photoshop": rb"8BPS\0",
    "SVG": rb"(?:\xef\xbb\xbf)?\s*(?:<[?!][^>]*>\s*)*<(?:!DOCTYPE )?svg\b",
}
_SIGNATURE_PATTERNS = {name: re.compile(signature, re.DOTALL) for name, signature in _SIGNATURES.items()}

_SYSTEM_NAMES = {"__macosx", "@eadir", "$recycle.bin", "system volume information", "lost+found"}

MAX_FILE_BATCH_BYTES = 64 * 2**20
_MAX_BATCH_FILES = 128


def _make_extension_set(*groups: str) -> frozenset[str]:
    return frozenset(f".{extension}" for group in groups for extension in group.split())


IMAGE_EXTENSIONS = _make_extension_set(
    "jpg jpeg jpe jfif mpo png apng webp tif tiff gif bmp dib heic heif heics heifs hif avif avifs",
    # The rest are unsupported. They count as images so that each is reported by name instead of skipped.
    "svg svgz jxl jp2 j2k psd ppm pgm pbm pnm tga exr",
    "raw dng cr2 cr3 crw nef nrw arw srf sr2 raf orf rw2 rwl pef srw x3f mrw 3fr erf kdc iiq",
)

NON_IMAGE_EXTENSIONS = _make_extension_set(
    "csv tsv txt xlsx xls ods parquet npy npz mat json jsonl xml yaml yml toml ini cfg log",
    "xmp aae thm pp3 dop sqlite safetensors onnx md5 sha256 lnk url",
    # Merely closing a database's file drops the locks that this process holds on it.
    "db db-wal db-shm db-journal lock",
    "html htm css js md rst pdf doc docx ppt pptx py ipynb r m sh",
    "zip tar gz bz2 xz 7z rar mp4 mov avi mkv webm mp3 wav",
    # Unfinished downloads and backups hold an image's bytes, but are not the user's images.
    "part crdownload tmp bak",
)


@dataclass(frozen=True)
class DiscoveryResult:
    """The result of `find_images`."""

    files: dict[str, Path]
    """Paths by image name, sorted by name."""
    skipped: int
    """The number of hidden files, Kinspace files and non-images. A skipped directory or symlink loop counts as one."""
    refused: list[Failure]
    """The files and directories that are unreadable or have an invalid name."""


def is_kinspace_png(data: bytes) -> bool:
    """Return True if `data` starts a PNG that Kinspace rendered."""
    return (
        detect_image_format(data) == "PNG"
        and b"tEXt" + "\0".join(KINSPACE_PNG_TEXT).encode() in data[:FILE_HEADER_BYTES]
    )


def detect_image_format(data: bytes) -> str | None:
    """Return the image format of `data`, which need not be in `READABLE_FORMATS`, or None if it is not an image."""
    return next(
        (name for name, pattern in _SIGNATURE_PATTERNS.items() if pattern.match(data, 0, FILE_HEADER_BYTES)),
        None,
    )


def get_extension(name: str) -> str:
    """Return the last extension of `name` in lower case with its dot, or an empty string."""
    _, dot, extension = name.rpartition("/")[2].rpartition(".")
    return dot and f".{extension.lower()}"


def find_images(paths: Iterable[Path], prefix: str = "") -> DiscoveryResult:
    """Find the images at or below `paths`, naming each by `prefix` and its path relative to the given directory."""
    path_prefix = f"{normalize_name_prefix(prefix)}/".lstrip("/")
    if any(map(_is_hidden, path_prefix.split("/"))):
        raise InputError(f'the prefix "{prefix}" names a hidden directory, whose files are skipped.')
    finder = _ImageFinder()
    for path in paths:
        if not os.path.lexists(path):
            raise InputError(f"{make_printable(str(path))}: no such file or directory.")
        if os.path.isdir(path):
            finder.add_directory(path, path_prefix)
        else:
            finder.add_file(path, path_prefix + path.name)
    failures = [Failure(image=name, cause=cause) for name, cause in sorted(finder.refused.items())]
    return DiscoveryResult(dict(sorted(finder.files.items())), finder.skipped, failures)


def walk_directory(
    root: Path,
    on_error: Callable[[str, str], None],
    may_enter: Callable[[Path], bool] = lambda directory: True,
) -> Iterator[tuple[str, Path | None]]:
    """Yield the relative name and path of every file below `root`. Call `on_error` for each unreadable directory.

    A hidden entry, a symlink loop and the object store of a Kinspace home are each yielded once, with None as the path.
    A directory whose resolved path `may_enter` rejects is not listed, and is yielded like a file.
    """
    # Each entry includes the directory's resolved ancestors. A symlink to any of them is a loop.
    stack = [(root, "", frozenset[Path]())]
    while stack:
        directory_path, prefix, ancestors = stack.pop()
        try:
            resolved_path = directory_path.resolve()
            if not may_enter(resolved_path):
                yield prefix.rstrip("/"), directory_path
                continue
            if resolved_path in ancestors or _is_in_object_store(resolved_path):
                yield prefix.rstrip("/"), None
                continue
            with os.scandir(directory_path) as scanner:
                entries = list(scanner)
        except OSError as error:
            on_error(prefix, f"the directory cannot be read: {error.strerror}.")
            continue
        ancestors = ancestors.union([resolved_path], resolved_path.parents)
        for entry in entries:
            if _is_hidden(entry.name):
                yield prefix + entry.name, None
            elif os.path.isdir(entry):
                stack.append((directory_path / entry.name, f"{prefix}{entry.name}/", ancestors))
            else:
                yield prefix + entry.name, directory_path / entry.name


def _is_image_file(path: Path) -> bool:
    with path.open("rb") as file:
        return contains_image(path.name, file)


@dataclass
class _ImageFinder:
    """The state of one call to `find_images`."""

    files: dict[str, Path] = field(default_factory=dict)
    refused: dict[str, str] = field(default_factory=dict)
    skipped: int = 0

    def add_directory(self, root: Path, prefix: str) -> None:
        def on_error(name: str, cause: str) -> None:
            self._record_failure((prefix + name).rstrip("/") or str(root), cause)

        for name, path in walk_directory(root, on_error):
            if path is None:
                self.skipped += 1
            else:
                self.add_file(path, prefix + name)

    def add_file(self, path: Path, raw_name: str) -> None:
        try:
            # Reading a pipe or a device could block indefinitely.
            if not (
                is_image_candidate(path.name) and stat.S_ISREG(path.stat().st_mode) and _is_image_file(path)
            ):
                self.skipped += 1
                return
            name = normalize_image_name(raw_name)
        except OSError as error:
            problem = (
                "the link leads to no readable file" if os.path.islink(path) else "the file cannot be read"
            )
            self._record_failure(raw_name, f"{problem}: {error.strerror}.")
        except InputError as error:
            self._record_failure(raw_name, str(error))
        else:
            self._register_image(name, path)

    def _register_image(self, name: str, path: Path) -> None:
        existing_path = self.files.setdefault(name, path)
        if existing_path is not path and not existing_path.samefile(path):
            raise InputError(
                make_printable(f'{existing_path} and {path} would both be named "{name}". ')
                + "Pass the directory that contains both, or add them one at a time, each with its own --prefix."
            )

    def _record_failure(self, name: str, cause: str) -> None:
        self.refused[make_printable(name)] = cause


def _is_in_object_store(directory: Path) -> bool:
    """Return True if `directory` is in the object store of any Kinspace home, whether or not it is the one in use."""
    return any(
        ancestor.name == "objects" and os.path.exists(ancestor.with_name("kinspace.db"))
        for ancestor in (directory, *directory.parents)
    )


def contains_image(name: str, file: BinaryIO) -> bool:
    """Return True if a candidate `file` counts as a user's image, even a corrupt one."""
    header = file.read(FILE_HEADER_BYTES)
    return (
        get_extension(name) in IMAGE_EXTENSIONS or detect_image_format(header) is not None
    ) and not is_kinspace_png(header)


def is_image_candidate(name: str) -> bool:
    """Return True if a file called `name` may be an image. With a missing or unknown extension, the content decides."""
    parts = name.split("/")
    return (
        bool(parts[-1])
        and not any(map(_is_hidden, parts))
        and get_extension(name) not in NON_IMAGE_EXTENSIONS
    )


def _is_hidden(part: str) -> bool:
    return part.startswith(".") or part.lower() in _SYSTEM_NAMES


def make_printable(text: str) -> str:
    """Escape the surrogates in `text`. A path's bytes need not be UTF-8, but messages must be."""
    return text.encode(errors="backslashreplace").decode()


def batch_files[File](files: Iterable[File], get_size: Callable[[File], int]) -> Iterator[list[File]]:
    """Yield `files` in batches of a count and total size that suit one request or one transaction."""
    batch, batch_bytes = [], 0
    for file in files:
        batch.append(file)
        batch_bytes += get_size(file)
        if len(batch) == _MAX_BATCH_FILES or batch_bytes >= MAX_FILE_BATCH_BYTES:
            yield batch
            batch, batch_bytes = [], 0
    if batch:
        yield batch
