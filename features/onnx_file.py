"""An extractor that runs a user-supplied ONNX file."""

from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np
from pydantic import Field, FiniteFloat, field_validator

from ..core.arrays import Tensor, Vector
from ..core.digests import compute_key
from ..core.errors import InputError, SetupError
from ..core.settings import Settings
from .extractor import Loaded
from .image import Picture
from .networks import external_data
from .networks.runtime import (
    NetworkExtractor,
    check_device,
    compute_foreground_weights,
    compute_moments,
    open_session,
)
from .networks.weights import compute_weights_digest

_VERSION = "1"
_FLOAT_DTYPES = {"tensor(float)": np.float32, "tensor(float16)": np.float16, "tensor(double)": np.float64}

ChannelValues = tuple[FiniteFloat, FiniteFloat, FiniteFloat]


class OnnxFile(NetworkExtractor):
    """The outputs of an ONNX network.

    A vector gives the block `NAME.OUTPUT`. A feature map or tokens give `NAME.OUTPUT.mean` and `NAME.OUTPUT.spread`.
    """

    name_parameters: ClassVar = ("name", "file", "outputs")
    kind: Literal["onnx"] = "onnx"
    name: str = Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_-]*$", max_length=64)
    file: str = Field(pattern=r"^[^\x00]+$")
    size: int = Field(default=224, ge=1, le=2048)
    """The side of the square that the image is resized to."""
    mean: ChannelValues = (0.485, 0.456, 0.406)
    deviation: ChannelValues = (0.229, 0.224, 0.225)
    """The network's input is (RGB - `mean`) / `deviation`, with RGB in [0, 1]."""
    outputs: tuple[str, ...] = ()
    """The names of the outputs to keep. The default is all floating-point outputs."""

    @field_validator("deviation")
    @classmethod
    def _check_deviation(cls, deviation: ChannelValues) -> ChannelValues:
        if min(deviation) <= 0:
            raise ValueError(f"deviation must be three positive numbers, but is {deviation}")
        return deviation

    def list_file_paths(self) -> list[str]:
        """Return the path of the ONNX file."""
        return [self.file]

    def load(self, settings: Settings) -> Loaded:
        """Open a session for the file. The version includes the hashes of the file and its external data."""
        check_device(self.device)
        path = (settings.weights or Path.cwd()) / self.file
        try:
            digests = [
                compute_weights_digest(file_path, settings.cache)
                for file_path in (path, *external_data.list_data_files(path))
            ]
        except OSError as error:
            raise SetupError(
                f"{path} cannot be read: {error.strerror}. A relative path is resolved against KINSPACE_WEIGHTS "
                "if that is set, and otherwise against the working directory."
            ) from error
        try:
            session = open_session(path, self.device)
        except SetupError:
            raise
        except Exception as error:
            raise InputError(f"ONNX Runtime cannot load {self.file}: {error}") from error
        return Loaded(_SessionRunner(self, session).extract_blocks, f"{_VERSION}-{compute_key(*digests)}")


class _SessionRunner:
    """Validates a session's input and outputs against the extractor's parameters, and runs it on pictures."""

    def __init__(self, extractor: OnnxFile, session: Any) -> None:
        self._extractor, self._session = extractor, session
        inputs, side = session.get_inputs(), extractor.size
        if len(inputs) != 1 or inputs[0].type not in _FLOAT_DTYPES or len(inputs[0].shape) != 4:
            description = (
                ", ".join(f"{node.name} as {node.type} {node.shape}" for node in inputs) or "nothing"
            )
            raise InputError(
                f"{extractor.file} must take one batch of images as floats, but takes {description}."
            )
        (self._input,) = inputs
        self._is_channels_last = self._input.shape[3] == 3 and self._input.shape[1] != 3
        input_shape = [1, side, side, 3] if self._is_channels_last else [1, 3, side, side]
        if any(
            isinstance(declared, int) and declared != actual
            for declared, actual in zip(self._input.shape, input_shape, strict=True)
        ):
            raise InputError(
                f"{extractor.file} takes the shape {self._input.shape}, but size = {side} gives {input_shape}."
            )

        float_outputs = [output.name for output in session.get_outputs() if output.type in _FLOAT_DTYPES]
        self._outputs = list(dict.fromkeys(extractor.outputs)) or float_outputs
        unknown_outputs = [f' named "{name}"' for name in self._outputs if name not in float_outputs]
        if unknown_outputs or not float_outputs:
            raise InputError(
                f"{extractor.file} has no floating-point output{' or'.join(unknown_outputs)}. "
                f"It has: {', '.join(float_outputs) or 'none'}."
            )

    def extract_blocks(self, picture: Picture) -> dict[str, Vector]:
        """Run the network on `picture`, and return the blocks of the selected outputs."""
        extractor = self._extractor
        image = (
            picture.resize_pixels(extractor.size, extractor.size) / 255 - extractor.mean
        ) / extractor.deviation
        batch = (image if self._is_channels_last else image.transpose(2, 0, 1))[None]
        feed = {self._input.name: np.ascontiguousarray(batch, _FLOAT_DTYPES[self._input.type])}
        try:
            values = self._session.run(self._outputs, feed)
        except Exception as error:
            raise InputError(
                f"{extractor.file} fails on an image with size = {extractor.size}: {error}"
            ) from error
        blocks = {}
        # Non-finite values are rejected before storage, with an error that names the block.
        with np.errstate(all="ignore"):
            for output, value in zip(self._outputs, values, strict=True):
                blocks |= _pool_output(f"{extractor.name}.{output}", value.astype(np.float32), picture)
        return blocks


def _pool_output(name: str, value: Tensor, picture: Picture) -> dict[str, Vector]:
    """Convert the output `value` to blocks: a vector unchanged, and tokens or a feature map as their moments."""
    unbatched = value[0] if value.ndim > 1 and len(value) == 1 else value
    if unbatched.ndim > 3 or not unbatched.size:
        raise InputError(
            f"{name} has the shape {value.shape}. An output must be (1, C), (1, tokens, C) or (1, C, H, W): "
            "choose among them with `outputs`."
        )
    if unbatched.ndim == 3:
        tokens, token_weights = (
            unbatched.reshape(len(unbatched), -1).T,
            compute_foreground_weights(picture, *unbatched.shape[1:]).ravel(),
        )
    else:
        tokens = np.atleast_2d(unbatched)
        token_weights = np.full(len(tokens), 1 / len(tokens), np.float32)
    return {name: tokens[0]} if len(tokens) == 1 else compute_moments(name, tokens, token_weights)
