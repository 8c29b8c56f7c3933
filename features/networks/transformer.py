"""The base classes of the vision transformer extractors: parameters, loading and inference."""

from abc import ABC, abstractmethod
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np
from pydantic import Field, NonNegativeInt, model_validator
from safetensors import SafetensorError

from ...core.arrays import Matrix, Tensor, Vector
from ...core.digests import compute_key
from ...core.errors import SetupError
from ...core.settings import Precision, Settings
from ..extractor import Loaded
from ..image import CellFeatures, Picture
from .runtime import (
    NetworkExtractor,
    check_device,
    compute_foreground_weights,
    compute_region_moments,
    open_cached_session,
)
from .weights import Weights, compute_weights_digest, find_weights

HEAD_WIDTH = 64
NORM_EPSILON = 1e-6

_VERSION = "1"
# With int8, a single rounding difference is amplified to the magnitude of the quantisation error.
_TOLERANCES = {"int8": 0.2, "float32": 0.01}


class Tower(ABC):
    """The graph construction, preprocessing and postprocessing of one transformer architecture."""

    patch_side: ClassVar[int]
    """The side length of a patch, in pixels."""

    @abstractmethod
    def serialize_graph(self) -> bytes:
        """Build the ONNX graph, and return it serialized."""

    @abstractmethod
    def compute_grid_shape(self, picture: Picture) -> tuple[int, int]:
        """Return the (rows, columns) of the patch grid for `picture`."""

    @abstractmethod
    def build_inputs(self, patches: Matrix, rows: int, columns: int) -> tuple[Matrix, Matrix]:
        """Return the graph inputs `patches` and `offsets`, given the 8-bit pixels of each patch as one row."""

    @abstractmethod
    def compute_blocks(self, states: list[Matrix], patch_weights: Vector) -> dict[str, Vector]:
        """Return the blocks, given the graph outputs `states` and each patch's fraction of the foreground."""

    @abstractmethod
    def get_patch_tokens(self, states: list[Matrix]) -> dict[str, Matrix]:
        """Return each layer's patch tokens, keyed by the name prefix of its mean and spread blocks."""


class TransformerExtractor(NetworkExtractor):
    """The base class of extractors that read tokens from several layers of a vision transformer."""

    name_parameters: ClassVar = ("layers",)
    layers: tuple[NonNegativeInt, ...] = Field(default=(0, 3, 6, 9, 12), min_length=1)
    mirror: bool = False
    """Whether each block is averaged with that of the mirror image."""
    precision: Precision = "int8"

    @property
    @abstractmethod
    def repository(self) -> str:
        """The name of the model's Hugging Face repository."""

    @property
    def depth(self) -> int:
        """The number of transformer layers."""
        return 12

    @abstractmethod
    def build_tower(self, weights: Weights) -> Tower:
        """Return the architecture's tower for `weights`."""

    @model_validator(mode="before")
    @classmethod
    def _force_float32_on_cuda(cls, data: Any) -> Any:
        """Select float32 on CUDA, whose provider has no int8 matrix multiplication and would run it on the CPU."""
        is_cuda = isinstance(data, dict) and data.get("device") == "cuda"
        return data | {"precision": "float32"} if is_cuda else data

    @model_validator(mode="after")
    def _check_layers(self) -> Self:
        if max(self.layers) > self.depth or len(set(self.layers)) < len(self.layers):
            raise ValueError(
                f"{self.repository} has the layers 0 to {self.depth}. "
                f"List each at most once, not {list(self.layers)}"
            )
        return self

    def load(self, settings: Settings) -> Loaded:
        """Find the weights, and open a session for the graph, which is built if it is not cached."""
        check_device(self.device)
        path = find_weights(self.repository, settings.weights)
        version = f"{_VERSION}-{compute_weights_digest(path, settings.cache)}"
        cache_key = compute_key(version, self.layers, self.precision)[:24]
        graph_path = settings.cache / f"{self.repository.rpartition('/')[2]}-{cache_key}.onnx"
        try:
            tower = self.build_tower(Weights(path))
            session = open_cached_session(graph_path, tower.serialize_graph, self.device)
        except (SafetensorError, TypeError, ValueError) as error:
            raise SetupError(
                f"{path} does not contain the weights of {self.repository}, or is cut short: {error}."
            ) from error
        extract_cells = partial(self._extract_cells, tower, session)
        return Loaded(
            lambda picture: dict(extract_cells(picture).blocks),
            version,
            _TOLERANCES[self.precision],
            extract_cells,
        )

    def _extract_cells(self, tower: Tower, session: Any, picture: Picture) -> CellFeatures:
        """Run the network on `picture`, and on its mirror image if `mirror` is set, with one cell per patch."""
        rows, columns = tower.compute_grid_shape(picture)

        def run_network(pixels: Tensor) -> list[Matrix]:
            patch_pixels = (
                pixels.reshape(rows, tower.patch_side, columns, -1).swapaxes(1, 2).reshape(rows * columns, -1)
            )
            patches, offsets = tower.build_inputs(patch_pixels, rows, columns)
            states = session.run(
                None, {"patches": patches[None].astype(np.float32), "offsets": offsets[None]}
            )
            return [state[0] for state in states]

        pixels = picture.resize_pixels(rows * tower.patch_side, columns * tower.patch_side)
        weights = compute_foreground_weights(picture, rows, columns)
        cell_indices = np.arange(rows * columns).reshape(rows, columns)
        steps = (1, -1) if self.mirror else (1,)
        views = [(run_network(pixels[:, ::step]), cell_indices[:, ::step].ravel()) for step in steps]

        def pool_regions(states: list[Matrix], region_weights: Matrix) -> dict[str, Matrix]:
            layers = (
                compute_region_moments(name, tokens, region_weights)
                for name, tokens in tower.get_patch_tokens(states).items()
            )
            return {name: block for layer in layers for name, block in layer.items()}

        return CellFeatures(
            _average_views([tower.compute_blocks(states, weights.ravel()[order]) for states, order in views]),
            weights,
            lambda region_weights: _average_views(
                [pool_regions(states, region_weights[:, order]) for states, order in views]
            ),
        )


def build_pixel_projection(
    kernel: Tensor, bias: Vector, mean: Vector, deviation: Vector
) -> tuple[Matrix, Vector]:
    """Return the matrix and bias that map a patch's 8-bit pixels, in row-major order, to its token.

    `kernel` is (width, 3, side, side). It expects (RGB - `mean`) / `deviation`, with RGB in [0, 1].
    """
    matrix = (kernel.transpose(2, 3, 1, 0) / (255 * deviation)[:, None]).reshape(-1, len(kernel))
    return matrix, bias - np.tile(255 * mean, len(matrix) // 3) @ matrix


def _average_views(views: list[dict[str, Tensor]]) -> dict[str, Tensor]:
    """Average the blocks of the image and of its mirror image, if `views` has both."""
    if len(views) == 1:
        return views[0]
    return {name: (block + views[1][name]) / 2 for name, block in views[0].items()}
