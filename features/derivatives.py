"""Gaussian derivative features: the rotation-invariant strength of edges, blobs and ridges at several scales."""

from typing import Literal

import cv2
import numpy as np

from ..core.arrays import Matrix, Tensor
from ..core.settings import Settings
from .colour import compute_lab_channels
from .dense import DenseExtractor
from .extractor import Loaded
from .image import Picture

DERIVATIVE_SIGMAS = (0.6, 1.2, 2.4, 4.8)
_QUANTILES = (0.02, 0.25, 0.5, 0.75, 0.98)


class Derivatives(DenseExtractor):
    """Gaussian derivative responses.

    `dense-derivatives` has the responses at each lattice point. `derivatives` and `orientation` have their statistics
    over the foreground.
    """

    kind: Literal["derivatives"] = "derivatives"

    def load(self, settings: Settings) -> Loaded:
        """Return the extraction function."""
        return Loaded(self._extract_blocks, version="1")

    def _extract_blocks(self, picture: Picture) -> dict[str, Tensor]:
        lightness, *opponent_channels = compute_lab_channels(self.resize_picture(picture))
        mask = picture.compute_interior_mask(*lightness.shape[:2], margin=4)
        feature_maps, orientation = [], []
        for sigma in DERIVATIVE_SIGMAS:
            x, y, xx, yy, xy = compute_gaussian_jet(lightness, sigma)
            mean_curvature, anisotropy = (xx + yy) / 2, np.hypot((xx - yy) / 2, xy)
            chroma = np.sqrt(
                sum(
                    np.square(derivative)
                    for channel in opponent_channels
                    for derivative in compute_gaussian_jet(channel, sigma)[:2]
                )
            )
            feature_maps += [
                compress_range(response)
                for response in (
                    np.hypot(x, y),
                    mean_curvature + anisotropy,
                    mean_curvature - anisotropy,
                    chroma,
                )
            ]
            orientation += _compute_coherence(x, y, sigma, mask)
        values = np.array([response[mask][::2] for response in feature_maps])
        statistics = [values.mean(axis=1), values.std(axis=1), *np.quantile(values, _QUANTILES, axis=1)]
        return {
            "dense-derivatives": self.build_block(picture, self.sample_maps(picture, feature_maps)),
            "derivatives": np.concatenate(statistics),
            "orientation": np.array(orientation),
        }


def compute_gaussian_jet(channel: Matrix, sigma: float) -> list[Matrix]:
    """Return the Gaussian derivatives of `channel` in x, y, xx, yy and xy.

    Each is multiplied by `sigma` to the power of its order, so that different scales are comparable.
    """
    smoothed = cv2.GaussianBlur(channel, (0, 0), sigma)
    return [
        cv2.Sobel(smoothed, cv2.CV_32F, dx, dy, scale=sigma ** (dx + dy) / (8 if dx + dy == 1 else 4))
        for dx, dy in ((1, 0), (0, 1), (2, 0), (0, 2), (1, 1))
    ]


def compress_range(values: Matrix) -> Matrix:
    """Compress the dynamic range of `values` with an inverse hyperbolic sine."""
    return np.arcsinh(values * 100) / 4


def _compute_coherence(x: Matrix, y: Matrix, sigma: float, mask: Matrix) -> list[float]:
    """Return the orientation coherence of the gradients in small windows, in large windows and in all of `mask`."""
    structure_tensor = [component * mask for component in (x * x - y * y, 2 * x * y, x * x + y * y)]
    coherences = []
    for radius in (3, 10):
        side = 2 * round(radius * sigma) + 1
        cosine, sine, total = (cv2.blur(component, (side, side))[mask] for component in structure_tensor)
        coherences.append(float(np.hypot(cosine, sine).sum() / (total.sum() + 1e-6)))
    cosine, sine, total = (float(component.sum()) for component in structure_tensor)
    return [*coherences, float(np.hypot(cosine, sine)) / (total + 1e-6)]
