"""Joint RGB histograms of the whole image and of its tiles."""

from typing import Literal, Self

import numpy as np
from pydantic import Field, model_validator

from ..core.arrays import Matrix, Tensor
from ..core.settings import Settings
from .extractor import Loaded, SquareExtractor, resize_drawing
from .image import Picture

_MAX_BLOCK_LENGTH = 2**16


class _HistogramExtractor(SquareExtractor):
    bins: int = Field(4, ge=2, le=16)
    """The number of bins per channel."""

    def _compute_tile_indices(self, tile_side: int) -> Matrix:
        """Return each pixel's row-major tile index. The last tile of a row or column may be smaller."""
        axis_indices = np.arange(self.size) // tile_side
        return axis_indices[:, None] * (axis_indices[-1] + 1) + axis_indices

    def _count_pixels(self, picture: Picture, tile_side: int) -> Matrix:
        """Return the pixel counts, of shape (n_tiles, bins³). The red index varies slowest."""
        levels = self.resize_to_square(picture).astype(np.intp) * self.bins // 256
        bin_indices = levels @ (self.bins**2, self.bins, 1)
        tile_indices, bin_count = self._compute_tile_indices(tile_side), self.bins**3
        counts = np.bincount(
            (tile_indices * bin_count + bin_indices).ravel(), minlength=(tile_indices.max() + 1) * bin_count
        )
        return counts.reshape(-1, bin_count)

    def _build_loaded(self, name: str, tile_side: int) -> Loaded:
        return Loaded(
            lambda picture: {name: self._count_pixels(picture, tile_side).ravel() / self.size**2}, version="1"
        )

    def _draw_tiles(self, picture: Picture, tile_side: int) -> Tensor:
        """Draw each tile as stripes of its bins' colours, with areas proportional to the counts."""
        counts = self._count_pixels(picture, tile_side)
        bin_indices = np.repeat(np.arange(counts.size) % self.bins**3, counts.ravel())
        levels = np.column_stack(np.unravel_index(bin_indices, (self.bins,) * 3))
        pixels = np.empty((self.size**2, 3))
        pixels[np.argsort(self._compute_tile_indices(tile_side).ravel(), kind="stable")] = (
            (levels + 0.5) * 256 / self.bins
        )
        return resize_drawing(pixels.reshape(self.size, self.size, 3))


class ColourHistogram(_HistogramExtractor):
    """`chg`: the fraction of the pixels in each of bins³ colour bins."""

    kind: Literal["colour-histogram"] = "colour-histogram"

    def load(self, settings: Settings) -> Loaded:
        """Return the extraction function."""
        return self._build_loaded("chg", self.size)

    def draw_visualization(self, picture: Picture) -> Tensor:
        """Draw the histogram as stripes of colour."""
        return self._draw_tiles(picture, self.size)


class LocalColourHistogram(_HistogramExtractor):
    """`chl`: the fraction of the pixels in each colour bin of each tile."""

    kind: Literal["local-colour-histogram"] = "local-colour-histogram"
    block: int = Field(64, ge=4, le=256)
    """The side of a tile, in pixels."""

    @model_validator(mode="after")
    def _check_block_length(self) -> Self:
        length = (self._compute_tile_indices(self.block).max() + 1) * self.bins**3
        if length > _MAX_BLOCK_LENGTH:
            raise ValueError(
                f"{self.bins} bins in blocks of {self.block} pixels make {length:,} values for each image, "
                f"but the maximum is {_MAX_BLOCK_LENGTH:,}. Use fewer bins or larger blocks"
            )
        return self

    def load(self, settings: Settings) -> Loaded:
        """Return the extraction function."""
        return self._build_loaded("chl", self.block)

    def draw_visualization(self, picture: Picture) -> Tensor:
        """Draw each tile's histogram as stripes of colour."""
        return self._draw_tiles(picture, self.block)
