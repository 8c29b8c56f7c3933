import struct
import subprocess
import sys

import numpy as np
import pytest
from sqlalchemy import select

from kinspace.db.columns import decode_vectors, encode_vectors, select_encoded
from kinspace.db.models import lock_collection_by_name
from kinspace.db.schema import upgrade_schema
from kinspace.db.tables import VectorSet
from kinspace.service.imports.features import create_vector_set


@pytest.mark.parametrize("dtype", ["<f8", ">f8", "<f4"])
def test_vectors_are_encoded_as_little_endian_float64(dtype):
    rows = [[1.5, -0.0, 3.0], [4.0, 0.25, -6.0]]
    encoded = encode_vectors(np.array(rows, dtype, order="F"))
    assert encoded == [struct.pack("<3d", *row) for row in rows]
    assert decode_vectors(encoded).tolist() == rows


def test_vector_column_is_stored_loaded_and_updated(deployment):
    with deployment.open_context() as context:
        upgrade_schema(context.database)
        with context.database.begin_write() as session:
            session.add(
                create_vector_set(
                    lock_collection_by_name(session, "default").id,
                    "own",
                    ["a", "b"],
                    np.array([[0.1, 1e100]]),
                )
            )
        with context.database.begin_write() as session:
            vector_set = session.scalars(select(VectorSet)).one()
            assert vector_set.centre.tolist() == [0.1, 1e100]
            vector_set.spread = vector_set.spread + np.array([0, 0.3])
        with context.database.begin_read() as session:
            assert session.scalar(select(select_encoded(VectorSet.spread))) == struct.pack("<2d", 0, 0.3)


def test_importing_the_tables_does_not_import_numpy():
    code = "import sys, kinspace.db.tables; print('numpy' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
