"""Tokenization of the cells of a judgments table, and encoding of the images that the tokens refer to.

A token is a name, a number or a label, and a cell may list several. It refers to an image by name or by its index in a
names file.
"""

import html
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from ...core import limits
from ...core.arrays import Indices, Matrix
from ...core.errors import InputError, LimitError
from ..image_names import NameIndex, NamesFile, RawNamesFile
from ..tables.cells import (
    check_table_size,
    has_image_extension,
    is_numeric_cell,
    parse_integer_cell,
    quote_cell,
)
from ..tables.table import MISSING_CELL_VALUES, Table
from ..tables.text import parse_list_cell

NULL_VALUES = {*MISSING_CELL_VALUES, "null", "none", "undefined", "{}"}
"""The values that programs write for an empty cell. MTurk writes "{}"."""

_IMAGE_TAG_PATTERN = re.compile(
    r"""<img\b[^<>]*?\ssrc\s*=\s*(?:"([^"]*)"|'([^']*)'|([^\s>]+))""", re.IGNORECASE
)
_DECIMAL_COMMA_INTEGER_PATTERN = re.compile(r"(?:-?\d+,0)?")


@dataclass(frozen=True)
class TokenMatrix:
    """The dictionary-encoded tokens in some columns of `table`."""

    table: Table
    vocabulary: list[str]
    """The distinct tokens."""
    codes: Matrix
    """(n_rows, n_positions): an index into `vocabulary`, or -1 for a blank."""

    def map_tokens(self, convert: Callable[[str], int]) -> Matrix:
        """Return the result of `convert` for each token, or -1 for a blank, in the shape of `codes`.

        An InputError from `convert` is reported at the line where the token first occurs.
        """
        numbers = np.full(len(self.vocabulary) + 1, -1, np.int32)
        # Convert in file order, so that the first error is reported and no later error message is computed.
        for code in pd.unique(self.codes[self.codes >= 0]).tolist():
            try:
                numbers[code] = convert(self.vocabulary[code])
            except InputError as error:
                raise self.table.make_row_error(
                    int((self.codes == code).any(axis=1).argmax()), str(error)
                ) from error
        return numbers[self.codes]


class ImageEncoder:
    """An encoder that assigns consecutive integer codes to images in the order of their first occurrence."""

    def __init__(self, images: NameIndex, names_file: RawNamesFile | None, first_index: int | None) -> None:
        self.images = images
        self.names_file = NamesFile(*names_file, images) if names_file else None
        self._first_index = first_index
        self._codes: dict[str, int] = {}

    def infer_first_index(self, file: str, tokens: Iterable[str]) -> None:
        """Infer from `tokens` whether indices into the names file start at 0 or 1, unless the user specified it.

        They start at 0 if a token is 0, and at 1 if a token equals the number of names. Any other indices are
        ambiguous, and raise InputError.
        """
        if self.names_file is None or self._first_index is not None:
            return
        numbers = {parse_integer_cell(token) for token in tokens} - {None}
        if 0 in numbers or len(self.names_file) in numbers:
            self._first_index = int(0 not in numbers)
        elif numbers:
            cause = f"the first name in {self.names_file.file} may be number 0 or number 1."
            raise InputError(f"{file}: {cause} Give --first-index 0 or --first-index 1.")

    def encode_tokens(self, tokens: TokenMatrix) -> Matrix:
        """Return the image code of each of `tokens`, or -1 for a blank."""
        return tokens.map_tokens(self.encode_token)

    def encode_token(self, token: str) -> int:
        """Return the code of the image that `token` refers to, or -1 for a null value."""
        if token.casefold() in NULL_VALUES and not self.images.find(token):
            return -1
        return self._codes.setdefault(self._resolve_token(token), len(self._codes))

    def encode_names_file(self) -> list[int]:
        """Return the codes of all images in the names file, in its order."""
        names = self.names_file.resolve_all_names() if self.names_file else []
        return [self._codes.setdefault(name, len(self._codes)) for name in names]

    def get_image_name(self, code: int) -> str:
        """Return the name of the image that has `code`."""
        return list(self._codes)[code]

    def reindex_by_name(self, codes: Matrix) -> tuple[list[str], Matrix]:
        """Return the sorted names of the images in `codes`, and `codes` converted to indices into those names."""
        names = list(self._codes)
        used_codes = sorted(np.unique(codes).tolist(), key=names.__getitem__)
        indices = np.zeros(len(names), np.int32)
        indices[used_codes] = np.arange(len(used_codes))
        return [names[code] for code in used_codes], indices[codes]

    def _resolve_token(self, token: str) -> str:
        index = parse_integer_cell(token)
        if token.startswith("<") and not self.images.find(token):
            raise InputError("the HTML shows no image. Leave out such rows with --where COLUMN=VALUE.")
        if index is None:
            return self.images.resolve(token)
        if self.names_file is None:
            try:
                return self.images.resolve(token)
            except InputError as error:
                raise InputError(
                    f"{error} If the numbers are indices into a list, give it with --names FILE."
                ) from error
        first_index = self._first_index or 0
        if not 0 <= index - first_index < len(self.names_file):
            valid_range = f"{first_index} to {first_index + len(self.names_file) - 1}"
            raise InputError(
                f"{quote_cell(token)} is not among the numbers of the names in {self.names_file.file}, {valid_range}."
            )
        return self.names_file.resolve_name(index - first_index)


