"""Serialization of pydantic models that contain arrays: JSON and arrays in one safetensors file, never a pickle."""

import json
from typing import Annotated, Any

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray
from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    PlainSerializer,
    PlainValidator,
    SerializationInfo,
    ValidationInfo,
)

_JSON_KEY = "record.json"


def _serialize_array(array: NDArray[Any], info: SerializationInfo) -> str:
    """Add `array` to the serialization context, and return the key that replaces it in the JSON."""
    arrays: Any = info.context
    key = str(len(arrays))
    arrays[key] = np.ascontiguousarray(array)
    return key


def _validate_array(value: Any, info: ValidationInfo) -> NDArray[Any]:
    """Return `value` if it is an array, or else the array that it names in the validation context."""
    if isinstance(value, np.ndarray):
        return value
    if not isinstance(value, str) or value not in (info.context or {}):
        raise ValueError("expected an array")
    return (info.context or {})[value]


Array = Annotated[
    NDArray[Any], PlainValidator(_validate_array), PlainSerializer(_serialize_array, when_used="json")
]


def stored_as(key: str) -> Any:
    """Return the `Annotated` metadata of a field whose JSON key is `key`, which differs from the field's name."""
    return Field(validation_alias=key, serialization_alias=key)


class ArrayModel(BaseModel):
    """A frozen pydantic model whose fields may be arrays."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        defer_build=True,
        ser_json_inf_nan="constants",
        serialize_by_alias=True,
        validate_by_name=True,
    )

    def format_parameters(self, excluded_fields: tuple[str, ...]) -> str:
        """Return the fields that differ from their defaults, as in "(bins=3)", or "" if there are none."""
        non_default = self.model_dump(exclude={"kind", *excluded_fields}, exclude_defaults=True)
        return (
            f"({', '.join(f'{name}={value}' for name, value in non_default.items())})" if non_default else ""
        )


def serialize_model(model: ArrayModel) -> bytes:
    """Return `model` as the bytes of a safetensors file."""
    arrays: dict[str, NDArray[Any]] = {}
    json_bytes = model.model_dump_json(context=arrays).encode()
    return safetensors.numpy.save(arrays | {_JSON_KEY: np.frombuffer(json_bytes, np.uint8)})


def deserialize_model[T: ArrayModel](model_class: type[T], data: bytes) -> T:
    """Return the `model_class` instance that `serialize_model` encoded as `data`."""
    arrays = safetensors.numpy.load(data)
    return model_class.model_validate_json(arrays.pop(_JSON_KEY).tobytes(), context=arrays)


def read_model_json(data: bytes) -> Any:
    """Return the unvalidated JSON of a serialized model, so that its version can be checked first."""
    return json.loads(safetensors.numpy.load(data)[_JSON_KEY].tobytes())
