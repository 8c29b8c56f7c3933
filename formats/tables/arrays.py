"""Reading of NumPy (npy, npz) and MATLAB files as named arrays and as tables, and writing of MATLAB files."""

import dataclasses
import io
import re
import struct
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from math import prod
from typing import Any, BinaryIO

import numpy as np

from ...core.arrays import Matrix, Tensor, Vector
from ...core.errors import InputError
from .cells import check_table_size, iter_zip_members, list_zip_members, normalize_heading, quote_cell
from .text import NAME_HEADINGS

NPY_SIGNATURE = b"\x93NUMPY"

_MATLAB_HEADER_BYTES = 128
_MATRIX_TYPE, _COMPRESSED_TYPE = 14, 15
_PRIMITIVE_TYPES = {1, 2, 3, 4, 5, 6, 7, 9, 12, 13, 16, 17, 18}
_CELL_CLASS, _STRUCT_CLASS, _CHAR_CLASS, _SPARSE_CLASS = 1, 2, 4, 5
_OBJECT_CLASSES = (3, 16, 17, 18)
_COMPLEX_FLAG = 0x800
_MAX_NESTING_DEPTH = 16
_CHUNK_BYTES = 2**14
_OBJECT_ERROR_MESSAGE = (
    "it holds a table, string, categorical or other object, which only MATLAB can read. "
    "Convert it with cellstr or table2struct, or use writetable."
)

MATLAB_HEADER_PATTERN = re.compile(rb"(?s)MATLAB .{117}(?:\0[\1\2]IM|[\1\2]\0MI)")

# MATLAB has no vectors, so only its name can show that a single row or column is a matrix.
_MATRIX_VARIABLES = ("coordinates", "features")

NUMERIC_DTYPE_KINDS, _TEXT_DTYPE_KINDS = "biuf", "USO"

_IMAGE_NAME_KEYS = [normalize_heading(heading).removesuffix("s") for heading in NAME_HEADINGS]
_COLUMN_NAME_KEYS = (
    *("dimension", "dim", "dimensionname", "column", "columnname", "colname"),
    *("heading", "header", "variablename", "featurename", "tagname"),
)
_MAX_LISTED_VARIABLES = 8


@dataclass(frozen=True)
class ArrayTable:
    """The arrays of a file as a table: a matrix, column vectors or both, with the same number of rows."""

    matrix: Matrix | None = None
    matrix_name: str = ""
    """The variable name of `matrix`."""
    headings: list[str] | None = None
    """The headings of the matrix's columns."""
    vectors: dict[str, Vector] = dataclasses.field(default_factory=dict)
    names: list[str] | None = None
    """The image names in order: those of the rows, or those that the indices in the table refer to."""

    def to_text_columns(self, file: str) -> tuple[list[str] | None, list[list[str]]]:
        """Return the header, if there is one, and the columns as text."""
        row_count, width = (
            (len(next(iter(self.vectors.values()))), 0) if self.matrix is None else self.matrix.shape
        )
        check_table_size(file, row_count=row_count, column_count=width + len(self.vectors))
        header = self.headings
        if self.vectors:
            default_headings = [f"{self.matrix_name}{number}" for number in range(1, width + 1)]
            header = [*(header or default_headings), *self.vectors]
        matrix_columns = () if self.matrix is None else self.matrix.T
        return header, list(map(_convert_to_strings, [*matrix_columns, *self.vectors.values()]))


