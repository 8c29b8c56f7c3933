"""Serialization of array models, and atomic file writes."""

import numpy as np
import pytest
from pydantic import ValidationError

from kinspace.core.files import open_atomic
from kinspace.core.serialization import Array, ArrayModel, deserialize_model, serialize_model


class Inner(ArrayModel):
    values: Array


class Outer(ArrayModel):
    name: str
    parts: dict[str, Inner]


def test_nested_arrays_round_trip_exactly():
    sliced = np.arange(12, dtype=np.float16).reshape(3, 4)[:, ::2]
    outer = Outer(name="é", parts={"a": Inner(values=sliced), "b": Inner(values=np.array([np.nan, 1e300]))})
    restored = deserialize_model(Outer, serialize_model(outer))
    assert restored.name == "é"
    for name, part in outer.parts.items():
        np.testing.assert_array_equal(restored.parts[name].values, part.values, strict=True)
    assert serialize_model(restored) == serialize_model(outer)


def test_deserializing_wrong_model_type_raises():
    with pytest.raises(ValidationError):
        deserialize_model(Outer, serialize_model(Inner(values=np.zeros(2))))


def test_interrupted_atomic_write_keeps_old_file(tmp_path):
    (tmp_path / "a").write_bytes(b"old")
    with pytest.raises(KeyboardInterrupt), open_atomic(tmp_path / "a") as file:
        file.write(b"ne")
        raise KeyboardInterrupt
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"a": b"old"}
