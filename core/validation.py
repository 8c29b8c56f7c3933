"""Validation and normalization of paths and of the names of images, collections, tags and imported features."""

import os
import re
import unicodedata
from pathlib import PureWindowsPath
from typing import Literal

from . import limits
from .errors import InputError, LimitError

DEFAULT_COLLECTION = "default"
DEFAULT_VECTOR_SET = "imported"

ExportContent = Literal["placements", "held-out", "predicted", "distances"]


def normalize_image_name(text: str) -> str:
    """Validate an image name and return its stored form: a relative path with `/`, in Unicode NFC."""
    name = unicodedata.normalize("NFC", text)
    if any(unicodedata.category(character) in ("Cc", "Cs") for character in name):
        raise InputError(f"the name {name!a} contains a control character, or bytes that are not UTF-8.")
    if len(name.encode()) > limits.MAX_NAME_BYTES:
        raise LimitError(f'the name "{name[:40]}…" is longer than {limits.MAX_NAME_BYTES} bytes.')
    if any(part in ("", ".", "..") for part in name.split("/")):
        raise InputError(f'"{name}" is not a name for an image. Use a relative path, as in "shoes/01.jpg".')
    return name


def normalize_name_prefix(text: str) -> str:
    """Return the validated directory prefix for image names, without outer slashes. It may be empty."""
    return text.strip("/") and normalize_image_name(text.strip("/"))


def normalize_collection_name(text: str) -> str:
    """Validate the name of a collection and return it in Unicode NFC."""
    return _normalize_identifier(text, "a collection")


def normalize_vector_set_name(text: str) -> str:
    """Validate the name of a set of imported features and return it in Unicode NFC."""
    return _normalize_identifier(text, "imported features")


def _normalize_identifier(text: str, subject: str) -> str:
    name = unicodedata.normalize("NFC", text)
    if not re.fullmatch(r"\w[\w.-]{0,63}", name):
        raise InputError(f'{text!r} is not a name for {subject}. Use up to 64 letters, digits, "_.-".')
    return name


def normalize_tag(tag: str) -> str:
    """Return the key by which tags are compared. Spellings that differ only in case and spacing share one."""
    return " ".join(unicodedata.normalize("NFKC", tag).casefold().split())


def is_path(image: str | os.PathLike[str]) -> bool:
    """Return True if `image` is a file system path, and False if it is the name of a stored image."""
    if not isinstance(image, str):
        return True
    return os.path.exists(image) or os.path.isabs(image) or image.startswith(("./", "../", "~/"))


def is_contained_path(path: str) -> bool:
    """Return True if `path` cannot lead outside the directory that it is resolved against."""
    # Windows path rules treat both kinds of slash as separators.
    parsed = PureWindowsPath(path)
    return not (parsed.anchor or ".." in parsed.parts or path.startswith("~"))
