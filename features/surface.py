"""Surface statistics of the foreground, which measure gloss, grain and colourfulness."""

from typing import Literal

import cv2
import numpy as np

from ..core.arrays import DECODED_SIDE, Matrix, Vector
from ..core.settings import Settings
from .colour import compute_lab_channels
from .extractor import Extractor, Loaded
from .image import Picture


class Surface(Extractor):
    """The blocks `bands`, `grains` and `chroma`, computed over the foreground."""

    kind: Literal["surface"] = "surface"

    def load(self, settings: Settings) -> Loaded:
        """Return the extraction function."""
        return Loaded(_extract_blocks, version="1")


def _extract_blocks(picture: Picture) -> dict[str, Vector]:
    height, width = picture.compute_grid_shape(DECODED_SIDE**2)
    lab, mask = (
        compute_lab_channels(picture.resize_pixels(height, width)),
        picture.compute_interior_mask(height, width, margin=3),
    )
    return {
        "bands": _compute_band_features(lab, mask),
        "grains": _compute_grain_features(lab[0], mask),
        "chroma": _compute_chroma_features(lab, mask),
    }


def _compute_band_features(lab: list[Matrix], mask: Matrix) -> Vector:
    """Return each channel's standard deviation, skewness and kurtosis, and the lightness contrast, in five octaves."""
    statistics, finer, brightness = [], [channel[mask] for channel in lab], lab[0][mask].mean() + 0.02
    for sigma in (0.7, 1.4, 2.8, 5.6, 11):
        weight = cv2.GaussianBlur(mask.astype(np.float32), (0, 0), sigma)[mask]
        coarser = [cv2.GaussianBlur(channel * mask, (0, 0), sigma)[mask] / weight for channel in lab]
        bands = np.array(finer, float) - coarser
        deviations = bands.std(axis=1) + 1e-4
        standardized = bands / deviations[:, None]
        squares = standardized * standardized
        statistics += [*np.log(deviations), *np.arcsinh((squares * standardized).mean(axis=1))]
        statistics += [*np.log((squares * squares).mean(axis=1) + 1), np.log(deviations[0] / brightness)]
        finer = coarser
    return np.array(statistics)


def _compute_grain_features(lightness: Matrix, mask: Matrix) -> Vector:
    """Return log statistics of the top-hat and black-hat responses (light and dark spots) at four sizes."""
    responses = [
        cv2.morphologyEx(lightness, operation, np.ones((side, side), np.uint8))[mask]
        for side in (3, 5, 9, 17)
        for operation in (cv2.MORPH_TOPHAT, cv2.MORPH_BLACKHAT)
    ]
    return np.log(
        np.r_[np.mean(responses, axis=1), np.quantile(responses, (0.5, 0.9, 0.99), axis=1).ravel()] + 2e-3
    )


def _compute_chroma_features(lab: list[Matrix], mask: Matrix) -> Vector:
    """Return chroma and saturation quantiles, the chroma-normalised mean of a and b, and channel correlations."""
    pixels = np.array([channel[mask] for channel in lab], float)
    chroma = np.hypot(pixels[1], pixels[2])
    quantiles = np.sqrt(np.quantile([chroma, chroma / (pixels[0] + 0.1)], (0.1, 0.5, 0.9), axis=1))
    covariance = np.cov(pixels)
    deviations = np.sqrt(covariance.diagonal()) + 1e-4
    correlations = (covariance / np.outer(deviations, deviations))[np.triu_indices(3, 1)]
    return np.r_[quantiles.ravel(), pixels[1:].mean(axis=1) / (chroma.mean() + 0.03), correlations]
