"""Column types, and the SQL expressions that differ between SQLite and Postgres. NumPy is imported on first use."""

from collections.abc import Sequence
from typing import Any

from sqlalchemy import ColumnElement, Double, LargeBinary, TypeDecorator, type_coerce
from sqlalchemy.engine import Dialect
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.orm import QueryableAttribute
from sqlalchemy.sql.functions import FunctionElement

_FLOAT64 = "<f8"

POINT_JITTER = 1e-6
"""The maximum noise added to points in Postgres. Exactly equal points disconnect each other from an HNSW graph."""


class now(FunctionElement[float]):
    """The SQL expression for Unix time in seconds on the database's clock, the only one that all processes share."""

    type = Double()
    inherit_cache = True


@compiles(now, "sqlite")
def _compile_now_for_sqlite(element: now, compiler: Any, **options: Any) -> str:
    return "((julianday('now') - 2440587.5) * 86400.0)"


@compiles(now, "postgresql")
def _compile_now_for_postgres(element: now, compiler: Any, **options: Any) -> str:
    return "date_part('epoch', statement_timestamp())"


class in_id_list(FunctionElement[bool]):
    """The SQL condition that a column is in a comma-separated string of ids. One parameter per id would be slow."""

    inherit_cache = True


@compiles(in_id_list, "sqlite")
def _compile_id_list_for_sqlite(element: in_id_list, compiler: Any, **options: Any) -> str:
    column, ids = (compiler.process(clause, **options) for clause in element.clauses)
    return f"{column} IN (SELECT value FROM json_each('[' || {ids} || ']'))"


@compiles(in_id_list, "postgresql")
def _compile_id_list_for_postgres(element: in_id_list, compiler: Any, **options: Any) -> str:
    column, ids = (compiler.process(clause, **options) for clause in element.clauses)
    return f"{column} = ANY(('{{' || {ids} || '}}')::bigint[])"


class Float64Vector(TypeDecorator[Any]):
    """A vector stored as little-endian float64. It accepts any sequence of numbers and loads a read-only array."""

    impl = LargeBinary
    cache_ok = True

    def process_bind_param(self, value: Any, dialect: Dialect) -> bytes | None:
        """Return the stored bytes of the vector `value`."""
        return None if value is None else encode_vectors([value])[0]

    def process_result_value(self, value: bytes | None, dialect: Dialect) -> Any:
        """Return the vector that the stored bytes `value` encode."""
        return None if value is None else decode_vectors([value])[0]

    def compare_values(self, x: Any, y: Any) -> bool:
        """Return True if `x` and `y` have the same shape and elements."""
        import numpy as np

        return np.array_equal(x, y)


class Float32Vector(TypeDecorator[Any]):
    """A float32 vector for neighbour search: a blob in SQLite, and a pgvector `vector` in Postgres."""

    impl = LargeBinary
    cache_ok = True

    def load_dialect_impl(self, dialect: Dialect) -> Any:
        """Return the underlying column type for `dialect`."""
        if dialect.name == "sqlite":
            return LargeBinary()
        from pgvector.sqlalchemy import VECTOR

        return VECTOR()

    def process_bind_param(self, value: Any, dialect: Dialect) -> Any:
        """Return the array `value` as bytes for SQLite, or with jitter added for Postgres."""
        if dialect.name == "sqlite":
            return value.astype("<f4").tobytes()
        import numpy as np

        return value + np.random.uniform(-POINT_JITTER, POINT_JITTER, len(value))

    def process_result_value(self, value: Any, dialect: Dialect) -> Any:
        """Return the stored `value` as a float32 array."""
        import numpy as np

        if value is None:
            return None
        return np.frombuffer(value, "<f4") if dialect.name == "sqlite" else np.array(value, "<f4")


def encode_vectors(vectors: Any) -> list[bytes]:
    """Return the stored bytes of each row of `vectors`, which is (n_rows, n_dimensions)."""
    import numpy as np

    return [row.tobytes() for row in np.asarray(vectors, _FLOAT64)]


def decode_vectors(encoded: Sequence[bytes]) -> Any:
    """Return the read-only (n_rows, n_dimensions) array of `encoded`: one or more rows of equal length."""
    import numpy as np

    return np.frombuffer(b"".join(encoded), _FLOAT64).reshape(len(encoded), -1)


def select_encoded(column: QueryableAttribute[Any]) -> ColumnElement[bytes]:
    """Return a `Float64Vector` column as its stored bytes, so that `decode_vectors` can decode rows in bulk."""
    return type_coerce(column, LargeBinary)
