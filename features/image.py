"""A decoded image with its foreground mask, and the pooling of features over regions of it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import cv2
import numpy as np

from ..core.arrays import Matrix, Tensor

_DOWNSCALED_SIDE = 128
_MIN_INTERIOR_PIXELS = 16
_BACKGROUND_TOLERANCE = 12
_MIN_UNIFORM_BORDER_FRACTION = 0.9
_MIN_FOREGROUND_FRACTION = 0.02


class Picture:
    """A decoded image, which caches the derived arrays that several extractors use."""

    def __init__(self, pixels: Tensor) -> None:
        """Wrap `pixels`, an 8-bit sRGB array of shape (height, width, 3)."""
        self.pixels = pixels

    def compute_grid_shape(self, cell_count: int, max_aspect_ratio: float = 4) -> tuple[int, int]:
        """Return (rows, columns) with about `cell_count` cells, in the image's aspect ratio.

        The aspect ratio is limited to `max_aspect_ratio`.
        """
        height, width = self.pixels.shape[:2]
        aspect_ratio = min(max(width / height, 1 / max_aspect_ratio), max_aspect_ratio)
        short_side = max(1, round((cell_count / max(aspect_ratio, 1 / aspect_ratio)) ** 0.5))
        long_side = round(cell_count / short_side)
        return (short_side, long_side) if aspect_ratio >= 1 else (long_side, short_side)

    def resize_pixels(self, height: int, width: int) -> Tensor:
        """Return the pixels resized to shape (height, width, 3)."""
        is_downscaling = height <= self.pixels.shape[0] and width <= self.pixels.shape[1]
        interpolation = cv2.INTER_AREA if is_downscaling else cv2.INTER_LINEAR
        return cv2.resize(self.pixels, (width, height), interpolation=interpolation)

    def compute_interior_mask(self, height: int, width: int, margin: int) -> Matrix:
        """Return the foreground as a boolean (height, width) mask, eroded by `margin` pixels.

        The erosion removes the outline, a strong edge that carries no information about the surface. If too few pixels
        remain, the mask covers the whole image.
        """
        mask = cv2.resize(self.foreground, (width, height), interpolation=cv2.INTER_NEAREST)
        interior = cv2.erode(mask, np.ones((2 * margin + 1,) * 2, np.uint8)).astype(bool)
        return interior if interior.sum() >= _MIN_INTERIOR_PIXELS else np.ones_like(interior)

    @cached_property
    def downscaled_pixels(self) -> Tensor:
        """The image resized to a fixed area, so that colour and texture features do not depend on its resolution."""
        return self.resize_pixels(*self.compute_grid_shape(_DOWNSCALED_SIDE**2))

    @cached_property
    def foreground(self) -> Matrix:
        """A mask over `downscaled_pixels`: 0 on a uniform background that is connected to the border, otherwise 1."""
        pixels = self.downscaled_pixels
        full_mask = np.ones(pixels.shape[:2], np.uint8)
        border = np.concatenate([pixels[0], pixels[-1], pixels[:, 0], pixels[:, -1]])
        background_colour = np.median(border, axis=0)
        if (
            np.abs(border - background_colour).max(axis=1) <= _BACKGROUND_TOLERANCE
        ).mean() < _MIN_UNIFORM_BORDER_FRACTION:
            return full_mask
        background_mask = cv2.inRange(
            pixels, background_colour - _BACKGROUND_TOLERANCE, background_colour + _BACKGROUND_TOLERANCE
        )
        padded = np.pad(background_mask, 1, constant_values=255)
        cv2.floodFill(padded, None, (0, 0), (1,))
        mask = (padded[1:-1, 1:-1] != 1).astype(np.uint8)
        return mask if mask.mean() >= _MIN_FOREGROUND_FRACTION else full_mask


@dataclass(frozen=True)
class CellFeatures:
    """An extractor's features per lattice cell, from which its blocks can be pooled over any region."""

    blocks: Mapping[str, Tensor]
    """The blocks of the whole image, as `Loaded.extract` returns them."""
    weights: Matrix
    """The weight of each cell in the whole image's blocks, of shape (rows, columns)."""
    pool: Callable[[Matrix], Mapping[str, Matrix]]
    """Maps weights of shape (n_regions, n_cells), whose rows sum to 1, to the blocks that are sums over cells."""

    def pool_over_regions(self, regions: Tensor) -> Mapping[str, Matrix]:
        """Return the blocks pooled over each of `regions`, each of shape (n_regions, length).

        `regions` is (n_regions, rows, columns) with values in [0, 1], on any lattice over the image.
        """
        # A region without any foreground gets the whole image's blocks.
        region_weights = (resample_regions(regions, self.weights.shape) + 1e-12) * self.weights
        region_weights = region_weights.reshape(len(regions), -1)
        return self.pool(region_weights / region_weights.sum(axis=1, keepdims=True))

    def add_name_suffix(self, suffix: str) -> Self:
        """Return a copy with `suffix` appended to every block name."""

        def rename_blocks(blocks: Mapping[str, Tensor]) -> dict[str, Tensor]:
            return {name + suffix: block for name, block in blocks.items()}

        return type(self)(
            rename_blocks(self.blocks),
            self.weights,
            lambda region_weights: rename_blocks(self.pool(region_weights)),
        )


def resample_regions(regions: Tensor, lattice_shape: tuple[int, ...]) -> Tensor:
    """Return the fraction of each cell of a lattice of `lattice_shape` that each of `regions` covers."""
    row_overlaps, column_overlaps = map(_compute_overlaps, lattice_shape, regions.shape[-2:], strict=True)
    return row_overlaps @ regions @ column_overlaps.T


def _compute_overlaps(target_count: int, source_count: int) -> Matrix:
    """Return the fraction of each target interval that each source interval covers, as (n_target, n_source)."""
    edges = np.linspace(0, target_count, source_count + 1) - np.arange(target_count)[:, None]
    return np.diff(np.clip(edges, 0, 1), axis=1)


def compute_histograms(region_weights: Matrix, bin_indices: Matrix, bin_count: int) -> Matrix:
    """Return one weighted histogram per region, of shape (n_regions, bin_count).

    `region_weights` is (n_regions, n_cells), and `bin_indices` has the bin of each cell.
    """
    return np.array([np.bincount(bin_indices.ravel(), weights, bin_count) for weights in region_weights])
