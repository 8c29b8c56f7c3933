"""Texture features of the foreground, based on local binary patterns."""

from collections.abc import Iterator
from typing import Literal

import cv2
import numpy as np

from ..core.arrays import Matrix, Vector
from ..core.settings import Settings
from .extractor import Extractor, Loaded
from .image import CellFeatures, Picture, compute_histograms

_NEIGHBOUR_OFFSETS = [(-1, -1), (-1, 0), (-1, 1), (0, 1), (1, 1), (1, 0), (1, -1), (0, -1)]
_BITS = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1)
_PATTERN_BY_CODE = np.where(
    (np.roll(_BITS, 1, axis=1) != _BITS).sum(axis=1) <= 2, _BITS.sum(axis=1), 9
).astype(int)


class Texture(Extractor):
    """`lbp`: square roots of histograms of rotation-invariant uniform patterns, at three scales."""

    kind: Literal["texture"] = "texture"

    def load(self, settings: Settings) -> Loaded:
        """Return the extraction function, with support for pooling over regions."""
        return Loaded(_extract_blocks, version="1", cells=_extract_cells)


def compute_pattern_histogram(grey: Matrix, mask: Matrix, step: int) -> Vector:
    """Return the fraction of the pixels in `mask` whose 8 neighbours at distance `step` form each of 10 patterns.

    Patterns 0 to 8 have one arc of that many neighbours that are at least as bright as the pixel. Pattern 9 includes
    all others.
    """
    counts = cv2.calcHist([_compute_codes(grey, step)], [0], mask, [256], [0, 256]).ravel()
    return np.bincount(_PATTERN_BY_CODE, counts, 10) / counts.sum()


def _extract_blocks(picture: Picture) -> dict[str, Vector]:
    scale_histograms = [
        compute_pattern_histogram(grey, picture.foreground, step) for grey, step in _iter_scales(picture)
    ]
    return {"lbp": np.sqrt(np.concatenate(scale_histograms))}


def _extract_cells(picture: Picture) -> CellFeatures:
    """Return the blocks, with a function that pools them over regions. Each pixel is one cell."""
    patterns = [_PATTERN_BY_CODE[_compute_codes(grey, step)] for grey, step in _iter_scales(picture)]
    return CellFeatures(
        _extract_blocks(picture),
        picture.foreground,
        lambda region_weights: {
            "lbp": np.sqrt(
                np.hstack(
                    [compute_histograms(region_weights, scale_patterns, 10) for scale_patterns in patterns]
                )
            )
        },
    )


def _iter_scales(picture: Picture) -> Iterator[tuple[Matrix, int]]:
    """Yield the greyscale image, increasingly blurred, with the neighbour distance for each scale."""
    grey = cv2.cvtColor(picture.downscaled_pixels, cv2.COLOR_RGB2GRAY)
    for step in (1, 2, 4):
        yield grey, step
        grey = cv2.GaussianBlur(grey, (0, 0), step)


def _compute_codes(grey: Matrix, step: int) -> Matrix:
    """Return each pixel's 8-bit code, with a bit set for each neighbour that is at least as bright."""
    height, width = grey.shape
    padded = cv2.copyMakeBorder(grey, step, step, step, step, cv2.BORDER_REFLECT_101)
    codes = np.zeros_like(grey)
    for dy, dx in _NEIGHBOUR_OFFSETS:
        top, left = step * (1 + dy), step * (1 + dx)
        codes += codes + (padded[top : top + height, left : left + width] >= grey)
    return codes
