"""Shape features of the foreground."""

from typing import Literal

import cv2
import numpy as np

from ..core.arrays import Vector
from ..core.settings import Settings
from .extractor import Extractor, Loaded
from .image import Picture

_CONTOUR_POINT_COUNT = 128
_FREQUENCY_BAND_STARTS = (2, 3, 4, 5, 6, 8, 12, 20, 40)


class Outline(Extractor):
    """`outline`: the size, elongation, convexity and smoothness of the largest foreground object.

    If the image has no uniform background, the object is the whole image.
    """

    kind: Literal["outline"] = "outline"

    def load(self, settings: Settings) -> Loaded:
        """Return the extraction function."""
        return Loaded(lambda picture: {"outline": _compute_shape_features(picture)}, version="1")


def _compute_shape_features(picture: Picture) -> Vector:
    """Return the largest contour's shape ratios, followed by the band energies of its radius function."""
    mask = picture.foreground
    contour = max(cv2.findContours(mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_NONE)[0], key=cv2.contourArea)
    hull = cv2.convexHull(contour)
    area, hull_area = (cv2.contourArea(curve) + 1 for curve in (contour, hull))
    perimeter, hull_perimeter = (cv2.arcLength(curve, True) + 1 for curve in (contour, hull))
    short_side, long_side = sorted(side + 1 for side in cv2.minAreaRect(contour)[1])
    width, height = cv2.boundingRect(contour)[2:]
    ratios = [area / mask.size, area / hull_area, hull_perimeter / perimeter, 4 * np.pi * area / perimeter**2]
    ratios += [
        short_side / long_side,
        area / (short_side * long_side),
        width / (width + height),
        long_side / np.sqrt(mask.size),
    ]

    points = contour[
        np.linspace(0, len(contour), _CONTOUR_POINT_COUNT, endpoint=False).astype(int), 0
    ].astype(float)
    radii = np.linalg.norm(points - points.mean(axis=0), axis=1)
    power_spectrum = np.square(np.abs(np.fft.rfft(radii)) / (radii.sum() + 1))
    return np.r_[ratios, np.add.reduceat(power_spectrum, _FREQUENCY_BAND_STARTS) ** 0.25]