class MatlabValidator:
    """A validator of a MATLAB file's structure and sizes, to run before SciPy reads the file.

    SciPy allocates whatever a header claims, and an invalid type code crashes the process. The layout is that of
    MathWorks' "MAT-File Format", level 5.
    """

    def __init__(self, file: str, little_endian: bool) -> None:
        self._file, self._order = file, "<" if little_endian else ">"
        self._decompressed_bytes = self._part_count = self._value_count = 0

    def check(self, data: bytes) -> None:
        """Validate every variable in `data`.

        A damaged file raises ValueError or an error of struct or zlib. An unsupported or oversized one raises
        InputError or LimitError.
        """
        for code, body in self._iter_elements(memoryview(data)[_MATLAB_HEADER_BYTES:]):
            elements = (
                self._iter_elements(self._decompress(body))
                if code == _COMPRESSED_TYPE
                else iter([(code, body)])
            )
            self._check_matrix(*next(elements), 0)

    def _decompress(self, body: memoryview) -> memoryview:
        stream, content = zlib.decompressobj(), bytearray()
        for start in range(0, len(body), _CHUNK_BYTES):
            content += stream.decompress(body[start : start + _CHUNK_BYTES])
            declared_bytes = struct.unpack_from(f"{self._order}I", content, 4)[0] if len(content) >= 8 else 0
            check_table_size(
                self._file, byte_count=self._decompressed_bytes + max(declared_bytes, len(content))
            )
        self._decompressed_bytes += len(content)
        return memoryview(content)

    def _iter_elements(self, data: memoryview) -> Iterator[tuple[int, memoryview]]:
        """Yield the type code and the content of each data element in `data`."""
        offset = 0
        while offset < len(data):
            code, size = struct.unpack_from(f"{self._order}II", data, offset)
            if code >> 16:
                _require_well_formed(code >> 16 <= 4 and code & 0xFFFF in _PRIMITIVE_TYPES)
                yield code & 0xFFFF, data[offset + 4 : offset + 4 + (code >> 16)]
                offset += 8
            else:
                _require_well_formed(offset + 8 + size <= len(data))
                yield code, data[offset + 8 : offset + 8 + size]
                offset += 8 + size + (0 if code == _COMPRESSED_TYPE else -size % 8)

    def _check_matrix(self, code: int, body: memoryview, depth: int) -> None:
        _require_well_formed(code == _MATRIX_TYPE and depth <= _MAX_NESTING_DEPTH)
        if not body:
            return
        parts = self._iter_elements(body)

        def read_primitive() -> memoryview:
            code, content = next(parts)
            _require_well_formed(code in _PRIMITIVE_TYPES)
            return content

        flags, _ = struct.unpack(f"{self._order}II", read_primitive())
        if (array_class := flags & 0xFF) in _OBJECT_CLASSES:
            raise InputError(f"{self._file}: {_OBJECT_ERROR_MESSAGE}")
        shape = [side for (side,) in struct.iter_unpack(f"{self._order}I", read_primitive()[:256])]
        read_primitive()
        count = prod(shape)
        if array_class in (_CELL_CLASS, _STRUCT_CLASS):
            if array_class == _STRUCT_CLASS:
                (length,) = struct.unpack(f"{self._order}I", read_primitive())
                count *= len(read_primitive()) // length
            # Each part becomes an array of its own, which costs as much as a row of text.
            self._part_count += max(count, prod(shape))
            check_table_size(self._file, row_count=self._part_count)
            for _ in range(count):
                self._check_matrix(*next(parts), depth + 1)
        else:
            self._value_count += count
            check_table_size(self._file, byte_count=4 * self._value_count)
            for _ in range(
                (3 if array_class == _SPARSE_CLASS else 1)
                + bool(flags & _COMPLEX_FLAG and array_class != _CHAR_CLASS)
            ):
                read_primitive()
        _require_well_formed(not list(islice(parts, 1)))


def _require_well_formed(condition: bool) -> None:
    if not condition:
        raise ValueError("a data element of the MATLAB file does not match its header")


def read_variables(file: str, data: bytes) -> dict[str, Tensor] | None:
    """Return the arrays of a NumPy or MATLAB file by name, or None for any other file. An npy file's name is empty."""
    check_table_size(file, byte_count=len(data))
    if data.startswith(NPY_SIGNATURE):
        return _expand_record_array({"": read_npy(file, data)})
    if MATLAB_HEADER_PATTERN.match(data):
        return read_matlab(file, data)
    return _expand_record_array(read_npz(file, data)) if is_npz(data) else None


