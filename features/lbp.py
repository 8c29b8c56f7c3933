"""Rotation-invariant uniform local binary patterns, on a circle of any radius."""

from typing import ClassVar, Literal

import numpy as np
from pydantic import Field

from ..core.arrays import Matrix, Tensor, Vector
from ..core.settings import Settings
from .extractor import Loaded, SquareExtractor, resize_drawing
from .image import Picture


class Lbp(SquareExtractor):
    """`lbp-RADIUS-POINTS`: the fraction of the pixels with each of `points` + 2 patterns."""

    kind: Literal["lbp"] = "lbp"
    radius: int = Field(1, ge=1, le=8)
    points: int | None = Field(None, ge=4, le=64)
    """The number of points on the circle. The default is 8 times `radius`."""
    name_parameters: ClassVar[tuple[str, ...]] = ("radius", "points")

    @property
    def _point_count(self) -> int:
        return self.points or 8 * self.radius

    def load(self, settings: Settings) -> Loaded:
        """Return the extraction function."""
        name = f"lbp-{self.radius}-{self._point_count}"
        return Loaded(lambda picture: {name: self._compute_histogram(picture)}, version="1")

    def draw_visualization(self, picture: Picture) -> Tensor:
        """Draw each pixel's pattern as a grey level, from black for bright spots to white for non-uniform patterns."""
        return resize_drawing(self._compute_patterns(picture) * 255 / (self._point_count + 1))

    def _compute_patterns(self, picture: Picture) -> Matrix:
        from skimage.feature import local_binary_pattern

        patterns = local_binary_pattern(
            self.resize_to_grey_square(picture), self._point_count, self.radius, "uniform"
        )
        # scikit-image treats pixels outside the image as black, so the border is cropped.
        interior = slice(self.radius, -self.radius)
        return patterns[interior, interior].astype(np.intp)

    def _compute_histogram(self, picture: Picture) -> Vector:
        patterns = self._compute_patterns(picture).ravel()
        return np.bincount(patterns, minlength=self._point_count + 2) / len(patterns)
