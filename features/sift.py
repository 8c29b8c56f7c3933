"""SIFT descriptors at an image's strongest keypoints."""

from typing import Literal

import cv2
import numpy as np
from pydantic import Field

from ..core.arrays import Matrix, Tensor
from ..core.settings import Settings
from .extractor import DRAWING_SIDE, Loaded, SquareExtractor, resize_drawing
from .image import Picture

_OCTAVE_LAYER_COUNT = 3
_DESCRIPTOR_LENGTH = 128
_DESCRIPTOR_NORM = 512
"""The L2 norm of OpenCV's descriptors, whose elements are integers up to 255."""
_KEYPOINT_COLOUR = (255, 200, 0)


class Sift(SquareExtractor):
    """`sift-points`: a descriptor of unit length for each keypoint, strongest first, for a bag of words."""

    kind: Literal["sift"] = "sift"
    peak: float = Field(10.0, ge=0, le=255)
    """The minimum difference of Gaussians at a keypoint, in grey levels, as in VLFeat."""
    edge: float = Field(10.0, ge=1, le=100_000)
    """The maximum ratio of a keypoint's two principal curvatures."""
    keypoints: int = Field(128, ge=1, le=1024)

    def load(self, settings: Settings) -> Loaded:
        """Return the extraction function."""
        # A keypoint near a threshold may be detected on one CPU and not on another.
        return Loaded(
            lambda picture: {"sift-points": self._compute_block(picture)}, version="1", tolerance=0.1
        )

    def draw_visualization(self, picture: Picture) -> Tensor:
        """Draw each keypoint as a circle of its size, with a radius that shows its orientation."""
        scale = DRAWING_SIDE / self.size
        points = [
            cv2.KeyPoint(
                (point.pt[0] + 0.5) * scale, (point.pt[1] + 0.5) * scale, point.size * scale, point.angle
            )
            for point in self._detect_keypoints(picture)[0]
        ]
        canvas = resize_drawing(self.resize_to_grey_square(picture) * 0.7)
        return cv2.drawKeypoints(
            canvas, points, canvas, _KEYPOINT_COLOUR, cv2.DRAW_MATCHES_FLAGS_DRAW_RICH_KEYPOINTS
        )

    def _detect_keypoints(self, picture: Picture) -> tuple[list[cv2.KeyPoint], Matrix]:
        """Return at most `keypoints` keypoints by descending response, and their unit-length descriptors."""
        # OpenCV's threshold is for grey levels in [0, 1], and is divided by the number of layers per octave.
        sift = cv2.SIFT.create(
            nOctaveLayers=_OCTAVE_LAYER_COUNT,
            contrastThreshold=self.peak / 255 * _OCTAVE_LAYER_COUNT,
            edgeThreshold=self.edge,
            enable_precise_upscale=True,
        )
        points, descriptors = sift.detectAndCompute(self.resize_to_grey_square(picture), None)
        if not points:
            return [], np.zeros((0, _DESCRIPTOR_LENGTH))
        sort_keys = [(-point.response, *point.pt, point.size, point.angle) for point in points]
        selected_indices = sorted(range(len(points)), key=sort_keys.__getitem__)[: self.keypoints]
        return [points[index] for index in selected_indices], descriptors[selected_indices] / _DESCRIPTOR_NORM

    def _compute_block(self, picture: Picture) -> Matrix:
        points, descriptors = self._detect_keypoints(picture)
        centres = np.reshape([point.pt for point in points], (-1, 2)) + 0.5
        return self.build_descriptor_block(centres, descriptors, self.keypoints)