def _expand_record_array(arrays: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return the fields of a file's only array if it is a record array, as from `np.genfromtxt`, or else `arrays`."""
    array, *others = arrays.values()
    return arrays if others or not array.dtype.names else {name: array[name] for name in array.dtype.names}


def is_npz(data: bytes) -> bool:
    """Return True if `data` is a zip file that contains an npy file."""
    return any(name.endswith(".npy") for name in list_zip_members(data))


def read_npy(file: str, data: bytes) -> Tensor:
    """Return the array in an npy file. Raise InputError if it is damaged or contains pickled objects."""
    try:
        return np.lib.format.read_array(io.BytesIO(data), allow_pickle=False)
    except Exception as error:  # A damaged header reaches Python's tokenizer, or requests unbounded memory.
        cause = "the array is truncated or damaged, or holds Python objects."
        raise InputError(
            f"{file}: {cause} Save numbers, or strings as np.array(names, dtype=str)."
        ) from error


def read_npz(file: str, data: bytes) -> dict[str, Tensor]:
    """Return the arrays in an npz archive by name."""
    try:
        return {
            name.removesuffix(".npy"): read_npy(file, content)
            for name, content in iter_zip_members(file, data)
            if name.endswith(".npy")
        }
    except InputError:
        raise
    except Exception as error:  # zipfile and zlib share no base class.
        raise InputError(f"{file}: the archive is damaged. Write it again.") from error


def read_matlab(file: str, data: bytes) -> dict[str, Tensor]:
    """Return the variables of a MATLAB file as arrays of numbers or strings.

    A struct becomes one array per field, a cell array becomes an array of strings, and a single row or column becomes a
    vector.
    """
    from scipy.io import loadmat

    if b"\2" in data[124:126]:
        raise InputError(f"{file}: it is a MATLAB v7.3 file. Save it again with save(FILE, ..., '-v7').")
    little_endian = data[126:128] == b"IM"
    try:
        MatlabValidator(file, little_endian).check(data)
        variables = loadmat(io.BytesIO(data), uint16_codec="utf-16-le" if little_endian else "utf-16-be")
        arrays: dict[str, Tensor] = {}
        for variable, value in variables.items():
            for name, array in () if variable.startswith("__") else _flatten_variable(variable, value):
                arrays[f"{variable}.{name}" if name in arrays else name] = array
        return arrays
    except InputError:
        raise
    except Exception as error:  # SciPy's errors share no base class.
        raise InputError(f"{file}: the MATLAB file is truncated or damaged. Save it again.") from error


def write_matlab(target: BinaryIO, arrays: Mapping[str, Tensor]) -> None:
    """Write `arrays` as a MATLAB file. Strings become cell arrays, because a char matrix would pad them with spaces."""
    from scipy.io import savemat

    variables = {
        name: array.astype(object) if array.dtype.kind == "U" else array for name, array in arrays.items()
    }
    savemat(target, variables, oned_as="column")


def _flatten_variable(name: str, value: Any) -> Iterator[tuple[str, Tensor]]:
    value = _to_dense(value)
    if value.dtype.names:
        for field in value.dtype.names:
            parts = value[field].ravel()
            yield from (
                _flatten_variable(field, parts[0])
                if len(parts) == 1
                else [(field, _stack_struct_field(parts))]
            )
    elif value.dtype.kind == "O":
        cells = np.array([_format_matlab_cell(cell) for cell in value.flat], object).reshape(value.shape)
        yield name, np.atleast_1d(cells.squeeze())
    else:
        yield name, _cast_if_integral(value if name in _MATRIX_VARIABLES else value.squeeze())


def _to_dense(value: Any) -> Tensor:
    if hasattr(value, "toarray"):
        value.check_format(full_check=True)
        return value.toarray()
    return np.asarray(value)


def _stack_struct_field(parts: Tensor) -> Tensor:
    """Combine one field of a struct array: numeric vectors of one length into a matrix, and anything else into text."""
    arrays = list(map(_to_dense, parts))
    if all(array.dtype.kind in "biuf" for array in arrays) and len({array.size for array in arrays}) == 1:
        return _cast_if_integral(np.stack([array.ravel() for array in arrays]).squeeze())
    return np.array(list(map(_format_matlab_cell, arrays)), object)


def _format_matlab_cell(cell: Any) -> str:
    """Return `cell` as text. Several values become a list separated by vertical bars, as in a table."""
    if cell is None:
        return ""
    array = _cast_if_integral(_to_dense(cell)).ravel()
    return "|".join(map(_format_matlab_cell if array.dtype.kind == "O" else str, array.tolist()))


def _cast_if_integral(array: Tensor) -> Tensor:
    """Cast `array` to int64 if all its values are integers: MATLAB uses floats, and image 7 must not become "7.0"."""
    if array.dtype.kind == "f" and np.all(np.abs(array) < 2**53) and np.all(array == np.trunc(array)):
        return array.astype(np.int64)
    return array


def arrange_variables(file: str, variables: Mapping[str, Tensor]) -> ArrayTable:
    """Combine `variables` into one table, or raise InputError. Scalars, such as a title or a seed, are ignored."""
    usable = {
        name: array
        for name, array in variables.items()
        if array.ndim in (1, 2) and array.size and array.dtype.kind in NUMERIC_DTYPE_KINDS + _TEXT_DTYPE_KINDS
    }
    for array in usable.values():
        check_table_size(file, row_count=len(array), column_count=array.size // len(array))
    vectors = {name: array for name, array in usable.items() if array.ndim == 1}
    matrices = [name for name in usable if name not in vectors]
    matrices = [name for name in matrices if usable[name].dtype.kind in NUMERIC_DTYPE_KINDS] or matrices
    if len(matrices) == 1:
        return _arrange_around_matrix(matrices[0], usable[matrices[0]], vectors)
    if list(vectors) == [""]:
        return ArrayTable(vectors[""][:, None])
    # An array of more dimensions may be the data, and the vectors only its labels.
    if not matrices and all(array.ndim < 3 for array in variables.values()):
        names = _pop_image_names(vectors, None) if len(vectors) > 1 else None
        if len(set(map(len, vectors.values()))) == 1:
            return ArrayTable(vectors=vectors, names=names)
    descriptions = [
        f"{quote_cell(name) + ', ' if name else ''}{array.dtype} with the shape {array.shape}"
        for name, array in variables.items()
    ]
    raise InputError(
        f"{file}: the file must hold one matrix of numbers or strings, or vectors of one length, and perhaps "
        f"the images' names. It holds {'; '.join(descriptions[:_MAX_LISTED_VARIABLES]) or 'nothing'}"
        f"{'…' * (len(descriptions) > _MAX_LISTED_VARIABLES)}."
    )


def _arrange_around_matrix(name: str, matrix: Matrix, vectors: dict[str, Vector]) -> ArrayTable:
    """Classify `vectors` as the column headings, the image names or additional columns of `matrix`."""
    row_count, width = matrix.shape
    heading_candidates = [
        key
        for key, vector in vectors.items()
        if vector.dtype.kind in _TEXT_DTYPE_KINDS and len(vector) == width
    ]
    heading_keys = [key for key in heading_candidates if _normalize_variable_name(key) in _COLUMN_NAME_KEYS]
    headings = _convert_to_strings(vectors.pop(heading_keys[0])) if heading_keys else None
    names = _pop_image_names(vectors, row_count)
    # With a square matrix, a vector may describe either the rows or the columns.
    if row_count == width:
        return ArrayTable(matrix, name, headings, {}, names)
    if headings is None and len(remaining_keys := [key for key in heading_candidates if key in vectors]) == 1:
        headings = _convert_to_strings(vectors[remaining_keys[0]])
    return ArrayTable(
        matrix,
        name,
        headings,
        {key: vector for key, vector in vectors.items() if len(vector) == row_count},
        names,
    )


def _pop_image_names(vectors: dict[str, Vector], row_count: int | None) -> list[str] | None:
    """Remove the image names from `vectors` and return them. `row_count` is the matrix's, or None without a matrix."""
    text_variables = [name for name, vector in vectors.items() if vector.dtype.kind in _TEXT_DTYPE_KINDS]
    candidates = [
        name for key in _IMAGE_NAME_KEYS for name in vectors if _normalize_variable_name(name) == key
    ]
    candidates.sort(key=lambda name: (len(vectors[name]) != row_count, name not in text_variables))
    if row_count is not None:
        same_length = [name for name in text_variables if len(vectors[name]) == row_count]
        candidates = (
            [name for name in candidates if name in text_variables and name in same_length]
            or candidates
            or same_length
        )
    if (
        not candidates
        and len(text_variables) == 1
        and (row_count or len(set(map(len, vectors.values()))) > 1)
    ):
        candidates = text_variables
    return _convert_to_strings(vectors.pop(candidates[0])) if candidates else None


def _normalize_variable_name(name: str) -> str:
    return normalize_heading(name).removesuffix("s")


def _convert_to_strings(vector: Vector) -> list[str]:
    # A string array can hold any 32-bit number, but a Python string only Unicode code points.
    if vector.dtype.kind == "U" and vector.itemsize:
        codes = np.ascontiguousarray(vector).view(f"{vector.dtype.str[0]}u4")
        vector = np.where(codes < 0x110000, codes, 0xFFFD).astype("=u4").view(vector.dtype.newbyteorder("="))
    return [
        (value.decode(errors="replace") if isinstance(value, bytes) else str(value)).strip()
        for value in vector.tolist()
    ]
