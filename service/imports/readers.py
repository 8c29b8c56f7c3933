"""Parsing of a request's uploaded tables, and resolution of the image names that a user selects."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from sqlalchemy.orm import Session

from ...core import limits
from ...core.errors import InputError, LimitError
from ...core.schemas.imports import ImportKind, ImportOptions, RatingOptions
from ...core.validation import normalize_image_name
from ...db.images import get_images_by_name
from ...db.images import read_image_names as list_image_names
from ...db.models import get_collection
from ...db.tables import Collection
from ...formats.coordinates import Coordinates, read_coordinates
from ...formats.image_names import NameIndex, NamesFile, RawNamesFile
from ...formats.judgments.answers import read_answers
from ...formats.judgments.ratings import Ratings, read_ratings
from ...formats.judgments.types import Answers
from ...formats.tables.cells import quote_cell
from ..context import AppContext, Upload

_RATING_OPTIONS = {"columns", "where", "first_index", "names"}
_OPTIONS_BY_KIND = {
    "coords": {"measure", "names"},
    "answers": _RATING_OPTIONS | {"order", "choice"},
    "similarities": _RATING_OPTIONS,
    "distances": _RATING_OPTIONS,
}


@dataclass(frozen=True)
class JudgmentTables:
    """The judgment files of one request, with their kind and parsing options."""

    kind: ImportKind
    files: Sequence[Upload]
    options: ImportOptions
    names_file: Upload | None
    """The file that lists the image names, if the tables refer to images by index or row."""

    def read(self, name_index: NameIndex) -> list[Coordinates | Answers | Ratings]:
        """Parse each file, resolving names with `name_index`. Raise InputError for an option that `kind` lacks."""
        option_names = {
            *self.options.model_dump(exclude_defaults=True),
            *(["names"] if self.names_file else []),
        }
        if invalid_options := sorted(option_names - _OPTIONS_BY_KIND[self.kind]):
            raise InputError(
                f"the option {invalid_options[0].replace('_', '-')} does not apply to {self.kind}."
            )
        return [self._read_file(file, name_index) for file in self.files]

    def _read_file(self, file: Upload, name_index: NameIndex) -> Coordinates | Answers | Ratings:
        data, names_content = read_table_bytes(file), read_names_file(self.names_file)
        if self.kind == "coords":
            return read_coordinates(file.name, data, name_index, names_content)
        if self.kind == "answers":
            return read_answers(file.name, data, name_index, self.options, names_content)
        options = RatingOptions(**self.options.model_dump(exclude_defaults=True))
        return read_ratings(file.name, data, name_index, self.kind == "similarities", options, names_content)


class ImageSubset:
    """The images that `names` or `names_file` selects, or all images if both are None.

    Names are resolved as in an imported table.
    """

    def __init__(self, names: Sequence[str] | None, names_file: Upload | None) -> None:
        if names is not None and names_file is not None:
            raise InputError("give either the images or a names file, not both.")
        self._names = None if names is None else [name.removesuffix("\r") for name in names if name.strip()]
        self._names_content = read_names_file(names_file)
        if self._names == []:
            raise InputError("no image is chosen.")

    def estimate_size(self, total_count: int) -> int:
        """Return the number of names, `total_count` if all images are selected, or 0 for an unparsed names file."""
        return 0 if self._names_content else len(self._names) if self._names else total_count

    def resolve_images(self, session: Session, collection: Collection) -> list[str] | None:
        """Return the stored names of the selected images, or None if all images are selected."""
        # Exact names need no NameIndex, which is slow to build for a large collection.
        if self._names and all(name.isprintable() for name in self._names):
            exact_matches = get_images_by_name(session, collection.id, self._names)
            if len(exact_matches) == len(self._names):
                return self._names
        if self._names or self._names_content:
            return self._resolve_names(NameIndex(list_image_names(session, collection.id)))
        return None

    def resolve_anchors(self, anchor_names: Sequence[str], model_number: int) -> list[str]:
        """Return the selected names from `anchor_names`, or all of them, sorted, if there is no selection."""
        if not (self._names or self._names_content):
            return sorted(anchor_names)
        try:
            return self._resolve_names(NameIndex(anchor_names))
        except InputError as error:
            raise InputError(f"among the anchors of model {model_number}: {error}") from error

    def _resolve_names(self, name_index: NameIndex) -> list[str]:
        if self._names_content:
            return NamesFile(*self._names_content, name_index).resolve_all_names()
        names = [name_index.resolve(name) for name in self._names or ()]
        if duplicate_names := [name for name, count in Counter(names).items() if count > 1]:
            raise InputError(f"{quote_cell(duplicate_names[0])} is chosen more than once.")
        return names


def build_name_index(
    context: AppContext, collection_name: str, image_names: Sequence[str] | None
) -> NameIndex:
    """Return an index of `image_names` (the images of a run), or of all the collection's images if it is None."""
    with context.database.begin_read() as session:
        collection = get_collection(session, collection_name)
        return NameIndex(
            list_image_names(session, collection.id)
            if image_names is None
            else map(normalize_image_name, image_names)
        )


def read_names_file(file: Upload | None) -> RawNamesFile | None:
    """Return the name and content of a names file, or None if `file` is None."""
    return file and (file.name, read_table_bytes(file))


def read_table_bytes(file: Upload) -> bytes:
    """Return the content of `file`. Raise a LimitError that names it if it exceeds `limits.TABLE_BYTES`."""
    try:
        return file.read(limits.MAX_TABLE_BYTES)
    except LimitError as error:
        raise LimitError(f"{file.name}: {error}") from error
