"""Resolution of the names in a table to image names, and names files, which list images in order."""

import re
import unicodedata
from bisect import bisect
from collections.abc import Iterable, Iterator
from difflib import get_close_matches
from functools import cached_property
from urllib.parse import unquote

from ..core import limits
from ..core.errors import InputError, build_line_error, format_list
from .tables.arrays import arrange_variables, read_variables
from .tables.cells import (
    has_image_extension,
    is_index_sequence,
    normalize_heading,
    quote_cell,
    unescape_formula,
)
from .tables.table import read_rows, read_table
from .tables.text import NAME_HEADINGS, is_comment

_URL_PATTERN = re.compile(r"(?:https?|file)://([^?#]*)", re.IGNORECASE)
_LEADING_ZEROS_PATTERN = re.compile(r"(?<!\d)0+(?=\d)")
_MAX_LISTED_MATCHES = 5
_MAX_SUGGESTION_CANDIDATES = 2000

RawNamesFile = tuple[str, bytes]
"""The file name and content of a names file, before parsing."""

_NAMES_FILE_HEADINGS = {*map(normalize_heading, NAME_HEADINGS), "names", "uniqueid", "x", "0"}


class _NameMultimap:
    """A multimap from keys to names. Only shared keys get a list: a million lists would slow garbage collection."""

    def __init__(self) -> None:
        self._first: dict[str, str] = {}
        self._others: dict[str, list[str]] = {}

    def add(self, key: str, name: str) -> None:
        if self._first.setdefault(key, name) is not name:
            self._others.setdefault(key, []).append(name)

    def get(self, key: str) -> list[str]:
        return [self._first[key], *self._others.get(key, ())] if key in self._first else []


