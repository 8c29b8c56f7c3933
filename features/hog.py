"""Histograms of oriented gradients, as one vector or as a descriptor for each block of cells."""

from typing import Any, ClassVar, Literal

import numpy as np

from ..core.arrays import Matrix, Tensor
from ..core.settings import Settings
from .extractor import Loaded, SquareExtractor, resize_drawing
from .image import Picture

_CELL_SIDE = 8


class _HogExtractor(SquareExtractor):
    cells: Literal[2, 3] = 2
    """The number of cells along each side of a block."""

    def _compute_hog(self, picture: Picture, visualize: bool = False) -> Any:
        """Return the histograms, of shape (rows, columns, cells, cells, 9), and their image if `visualize` is set.

        Each pixel contributes the gradient of the channel in which that is largest.
        """
        from skimage.feature import hog

        return hog(
            self.resize_to_square(picture),
            orientations=9,
            pixels_per_cell=(_CELL_SIDE, _CELL_SIDE),
            cells_per_block=(self.cells, self.cells),
            block_norm="L2-Hys",
            visualize=visualize,
            feature_vector=False,
            channel_axis=-1,
        )

    def draw_visualization(self, picture: Picture) -> Tensor:
        """Draw each cell's edge orientations as lines whose brightness increases with the gradient magnitude."""
        _, lines = self._compute_hog(picture, visualize=True)
        return resize_drawing(255 * np.sqrt(lines / (lines.max() or 1)))


class Hog(_HogExtractor):
    """`hog-2x2` or `hog-3x3`: the concatenated histograms of all blocks."""

    kind: Literal["hog"] = "hog"
    name_parameters: ClassVar[tuple[str, ...]] = ("cells",)

    def load(self, settings: Settings) -> Loaded:
        """Return the extraction function."""
        name = f"hog-{self.cells}x{self.cells}"
        return Loaded(lambda picture: {name: self._compute_hog(picture).ravel()}, version="1")


class HogBlocks(_HogExtractor):
    """`hog-blocks`: one descriptor per block, in row-major order, for a bag of words."""

    kind: Literal["hog-blocks"] = "hog-blocks"

    def load(self, settings: Settings) -> Loaded:
        """Return the extraction function."""
        return Loaded(lambda picture: {"hog-blocks": self._compute_descriptors(picture)}, version="1")

    def _compute_descriptors(self, picture: Picture) -> Matrix:
        blocks = self._compute_hog(picture)
        corners = np.indices(blocks.shape[:2]).reshape(2, -1)[::-1].T
        centres = (corners + self.cells / 2) * _CELL_SIDE
        return self.build_descriptor_block(centres, blocks.reshape(len(centres), -1), len(centres))
