"""Discovery and validation of an ONNX file's external data files."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnx

from ...core.errors import InputError


def list_data_files(path: Path) -> list[Path]:
    """Return the external data files of the ONNX file at `path`.

    Raise InputError if `path` is invalid, or if a data file is outside its directory after symlinks are resolved.
    """
    # Reading a pipe or a device might never finish.
    if path.exists() and not path.is_file():
        raise InputError(f"{path} is not a file.")
    data = path.read_bytes()
    try:
        model = onnx.ModelProto.FromString(data)
    except Exception as error:
        raise InputError(f"{path} is not an ONNX file, or is truncated.") from error
    locations = {
        entry.value
        for tensor in _iter_tensors(model)
        for entry in tensor.external_data
        if entry.key == "location"
    }
    for location in locations:
        file = path.parent / location
        if not (file.is_file() and file.resolve().is_relative_to(path.parent.resolve())):
            raise InputError(
                f'{path} references the data "{location}", which is not a file within its own directory.'
            )
    return [path.parent / location for location in sorted(locations)]


def _iter_tensors(message: Any) -> Iterator[onnx.TensorProto]:
    """Yield every tensor in `message`. All fields are searched, because onnx's own helper omits sparse tensors."""
    if isinstance(message, onnx.TensorProto):
        yield message
        return
    for field, value in message.ListFields():
        if field.message_type is not None:
            for part in [value] if hasattr(value, "ListFields") else value:
                yield from _iter_tensors(part)