class NameIndex:
    """An index of the image names that a table may refer to. Indexes for inexact matches are built on first use."""

    def __init__(self, names: Iterable[str]) -> None:
        # Unlike a set, a dict keeps the order in memory, which makes a pass over it much quicker.
        self._names = dict.fromkeys(names)
        self._indexes: dict[int, _NameMultimap] = {}

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def resolve(self, text: str) -> str:
        """Return the one image name that `text` matches.

        Raise InputError, without a file name or line number, if it matches none or several.
        """
        matches = self._find_candidates(text)
        if len(matches) == 1:
            return matches[0]
        text = unicodedata.normalize("NFC", text)
        if not matches:
            raise InputError(
                self._format_unknown_name_error(text, _normalize_path(text))
                if text.strip()
                else "the image's name is blank."
            )
        match_list = format_list([quote_cell(name) for name in sorted(matches)], _MAX_LISTED_MATCHES)
        raise InputError(f"{quote_cell(text)} fits several images: {match_list}. Write the name in full.")

    def find(self, text: str) -> str | None:
        """Return the one image name that `text` matches, or None. Unlike `resolve`, compute no suggestion."""
        matches = self._find_candidates(text)
        return matches[0] if len(matches) == 1 else None

    def _find_candidates(self, text: str) -> list[str]:
        if text in self._names:
            return [text]
        text = unicodedata.normalize("NFC", text)
        path = _normalize_path(text)
        for name in (text, unescape_formula(text), path):
            if name in self._names:
                return [name]
        matches = (self._match_path(path) or self._match_path(text)) if path else []
        return [] if len(matches) == 1 and self._is_in_other_directory(path, matches[0]) else matches

    def _match_path(self, path: str) -> list[str]:
        """Return the names that match all of `path`, or else those that are a suffix of it or have it as a suffix."""
        parts = _fold_name(path).split("/")
        key = "/".join(parts)
        full_matches = self._get_suffix_index(0).get(key)
        if same_case := [name for name in full_matches if _has_same_case(path, name)]:
            return same_case
        suffix_matches = self._get_suffix_index(len(parts)).get(key) if len(parts) < self._max_depth else []
        for depth in range(1, min(len(parts), self._max_depth + 1)):
            suffix_matches += self._get_suffix_index(0).get("/".join(parts[-depth:]))
        same_case = [name for name in suffix_matches if _has_same_case(path, name)]
        return full_matches + same_case or suffix_matches

    def _get_suffix_index(self, depth: int) -> _NameMultimap:
        """Return names by their last `depth` path components (0 for all), case-folded, with and without extension."""
        if depth not in self._indexes:
            index = _NameMultimap()
            for name in self._names:
                parts = _fold_name(name).split("/")
                if len(parts) > depth:
                    key = "/".join(parts[-depth:])
                    index.add(key, name)
                    # "a.jpg.png" is not "a.jpg".
                    if (stem := _strip_image_extension(key)) != key and not has_image_extension(stem):
                        index.add(stem, name)
            self._indexes[depth] = index
        return self._indexes[depth]

    def _is_in_other_directory(self, path: str, name: str) -> bool:
        """Return True if `path` is in another image directory than `name`: "dogs/1.jpg" then does not match "1.jpg"."""
        directories = _fold_name(path).split("/")[:-1]
        starts = range(max(0, len(directories) - self._max_depth), len(directories) - name.count("/"))
        return any("/".join(directories[start:]) in self._directories for start in starts)

    @cached_property
    def _max_depth(self) -> int:
        return max((name.count("/") + 1 for name in self._names), default=0)

    @cached_property
    def _directories(self) -> set[str]:
        return {_fold_name(name).rpartition("/")[0] for name in self._names}

    @cached_property
    def _sorted_names(self) -> list[str]:
        return sorted(self._names)

    def _format_unknown_name_error(self, text: str, path: str) -> str:
        """Return the error message for an unknown name, with the closest image name as a suggestion."""
        # Fuzzy matching is slow, so in a large collection only the lexicographic neighbours are compared.
        start = max(
            0,
            min(
                bisect(self._sorted_names, path) - _MAX_SUGGESTION_CANDIDATES // 2,
                len(self._sorted_names) - _MAX_SUGGESTION_CANDIDATES,
            ),
        )
        names = {
            _fold_name(_strip_image_extension(name)): name
            for name in reversed(self._sorted_names[start : start + _MAX_SUGGESTION_CANDIDATES])
        }
        for query in (path, path.rpartition("/")[2]):
            stem = _fold_name(_strip_image_extension(query[: limits.MAX_NAME_BYTES]))
            # Prefer a difference in zero padding: for "granite_7", suggest "granite_07", not "granite_17".
            zero_padded_matches = [
                other
                for other in names
                if _LEADING_ZEROS_PATTERN.sub("", other) == _LEADING_ZEROS_PATTERN.sub("", stem)
            ]
            for closest in zero_padded_matches or get_close_matches(stem, names, n=1):
                return f"no image is named {quote_cell(text)}. The closest is {quote_cell(names[closest])}."
        example = (
            f" Their names look like {quote_cell(self._sorted_names[0])}."
            if names
            else " There are no images."
        )
        return f"no image is named {quote_cell(text)}.{example}"


def _normalize_path(text: str) -> str:
    """Convert a Windows path, a URL or a path with "./" to components separated by single forward slashes."""
    path = unescape_formula(text.strip())
    if url := _URL_PATTERN.match(path):
        path = unicodedata.normalize("NFC", unquote(url[1]))
    return "/".join(part for part in path.replace("\\", "/").split("/") if part not in ("", "."))


def _fold_name(name: str) -> str:
    """Case-fold `name` and normalize its whitespace: macOS and web pages write no-break spaces."""
    return " ".join(name.casefold().split())


def _strip_image_extension(name: str) -> str:
    return name.rpartition(".")[0] if has_image_extension(name) else name


def _has_same_case(path: str, name: str) -> bool:
    """Return True if `path` and `name`, which match case-insensitively, also match case-sensitively."""
    comparable_name = name if has_image_extension(path) else _strip_image_extension(name)
    return path.endswith(comparable_name) or comparable_name.endswith(path)


