"""A scikit-learn transformer that runs feature extractors."""

from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, TransformerMixin

from ..core.arrays import Tensor, Vector, stack_blocks
from ..core.errors import InputError
from ..core.settings import count_usable_cores, read_settings
from .colour import Colour
from .dinov2 import Dinov2
from .extractor import Extractor
from .image import Picture
from .networks.runtime import apply_network_settings
from .texture import Texture


class ImageFeatures(TransformerMixin, BaseEstimator):
    """Transform (height, width, 3) arrays of 8-bit sRGB into a data frame with columns named `block[index]`.

    `extractors` defaults to those of the default recipe. The transformer is stateless, and uses all usable cores.
    """

    def __init__(self, extractors: Sequence[Extractor] | None = None) -> None:
        self.extractors = extractors

    def fit(self, X: Any, y: Any = None) -> Self:
        """Return the transformer unchanged, because it has nothing to fit."""
        return self

    def transform(self, X: Iterable[Tensor]) -> pd.DataFrame:
        """Return the features of the images in `X`, of shape (n_images, n_features)."""
        settings = read_settings()
        extractors = self.extractors or (Dinov2(), Colour(), Texture())
        loaded_extractors = [
            apply_network_settings(extractor, settings).load_cached(settings) for extractor in extractors
        ]

        def extract_blocks(image: Tensor) -> dict[str, Vector]:
            pixels = np.asarray(image)
            if pixels.dtype != np.uint8 or pixels.shape[2:] != (3,) or not pixels.size:
                raise InputError(
                    "an image must be a (height, width, 3) array of uint8. ImageDecoder reads files."
                )
            picture = Picture(pixels)
            return {
                name: block for loaded in loaded_extractors for name, block in loaded.extract(picture).items()
            }

        with ThreadPoolExecutor(count_usable_cores(settings)) as executor:
            image_blocks = list(executor.map(extract_blocks, X))
        if not image_blocks:
            raise InputError("X contains no images.")
        blocks = stack_blocks(image_blocks)
        columns = [f"{name}[{index}]" for name, block in blocks.items() for index in range(block.shape[1])]
        return pd.DataFrame(np.concatenate(list(blocks.values()), axis=1, dtype=np.float32), columns=columns)

    def __sklearn_is_fitted__(self) -> bool:
        return True
