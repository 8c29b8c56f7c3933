"""The base class of extractors that compute a descriptor at each point of a regular lattice."""

import cv2
import numpy as np
from pydantic import Field

from ..core.arrays import Matrix, Tensor
from .extractor import Extractor
from .image import Picture
from .networks.runtime import compute_foreground_weights


class DenseExtractor(Extractor):
    """An extractor of local descriptors on a lattice over the whole image, at the image's aspect ratio.

    Each descriptor is weighted by the fraction of its lattice cell that is foreground.
    """

    size: int = Field(default=192, ge=32, le=256)
    """The image is resized to an area of `size` × `size` pixels."""
    places: int = Field(default=1024, ge=16, le=4096)
    """The maximum number of lattice points, which is the number of rows in a block."""

    def resize_picture(self, picture: Picture) -> Tensor:
        """Return the image resized to about `size`² pixels, of shape (height, width, 3)."""
        return picture.resize_pixels(*picture.compute_grid_shape(self.size**2))

    def compute_lattice_shape(self, picture: Picture) -> tuple[int, int]:
        """Return the lattice's (rows, columns), whose product is at most `places`."""
        rows, columns = picture.compute_grid_shape(self.places)
        return (rows, self.places // rows) if rows <= columns else (self.places // columns, columns)

    def compute_centres(self, picture: Picture) -> Matrix:
        """Return the (x, y) of each lattice point in [0, 1], in row-major order, of shape (n_points, 2)."""
        rows, columns = self.compute_lattice_shape(picture)
        y, x = np.mgrid[:rows, :columns].reshape(2, -1) + 0.5
        return np.c_[x / columns, y / rows]

    def build_block(self, picture: Picture, descriptors: Matrix) -> Matrix:
        """Prefix each of `descriptors` with its x, y and weight, and pad the result with zeros to `places` rows."""
        weights = compute_foreground_weights(picture, *self.compute_lattice_shape(picture)).ravel()
        block = np.column_stack([self.compute_centres(picture), weights / weights.max(), descriptors])
        return np.pad(block, ((0, self.places - len(block)), (0, 0))).astype(np.float32)

    def sample_maps(self, picture: Picture, feature_maps: list[Matrix]) -> Matrix:
        """Return the value of each of `feature_maps` at each lattice point, of shape (n_points, n_maps)."""
        rows, columns = self.compute_lattice_shape(picture)
        return np.column_stack(
            [cv2.resize(feature_map, (columns, rows)).ravel() for feature_map in feature_maps]
        )
