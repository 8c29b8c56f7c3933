"""SIFT descriptors on a lattice."""

from typing import Literal

import cv2
import numpy as np
from pydantic import Field

from ..core.arrays import Matrix
from ..core.settings import Settings
from .dense import DenseExtractor
from .extractor import Loaded
from .image import Picture

_PATCH_SIDE_PER_KEYPOINT_SIZE = 6


class DenseSift(DenseExtractor):
    """`dense-sift`: upright RootSIFT descriptors, which are the square roots of L1-normalised descriptors."""

    kind: Literal["dense-sift"] = "dense-sift"
    places: int = Field(default=256, ge=16, le=4096)
    patch: int = Field(default=16, ge=8, le=64)
    """The side length of the patch that a descriptor covers, in pixels."""

    def load(self, settings: Settings) -> Loaded:
        """Return the extraction function."""
        return Loaded(
            lambda picture: {"dense-sift": self.build_block(picture, self._compute_descriptors(picture))},
            version="1",
        )

    def _compute_descriptors(self, picture: Picture) -> Matrix:
        grey = cv2.cvtColor(self.resize_picture(picture), cv2.COLOR_RGB2GRAY)
        centres = self.compute_centres(picture) * grey.shape[::-1] - 0.5
        keypoints = [
            cv2.KeyPoint(x, y, self.patch / _PATCH_SIDE_PER_KEYPOINT_SIZE, 0) for x, y in centres.tolist()
        ]
        descriptors = np.asarray(cv2.SIFT.create(sigma=0.8).compute(grey, keypoints)[1])
        return np.sqrt(descriptors / np.maximum(descriptors.sum(axis=1, keepdims=True), 1))
