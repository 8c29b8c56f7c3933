"""Colour features of the foreground, and the conversion from sRGB to CIELAB."""

from collections.abc import Iterable
from typing import Literal

import cv2
import numpy as np

from ..core.arrays import Matrix, Tensor, Vector
from ..core.settings import Settings
from .extractor import Extractor, Loaded
from .image import CellFeatures, Picture, compute_histograms

_HSV_BINS = (8, 4, 4)
_QUANTILES = np.array([0.05, 0.25, 0.5, 0.75, 0.95])
_LEVELS = np.arange(256)
_SRGB_TO_LINEAR = np.where(
    _LEVELS <= 10, _LEVELS / 255 / 12.92, ((_LEVELS / 255 + 0.055) / 1.055) ** 2.4
).astype(np.float32)
_RGB_TO_XYZ = np.array([[0.4339, 0.3762, 0.1899], [0.2126, 0.7152, 0.0722], [0.0177, 0.1095, 0.8728]])
"""The matrix from linear sRGB to XYZ, normalised by the sRGB white point."""
_XYZ_TO_LAB = np.array([[0, 116 * 2.55, 0, -16 * 2.55], [500, -500, 0, 128], [0, 200, -200, 128]])


class Colour(Extractor):
    """Global colour features of the foreground.

    `hsv` is the square root of a histogram. `lab` has each channel's mean, standard deviation and quantiles.
    """

    kind: Literal["colour"] = "colour"

    def load(self, settings: Settings) -> Loaded:
        """Return the extraction function, with support for pooling over regions."""
        return Loaded(_extract_blocks, version="1", cells=_extract_cells)


def compute_lab_channels(pixels: Tensor) -> list[Matrix]:
    """Return the L, a and b channels of 8-bit sRGB `pixels`, each of shape (height, width).

    L is in [0, 1]. a and b are centred on 0 and amplified, because most images use little of their range.
    """
    lightness, *opponent_channels = cv2.split(_convert_to_lab(pixels).astype(np.float32))
    return [lightness / 255, *((channel - 128) / 64 for channel in opponent_channels)]


def _extract_blocks(picture: Picture) -> dict[str, Vector]:
    return {"hsv": _compute_hsv_histogram(picture), "lab": _compute_lab_statistics(picture)}


def _extract_cells(picture: Picture) -> CellFeatures:
    """Return the blocks, with a function that pools them over regions. Each pixel is one cell."""
    hsv = cv2.cvtColor(picture.downscaled_pixels, cv2.COLOR_RGB2HSV_FULL).astype(int) * _HSV_BINS // 256
    bin_indices, lab = (
        np.array(np.ravel_multi_index(hsv.reshape(-1, 3).T, _HSV_BINS)),
        _convert_to_lab(picture.downscaled_pixels),
    )

    def pool_regions(region_weights: Matrix) -> dict[str, Matrix]:
        channels = np.stack(
            [compute_histograms(region_weights, channel, 256) for channel in cv2.split(lab)], axis=1
        )
        return {
            "hsv": np.sqrt(compute_histograms(region_weights, bin_indices, int(np.prod(_HSV_BINS)))),
            "lab": np.array([_summarize_histograms(counts) for counts in channels]),
        }

    return CellFeatures(_extract_blocks(picture), picture.foreground, pool_regions)


def _compute_hsv_histogram(picture: Picture) -> Vector:
    hsv = cv2.cvtColor(picture.downscaled_pixels, cv2.COLOR_RGB2HSV_FULL)
    counts = cv2.calcHist([hsv], [0, 1, 2], picture.foreground, _HSV_BINS, [0, 256] * 3).ravel()
    return np.sqrt(counts / counts.sum())


def _convert_to_lab(pixels: Tensor) -> Tensor:
    """Convert 8-bit sRGB `pixels` to 8-bit CIELAB with OpenCV's scaling.

    OpenCV's own conversion is avoided because its first call takes a quarter of a second.
    """
    xyz = cv2.transform(cv2.LUT(pixels, _SRGB_TO_LINEAR), _RGB_TO_XYZ)
    return cv2.convertScaleAbs(
        cv2.transform(np.where(xyz > 0.008856, np.cbrt(xyz), 7.787 * xyz + 4 / 29), _XYZ_TO_LAB)
    )


def _compute_lab_statistics(picture: Picture) -> Vector:
    lab = _convert_to_lab(picture.downscaled_pixels)
    return _summarize_histograms(
        cv2.calcHist([lab], [channel], picture.foreground, [256], [0, 256]).ravel() for channel in range(3)
    )


def _summarize_histograms(channel_histograms: Iterable[Vector]) -> Vector:
    """Return the mean, standard deviation and quantiles of L, a and b, from their 256-bin histograms."""
    statistics = []
    for counts, offset in zip(channel_histograms, (0, 128, 128), strict=True):
        frequencies = counts / counts.sum(dtype=np.float64)
        mean = frequencies @ _LEVELS
        # Interpolation within a level keeps the quantiles stable when an image is re-encoded.
        quantiles = np.interp(_QUANTILES, np.cumsum(frequencies), _LEVELS + 0.5)
        statistics += [mean - offset, np.sqrt(frequencies @ (_LEVELS - mean) ** 2), *(quantiles - offset)]
    return np.array(statistics) / 255