class NamesFile:
    """A file that lists images in order, so that a table can refer to them by index.

    Only the first name and the names that are used must resolve to images.
    """

    def __init__(self, file: str, data: bytes, images: NameIndex) -> None:
        self.file, self._images = file, images
        self._names = _parse_names_file(file, data, images)
        if (
            self._names
            and normalize_heading(first := self._names[0][1]) in _NAMES_FILE_HEADINGS
            and not images.find(first)
        ):
            del self._names[0]
        if not self._names:
            raise InputError(f"{file}: the file holds no names. Write one on each line.")
        # Validate the first name: a title parsed as a name would shift every index by one.
        self.resolve_name(0)

    def __len__(self) -> int:
        return len(self._names)

    def resolve_name(self, index: int) -> str:
        """Return the image name at the zero-based `index`, or raise InputError with its line number."""
        line, name = self._names[index]
        try:
            return self._images.resolve(name)
        except InputError as error:
            raise build_line_error(self.file, line, str(error)) from error

    def resolve_all_names(self) -> list[str]:
        """Return all image names in order. Raise InputError if one is unknown or repeated."""
        lines_by_name: dict[str, int] = {}
        for index, (line, _) in enumerate(self._names):
            name = self.resolve_name(index)
            if name in lines_by_name:
                raise build_line_error(
                    self.file,
                    line,
                    f"{quote_cell(name)} is repeated: it is also on line {lines_by_name[name]}.",
                )
            lines_by_name[name] = line
        return list(lines_by_name)


def get_embedded_names_file(file: str, data: bytes) -> RawNamesFile | None:
    """Return the file as its own names file if it is an archive that stores names with its numbers, or else None."""
    return (file, data) if _read_stored_names(file, data) else None


def _read_stored_names(file: str, data: bytes) -> list[str] | None:
    variables = read_variables(file, data)
    return arrange_variables(file, variables).names if variables else None


def _parse_names_file(file: str, data: bytes, images: NameIndex) -> list[tuple[int, str]]:
    """Return the line number and text of each name in a names file."""
    if names := _read_stored_names(file, data):
        return list(enumerate(names, 1))
    kind, separator, all_rows = read_rows(file, data)
    rows = [row for row in all_rows if not is_comment(row) or images.find(row.cells[0])]
    if len(rows) == 1:
        return [(rows[0].line, cell) for cell in rows[0].cells if cell]
    if kind == "text" and rows:
        # In a plain list, a name may hold spaces and commas.
        lines = [line.decode("utf-8-sig").strip() for line in data.splitlines()]
        if any(row.filled_count == 1 for row in rows[1:][len(rows) // 2 :]) or separator in (
            images.find(lines[rows[-1].line - 1]) or ""
        ):
            return [
                (row.line, lines[row.line - 1] if row.filled_count > 1 else "".join(row.cells))
                for row in rows
            ]
    if all(row.filled_count == 1 for row in rows):
        return [(row.line, "".join(row.cells)) for row in rows]

    table = read_table(file, data, NAME_HEADINGS, is_name=images.find)
    name_columns = [
        index
        for index, cells in enumerate(table.columns)
        if not is_index_sequence(cells) and images.find(cells[0])
    ]
    name_columns = name_columns or table.find_columns(*NAME_HEADINGS)
    if not name_columns:
        raise table.make_row_error(0, "no column holds the names of images. Write one name on each line.")
    column = next(
        (index for index in table.find_columns(*NAME_HEADINGS) if index in name_columns), name_columns[0]
    )
    for cells in table.columns[:column]:
        if not is_index_sequence(cells) and is_index_sequence(
            sorted(cells, key=lambda cell: (len(cell), cell))
        ):
            raise table.make_row_error(
                0, "the rows are numbered, but not in order. Sort them by their numbers."
            )
    return list(zip(table.lines, table.columns[column], strict=True))