def tokenize_columns(table: Table, columns: Sequence[int], images: NameIndex) -> TokenMatrix:
    """Split the cells of `columns` into tokens. Raise LimitError if a row has too many for one screen."""
    vocabulary: dict[str, int] = {}
    blocks = [np.empty((len(table.lines), 0), np.int32)]
    for column in columns:
        cell_indices, cells = factorize_cells(table.columns[column])
        if table.separator == ";" and all(map(_DECIMAL_COMMA_INTEGER_PATTERN.fullmatch, cells)):
            cells = [cell.removesuffix(",0") for cell in cells]
        token_lists = [_tokenize_cell(cell, images) for cell in cells]
        longest = max(range(len(token_lists)), key=lambda cell: len(token_lists[cell]))
        width = max(1, len(token_lists[longest]))
        total_width = width + sum(block.shape[1] for block in blocks)
        if total_width > limits.MAX_SCREEN_IMAGES:
            cause = f"the screen is past the limit of {limits.MAX_SCREEN_IMAGES} images."
            raise LimitError(str(table.make_row_error(int(np.argmax(cell_indices == longest)), cause)))
        check_table_size(table.file, row_count=len(table.lines), column_count=total_width)
        codes = np.full((len(cells), width), -1, np.int32)
        for cell, parts in enumerate(token_lists):
            codes[cell, : len(parts)] = [
                vocabulary.setdefault(part, len(vocabulary)) if part else -1 for part in parts
            ]
        blocks.append(codes[cell_indices])
    return TokenMatrix(table, list(vocabulary), np.hstack(blocks))


def _tokenize_cell(cell: str, images: NameIndex) -> list[str]:
    if (items := parse_list_cell(cell)) is not None:
        return [token for item in items for token in _extract_image_sources(item) or [item]]
    if cell[:1] + cell[-1:] == "[]":
        cell = cell if images.find(cell) else cell[1:-1].strip()
    if (sources := _extract_image_sources(cell)) or cell.startswith("<"):
        return sources or [cell]
    for separator in "|;,":
        if separator in cell:
            # A list of paths would match its last image by suffix, as if it were one long path.
            name = images.find(cell)
            is_single_name = name and (separator in name or (cell.count("://") == 1 and separator != "|"))
            return [cell] if is_single_name else [part.strip() for part in cell.split(separator)]
    parts = cell.split()
    is_space_separated = all(map(has_image_extension, parts)) or (
        all(map(is_numeric_cell, parts)) and not images.find(cell)
    )
    return parts if is_space_separated else [cell]


def _extract_image_sources(cell: str) -> list[str]:
    """Return the `src` attribute of each HTML image tag in `cell`."""
    return [html.unescape("".join(source)) for source in _IMAGE_TAG_PATTERN.findall(cell)]


def factorize_cells(cells: Sequence[str]) -> tuple[Indices, list[str]]:
    """Return each cell's index into the distinct cells, and the distinct cells."""
    codes, unique_cells = pd.factorize(np.array(list(cells), object))
    return codes, unique_cells.tolist()
