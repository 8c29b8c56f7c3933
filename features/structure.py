"""Structure features of the foreground: colour and edge covariance, edge directions, spatial layout and hues."""

from typing import Literal

import cv2
import numpy as np

from ..core.arrays import DECODED_SIDE, Matrix, Vector
from ..core.settings import Settings
from .colour import compute_lab_channels
from .derivatives import DERIVATIVE_SIGMAS, compress_range, compute_gaussian_jet
from .extractor import Extractor, Loaded
from .image import Picture

_DIRECTION_BIN_COUNT = 16
_HUE_ANGLES = np.arange(12) * np.pi / 6


class Structure(Extractor):
    """The blocks `covariance`, `directions`, `layout` and `hues`, computed over the foreground."""

    kind: Literal["structure"] = "structure"

    def load(self, settings: Settings) -> Loaded:
        """Return the extraction function."""
        return Loaded(_extract_blocks, version="1")


def _extract_blocks(picture: Picture) -> dict[str, Vector]:
    height, width = picture.compute_grid_shape(DECODED_SIDE**2)
    lab, mask = (
        compute_lab_channels(picture.resize_pixels(height, width)),
        picture.compute_interior_mask(height, width, margin=3),
    )
    lightness, a, b = (channel[mask] for channel in lab)
    responses, directions = [], []
    for sigma in DERIVATIVE_SIGMAS:
        x, y, xx, yy, xy = (derivative[mask] for derivative in compute_gaussian_jet(lab[0], sigma))
        responses += map(compress_range, (np.hypot(x, y), (xx + yy) / 2, np.hypot((xx - yy) / 2, xy)))
        directions.append(_compute_direction_features(x, y))
    # Covariance matrices are best compared by their matrix logarithms (the log-Euclidean metric).
    eigenvalues, eigenvectors = np.linalg.eigh(np.cov([lightness, a, b, *responses]))
    log_covariance = (eigenvectors * np.log(np.maximum(eigenvalues, 0) + 1e-5)) @ eigenvectors.T
    return {
        "covariance": log_covariance[np.triu_indices(len(eigenvectors))],
        "directions": np.concatenate(directions),
        "layout": _compute_layout_features(mask, np.log(lightness + 0.05), responses[3]),
        "hues": _compute_hue_features(a[::7], b[::7]),
    }


def _compute_direction_features(x: Vector, y: Vector) -> Vector:
    """Return the anisotropy of the gradient directions, and the fractions of vertical and horizontal edges."""
    bin_indices = (np.arctan2(y, x) % np.pi * (_DIRECTION_BIN_COUNT / np.pi)).astype(
        int
    ) % _DIRECTION_BIN_COUNT
    histogram = np.bincount(bin_indices, np.hypot(x, y) + 1e-6, _DIRECTION_BIN_COUNT)
    histogram /= histogram.sum()
    anisotropy = np.sqrt(np.r_[np.sort(histogram)[[0, 7, 13, 15]], np.abs(np.fft.rfft(histogram))[1:4]])
    return np.r_[anisotropy, histogram[[0, 15]].sum(), histogram[[7, 8]].sum()]


def _compute_layout_features(mask: Matrix, *channels: Vector) -> Vector:
    """Return the mean of each of `channels` in six zones of `mask`, minus its overall mean.

    Three zones are defined by the distance from the outline, and three are horizontal bands.
    """
    depth = cv2.distanceTransform(np.pad(mask, 1).astype(np.uint8), cv2.DIST_L2, 3)[1:-1, 1:-1][mask]
    rows = np.nonzero(mask)[0]
    depth, relative_y = depth / depth.max(), (rows - rows.min()) / (np.ptp(rows) + 1)
    zones = [depth < 0.15, (depth >= 0.15) & (depth < 0.5), depth >= 0.5]
    zones += [relative_y < 0.25, (relative_y > 0.5) & (relative_y <= 0.75), relative_y > 0.75]
    return np.array(
        [(channel - channel.mean()) @ zone / max(zone.sum(), 1) for channel in channels for zone in zones]
    )


def _compute_hue_features(a: Vector, b: Vector) -> Vector:
    """Return the square roots of the chroma around each of twelve hues, as a fraction of the total and unnormalised."""
    hue_weights = np.exp(4 * (np.cos(np.arctan2(b, a)[:, None] - _HUE_ANGLES) - 1))
    chroma = np.hypot(a, b) @ hue_weights / len(a) + 1e-6
    return np.sqrt(np.r_[chroma / chroma.sum(), chroma])
