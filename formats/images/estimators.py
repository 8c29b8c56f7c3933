"""The image decoder as a scikit-learn transformer, for the first step of a pipeline."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, TransformerMixin

from ...core.arrays import DECODED_SIDE, Tensor
from ...core.errors import ImageError
from .decoder import decode_image


class ImageDecoder(TransformerMixin, BaseEstimator):
    """Decode paths or file contents to (height, width, 3) sRGB arrays with an area of at most `side` squared."""

    def __init__(self, side: int = DECODED_SIDE) -> None:
        self.side = side

    def fit(self, X: Any, y: Any = None) -> Self:
        """Return `self` unchanged: the decoder is stateless."""
        return self

    def transform(self, X: Iterable[str | os.PathLike[str] | bytes]) -> list[Tensor]:
        """Return one uint8 array for each file in `X`. Raise ImageError naming the first undecodable file."""
        images = []
        for index, file in enumerate(X):
            try:
                images.append(
                    np.asarray(
                        decode_image(file if isinstance(file, bytes) else Path(file).read_bytes(), self.side)
                    )
                )
            except ImageError as error:
                raise ImageError(
                    f"{f'image {index}' if isinstance(file, bytes) else file}: {error}"
                ) from error
        return images

    def __sklearn_is_fitted__(self) -> bool:
        return True
