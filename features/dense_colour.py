"""Local colour descriptors on a lattice."""

from typing import Literal

import cv2
import numpy as np

from ..core.arrays import Matrix
from ..core.settings import Settings
from .colour import compute_lab_channels
from .dense import DenseExtractor
from .extractor import Loaded
from .image import Picture


class DenseColour(DenseExtractor):
    """`dense-colour`: the mean and standard deviation of L, a and b in a narrow and a wide Gaussian window."""

    kind: Literal["dense-colour"] = "dense-colour"

    def load(self, settings: Settings) -> Loaded:
        """Return the extraction function."""
        return Loaded(
            lambda picture: {"dense-colour": self.build_block(picture, self._compute_descriptors(picture))},
            version="1",
        )

    def _compute_descriptors(self, picture: Picture) -> Matrix:
        feature_maps = []
        for channel in compute_lab_channels(self.resize_picture(picture)):
            for sigma in (1.5, 5):
                mean, mean_square = (
                    cv2.GaussianBlur(plane, (0, 0), sigma) for plane in (channel, channel * channel)
                )
                feature_maps += [mean, np.sqrt(np.maximum(mean_square - mean * mean, 0))]
        return self.sample_maps(picture, feature_maps)
