"""ONNX Runtime sessions, and the base class and pooling functions of the extractors that use them."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import cv2
import numpy as np
import onnxruntime

from ...core.arrays import Matrix, Vector
from ...core.errors import SetupError
from ...core.files import open_atomic
from ...core.settings import Device, Settings
from ..extractor import Extractor
from ..image import Picture

_CUDA_PROVIDER = "CUDAExecutionProvider"

# ORT_DISABLE_TELEMETRY has no effect on Windows, or if the user's program imported ONNX Runtime first.
onnxruntime.disable_telemetry_events()


class NetworkExtractor(Extractor):
    """The base class of extractors that run on ONNX Runtime."""

    device: Device = "cpu"

    def apply_settings(self, settings: Settings) -> Self:
        """Return the extractor with `device` and `precision` from `settings`, so that its spec records them."""
        field_names = {"device", "precision"} & type(self).model_fields.keys()
        overrides = settings.model_dump(include=field_names, exclude_none=True)
        return self.model_validate(dict(self) | overrides) if overrides else self


def apply_network_settings(extractor: Extractor, settings: Settings) -> Extractor:
    """Return `extractor` with the overrides in `settings`, for new work. Never apply this to a stored spec."""
    return extractor.apply_settings(settings) if isinstance(extractor, NetworkExtractor) else extractor


def compute_foreground_weights(picture: Picture, rows: int, columns: int) -> Matrix:
    """Return the fraction of the foreground in each lattice cell, of shape (rows, columns). The sum is 1."""
    mask = picture.foreground.astype(np.float32)
    weights = cv2.resize(mask, (columns, rows), interpolation=cv2.INTER_AREA)
    return weights / weights.sum()


def compute_moments(name: str, tokens: Matrix, weights: Vector) -> dict[str, Vector]:
    """Return the weighted mean and standard deviation of `tokens`, of shape (n_tokens, width), as two blocks."""
    mean = np.einsum("t,tw->w", weights, tokens)
    spread = np.sqrt(np.einsum("t,tw->w", weights, (tokens - mean) ** 2))
    return {f"{name}.mean": mean, f"{name}.spread": spread}


def compute_region_moments(name: str, tokens: Matrix, region_weights: Matrix) -> dict[str, Matrix]:
    """Return the blocks of `compute_moments` for `region_weights` of shape (n_regions, n_tokens).

    They are computed from the weighted sums of the tokens and of their squares.
    """
    tokens = tokens.astype(float)
    mean = region_weights @ tokens
    return {
        f"{name}.mean": mean,
        f"{name}.spread": np.sqrt(np.maximum(region_weights @ tokens**2 - mean**2, 0)),
    }


def check_device(device: Device) -> None:
    """Raise SetupError if `device` is "cuda" and ONNX Runtime has no CUDA provider."""
    if device == "cuda" and _CUDA_PROVIDER not in onnxruntime.get_available_providers():
        raise _build_cuda_error("this ONNX Runtime has no CUDA provider")


def open_session(graph: bytes | Path, device: Device) -> Any:
    """Return a single-threaded session for `graph` on `device`. A CUDA failure raises SetupError."""
    options = onnxruntime.SessionOptions()
    # With one image per thread, results do not depend on the batch or on the number of cores.
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    if device == "cpu":
        return onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])

    check_device(device)
    onnxruntime.preload_dlls()
    # TF32 keeps only 10 bits of each factor. By default, ONNX Runtime falls back to the CPU on any failure.
    providers = [(_CUDA_PROVIDER, {"use_tf32": "0"})]
    try:
        session = onnxruntime.InferenceSession(graph, options, providers=providers, enable_fallback=False)
    except Exception as error:
        raise _build_cuda_error(f"the CUDA provider did not load the network ({error})") from error
    if _CUDA_PROVIDER not in session.get_providers():
        raise _build_cuda_error("the CUDA provider did not start")
    session.disable_fallback()
    return session


def open_cached_session(path: Path, build_graph: Callable[[], bytes], device: Device) -> Any:
    """Return a session for the graph cached at `path`. Call `build_graph` if the file is missing or corrupt."""
    with suppress(Exception):
        return open_session(path.read_bytes(), device)
    graph = build_graph()
    session = open_session(graph, device)
    # If the cache is not writable, the graph is only rebuilt on the next load.
    with suppress(OSError), open_atomic(path) as file:
        file.write(graph)
    return session


def _build_cuda_error(cause: str) -> SetupError:
    return SetupError(
        f"device is cuda, but {cause}. CUDA requires onnxruntime-gpu instead of onnxruntime, "
        "its CUDA and cuDNN libraries, and a GPU. Or train with KINSPACE_DEVICE=cpu."
    )
