"""Extractor specs, which prevent mixing features that were computed differently."""

import io
from functools import cache, lru_cache
from typing import Self

import numpy as np
from PIL import Image

from ..core.arrays import DECODED_SIDE, Blocks, Matrix, Vector, pool_block
from ..core.digests import compute_key
from ..core.errors import ImageError, InputError, SetupError
from ..core.serialization import Array, ArrayModel
from ..core.settings import Settings
from ..features.extractor import Extractor, Loaded
from ..features.image import Picture
from ..features.networks.runtime import apply_network_settings
from ..features.registry import AnyExtractor
from ..formats.images.decoder import DECODER_VERSION, decode_image

_MAX_FLOAT16 = float(np.finfo(np.float16).max)


class ExtractorSpec(ArrayModel):
    """An extractor's parameters and version, and its blocks for one generated probe image.

    A process uses a spec only if it reproduces those blocks.
    """

    extractor: AnyExtractor
    version: str
    probe: dict[str, Array]

    @classmethod
    def from_extractor(cls, extractor: Extractor, settings: Settings) -> Self:
        """Return the spec of `extractor` for a new training, with the precision and device of `settings`."""
        spec = cls._from_configured(apply_network_settings(extractor, settings), settings)
        if reason := spec._find_storage_error(spec.probe):
            raise InputError(f"the {spec.kind} features of a test image cannot be stored: {reason}.")
        return spec

    @classmethod
    def _from_configured(cls, extractor: Extractor, settings: Settings) -> Self:
        """Return the spec of `extractor` without changing its precision or device."""
        loaded = extractor.load_cached(settings)
        return cls(
            extractor=extractor, version=f"{DECODER_VERSION}-{loaded.version}", probe=_extract_probe(loaded)
        )

    @property
    def kind(self) -> str:
        """The extractor's `kind`, as a recipe names it."""
        return self.extractor.model_dump()["kind"]

    @property
    def identity(self) -> str:
        """A hash of the extractor's parameters and version."""
        return compute_key(self.extractor.model_dump(mode="json"), self.version)

    def compute_local_spec(self, settings: Settings) -> ExtractorSpec:
        """Return the same extractor's spec in this process, ignoring the precision and device of `settings`."""
        return ExtractorSpec._from_configured(self.extractor, settings)

    def is_reproduced(self, settings: Settings) -> bool:
        """Return True if this process has the same version and computes the probe's blocks within the tolerance."""
        local_spec = self.compute_local_spec(settings)
        if local_spec.version != self.version or local_spec.shapes != self.shapes:
            return False
        tolerance = self.extractor.load_cached(settings).tolerance
        pairs = (
            (pool_block(local_spec.probe[name][None]), pool_block(block[None]))
            for name, block in self.probe.items()
        )
        return all(
            np.linalg.norm(actual - expected) <= tolerance * np.linalg.norm(expected)
            for actual, expected in pairs
        )

    def load(self, settings: Settings) -> Loaded:
        """Load the extractor. Raise `SetupError` if this process does not reproduce the spec."""
        if not self.is_reproduced(settings):
            raise SetupError(
                f"this installation does not reproduce the model's {self.kind} features: its weights, "
                "version or CPU differ. Run `kinspace train` to fit the stored judgments again."
            )
        return self.extractor.load_cached(settings)

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of each block for one image."""
        return {name: block.shape for name, block in self.probe.items()}

    def serialize_blocks(self, blocks: Blocks) -> bytes:
        """Return one image's `blocks` in their stored form: concatenated float16. Raise `ImageError` if invalid."""
        if reason := self._find_storage_error(blocks):
            raise ImageError(f"its features cannot be stored: {reason}.")
        return np.concatenate([blocks[name].ravel() for name in self.probe]).astype("<f2").tobytes()

    def _find_storage_error(self, blocks: Blocks) -> str | None:
        """Return the reason why `blocks` cannot be stored, or None if they can."""
        if not blocks:
            return "there is no block"
        for name, shape in self.shapes.items():
            if name not in blocks or blocks[name].shape != shape:
                return f"the block {name} must have the shape {shape} for every image"
            if len(shape) not in (1, 2) or not all(shape):
                return f"the block {name} has the shape {shape}, which is not that of a vector"
            if not float(np.abs(blocks[name]).max()) <= _MAX_FLOAT16:
                return f"the block {name} has a value that is not finite, or is outside ±{_MAX_FLOAT16:,.0f}"
        return None

    def deserialize_blocks(self, rows: list[bytes]) -> dict[str, Matrix]:
        """Return the float16 blocks (images, ...) of `rows`, each a result of `serialize_blocks`."""
        matrix = np.frombuffer(b"".join(rows), "<f2").reshape(len(rows), -1)
        parts = np.split(matrix, np.cumsum([block.size for block in self.probe.values()])[:-1], axis=1)
        return {
            name: part.reshape(-1, *shape)
            for (name, shape), part in zip(self.shapes.items(), parts, strict=True)
        }


def decode_to_picture(data: bytes) -> Picture:
    """Decode the image file `data` at the size that extractors take."""
    return Picture(np.asarray(decode_image(data, DECODED_SIDE)))


@lru_cache(maxsize=64)
def _extract_probe(loaded: Loaded) -> dict[str, Vector]:
    return loaded.extract(decode_to_picture(_generate_probe_image()))


@cache
def _generate_probe_image() -> bytes:
    """Return a PNG with colour noise at several scales, which is large enough to be downscaled."""
    rng = np.random.RandomState(0)
    pixels = np.zeros((256, 320, 3), np.uint8)
    for cell_size in (64, 16, 4):
        cells = rng.randint(85, size=(256 // cell_size, 320 // cell_size, 3), dtype=np.uint8)
        pixels += cells.repeat(cell_size, axis=0).repeat(cell_size, axis=1)
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG", compress_level=0)
    return file.getvalue()
