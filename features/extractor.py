"""The extractor interface, and the base class of extractors that resize the image to a square."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import ClassVar

import cv2
import numpy as np
from pydantic import Field

from ..core.arrays import DESCRIPTOR_HEADER_LENGTH, Matrix, Tensor
from ..core.serialization import ArrayModel
from ..core.settings import Settings
from .image import CellFeatures, Picture

DRAWING_SIDE = 256


@dataclass(frozen=True)
class Loaded:
    """An extractor that is ready to run."""

    extract: Callable[[Picture], dict[str, Tensor]]
    """Returns a picture's blocks by name.

    Each block has the same shape for every image: a vector, or local descriptors as `core.arrays` describes them.
    """
    version: str
    """Identifies everything except the parameters that affects the blocks: the code version, the weights' hash."""
    tolerance: float = 0.01
    """The maximum difference in a block of the probe image between machines, relative to the block's norm."""
    cells: Callable[[Picture], CellFeatures] | None = None
    """The same extraction with pooling over regions, for `explain`. Local descriptors have positions and need none."""


class Extractor(ArrayModel):
    """The base class of feature extractors. Its fields are the recipe's parameters. It is not fitted to images."""

    name_parameters: ClassVar[tuple[str, ...]] = ()
    """The parameters that the block names already include.

    Any other parameter with a non-default value is appended to the names, as in `chg(bins=3)`, so that two
    configurations of one extractor never share a block name.
    """

    @abstractmethod
    def load(self, settings: Settings) -> Loaded:
        """Load any resources, such as weights, and return the extraction function with its version."""

    def draw_visualization(self, picture: Picture) -> Tensor | None:
        """Return an 8-bit sRGB visualization of the features for the report, or None if there is none."""
        return None

    def list_file_paths(self) -> list[str]:
        """Return the paths of the files that the parameters make this extractor read."""
        return []

    def load_cached(self, settings: Settings) -> Loaded:
        """Return the result of `load`, cached per process, with non-default parameters in the block names."""
        return _load_extractor(self, settings)  # pyright: ignore[reportArgumentType]


class SquareExtractor(Extractor):
    """The base class of the thesis's extractors, which resize the whole image to `size` × `size` pixels."""

    size: int = Field(128, ge=32, le=256)

    def resize_to_square(self, picture: Picture) -> Tensor:
        """Return the resized image, of shape (size, size, 3)."""
        return picture.resize_pixels(self.size, self.size)

    def resize_to_grey_square(self, picture: Picture) -> Matrix:
        """Return the resized image in greyscale, of shape (size, size)."""
        return cv2.cvtColor(self.resize_to_square(picture), cv2.COLOR_RGB2GRAY)

    def build_descriptor_block(self, centres: Matrix, descriptors: Matrix, row_count: int) -> Matrix:
        """Return a block of `row_count` rows, each with x, y, a weight of 1 and a descriptor, padded with zeros.

        `centres` is (n_descriptors, 2), with x and y in pixels from the top left corner.
        """
        block = np.zeros((row_count, DESCRIPTOR_HEADER_LENGTH + descriptors.shape[1]), np.float32)
        block[: len(centres)] = np.column_stack([centres / self.size, np.ones(len(centres)), descriptors])
        return block


def resize_drawing(pixels: Tensor) -> Tensor:
    """Convert greyscale or colour `pixels` to an 8-bit sRGB square of `DRAWING_SIDE`, without smoothing."""
    enlarged = cv2.resize(
        pixels.astype(np.uint8), (DRAWING_SIDE, DRAWING_SIDE), interpolation=cv2.INTER_NEAREST
    )
    return enlarged if enlarged.ndim == 3 else cv2.cvtColor(enlarged, cv2.COLOR_GRAY2RGB)


@lru_cache(maxsize=64)
def _load_extractor(extractor: Extractor, settings: Settings) -> Loaded:
    loaded, suffix = extractor.load(settings), extractor.format_parameters(extractor.name_parameters)
    extract_cells = loaded.cells
    return replace(
        loaded,
        extract=lambda picture: {name + suffix: block for name, block in loaded.extract(picture).items()},
        cells=(lambda picture: extract_cells(picture).add_name_suffix(suffix)) if extract_cells else None,
    )
