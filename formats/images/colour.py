"""Conversion of pixels of any bit depth, transparency and colour space to 8-bit sRGB.

The colour space comes from an ICC profile, from PNG's gAMA and cHRM chunks, or from H.273 code points.
"""

import io
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache, partial

import numpy as np
from PIL import Image, ImageCms
from PIL.ExifTags import Base

from ...core.arrays import Matrix, Vector

BACKGROUND = "white"

_STRIP_PIXELS = 2**19
_WHITE_IS_ZERO = 0
_SIGNED_SAMPLE_FORMAT = 2

# The xy chromaticities of white, red, green and blue.
_SRGB_PRIMARIES = (0.3127, 0.329, 0.64, 0.33, 0.3, 0.6, 0.15, 0.06)
_PRIMARIES = {
    9: (0.3127, 0.329, 0.708, 0.292, 0.17, 0.797, 0.131, 0.046),  # BT.2020
    11: (0.314, 0.351, 0.68, 0.32, 0.265, 0.69, 0.15, 0.06),  # DCI-P3
    12: (0.3127, 0.329, 0.68, 0.32, 0.265, 0.69, 0.15, 0.06),  # Display P3
}
_BRADFORD = np.array([[0.8951, 0.2664, -0.1614], [-0.7502, 1.7135, 0.0367], [0.0389, -0.0685, 1.0296]])
_WHITE_NITS = 203
_HLG_WHITE = 0.265

# Pillow reads neither PNG's cICP chunk nor AVIF's colour box. Both come before the pixels.
_CODE_POINT_PATTERNS = {
    "PNG": re.compile(rb"\0\0\0\x04cICP(.)(.)|IDAT", re.DOTALL),
    "AVIF": re.compile(rb"\0\0\0\x13colrnclx(..)(..)|mdat", re.DOTALL),
}


def flatten_image(image: Image.Image, raw_mode: str, factors: tuple[int, int]) -> Image.Image:
    """Return `image` in 8-bit L, RGB, CMYK or LAB, composited over `BACKGROUND` and reduced by integer `factors`.

    `raw_mode` is Pillow's raw mode for a PNG's samples, and is empty for other formats.
    """
    flatten = _select_flattener(image, raw_mode)
    if flatten is None:
        return image.reduce(factors)
    strips = [flatten(strip).reduce(factors) for strip in _iter_strips(image, factors[1])]
    result = Image.new(strips[0].mode, (strips[0].width, sum(strip.height for strip in strips)))
    for index, strip in enumerate(strips):
        result.paste(strip, (0, index * strips[0].height))
    return result


def _select_flattener(image: Image.Image, raw_mode: str) -> Callable[[Image.Image], Image.Image] | None:
    """Return the function that converts a strip of `image` to opaque 8-bit pixels, or None if none is needed."""
    if image.mode.startswith(("I", "F")):
        return partial(_scale_to_eight_bits, image, *_get_black_and_white_levels(image))
    if image.has_transparency_data:
        return partial(_composite_over_background, raw_mode)
    if image.mode in ("L", "RGB", "CMYK", "LAB"):
        return None
    return lambda strip: strip.convert("L" if image.mode == "1" else "RGB")


def _composite_over_background(raw_mode: str, image: Image.Image) -> Image.Image:
    # Pillow converts a PNG's samples to 8 bits, but leaves its transparent colour at the file's depth.
    transparent_colour = image.info.get("transparency")
    if raw_mode == "RGB;16B" and isinstance(transparent_colour, tuple):
        image.info["transparency"] = tuple(level >> 8 for level in transparent_colour)
    elif (
        raw_mode in ("L;2", "L;4")
        and isinstance(transparent_colour, int)
        and transparent_colour <= (max_level := 2 ** int(raw_mode[2]) - 1)
    ):
        image.info["transparency"] = transparent_colour * 255 // max_level

    mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    layer = image if image.mode == f"{mode}A" else image.convert(f"{mode}A")
    result = Image.new(mode, image.size, BACKGROUND)
    result.paste(layer, mask=layer)
    return result


def _scale_to_eight_bits(image: Image.Image, black: float, white: float, strip: Image.Image) -> Image.Image:
    """Rescale a strip of high-bit-depth grey. Pillow's conversion clips at 255, which turns a 16-bit scan white."""
    samples = _read_samples(image, strip)
    levels = np.nan_to_num((samples - black) * (255 / (white - black)), nan=255)
    if (transparent_level := image.info.get("transparency")) is not None:
        levels[samples == transparent_level] = 255
    return Image.fromarray(levels.clip(0, 255).round().astype(np.uint8))


def _get_black_and_white_levels(image: Image.Image) -> tuple[float, float]:
    tags = getattr(image, "tag_v2", {})
    if image.mode.startswith("I;16"):
        black, white = 0.0, 2.0 ** tags.get(Base.BitsPerSample, (16,))[0] - 1
    else:
        black, white = _estimate_sample_range(image)
    return (white, black) if tags.get(Base.PhotometricInterpretation) == _WHITE_IS_ZERO else (black, white)


def _estimate_sample_range(image: Image.Image) -> tuple[float, float]:
    """Return the first conventional range that fits float or wide integer samples, or else their actual range."""
    low, high = np.inf, -np.inf
    for strip in _iter_strips(image):
        samples = _read_samples(image, strip)
        finite = np.isfinite(samples)
        low, high = samples.min(where=finite, initial=low), samples.max(where=finite, initial=high)
    for max_level in (1.0, 255.0, 65535.0):
        # Filters overshoot a little, which must not select a range 255 times as wide.
        if low >= -0.25 * max_level and high <= 1.25 * max_level:
            return 0.0, max_level
    return low, high if high > low else low + abs(low)


def _iter_strips(image: Image.Image, multiple: int = 1) -> Iterator[Image.Image]:
    """Yield strips whose height is a multiple of `multiple`. Converting a whole scan at once would take gigabytes."""
    row_count = max(1, _STRIP_PIXELS // image.width // multiple) * multiple
    for top in range(0, image.height, row_count):
        yield image.crop((0, top, image.width, min(top + row_count, image.height)))


def _read_samples(image: Image.Image, strip: Image.Image) -> Matrix:
    tags = getattr(image, "tag_v2", None)
    # Pillow holds a TIFF's unsigned 32-bit samples in signed integers.
    is_unsigned = (
        image.mode == "I"
        and tags is not None
        and _SIGNED_SAMPLE_FORMAT not in tags.get(Base.SampleFormat, ())
    )
    samples = np.asarray(strip)
    return (samples.view(np.uint32) if is_unsigned else samples).astype(np.float64)


def convert_to_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    """Convert an opaque `image` to sRGB. A damaged or mismatched ICC `profile` is ignored, as in image viewers."""
    transform = _build_srgb_transform(profile, image.mode) if profile or image.mode == "LAB" else None
    if transform is not None:
        return transform.apply(image)
    return image if image.mode == "RGB" else image.convert("RGB")


@lru_cache(maxsize=16)
def _build_srgb_transform(profile: bytes | None, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Return the transform from `profile` to sRGB, or None if the profile is invalid or is equivalent to sRGB."""
    try:
        source = ImageCms.createProfile("LAB") if mode == "LAB" else io.BytesIO(profile or b"")
        target = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB"))
        transform = ImageCms.buildTransform(ImageCms.ImageCmsProfile(source), target, mode, "RGB")
    except OSError, ImageCms.PyCMSError:
        return None
    return None if mode == "RGB" and _is_identity_transform(transform) else transform


def _is_identity_transform(transform: ImageCms.ImageCmsTransform) -> bool:
    """Detect the many sRGB profiles that photos embed, whose transforms would cost time and only add rounding error."""
    levels = np.arange(0, 256, 15, dtype=np.uint8)
    colours = np.stack(np.meshgrid(levels, levels, levels), axis=-1).reshape(1, -1, 3)
    differences = np.asarray(transform.apply(Image.fromarray(colours)), dtype=int) - colours
    return bool(np.abs(differences).max() <= 1)


def _linearize_srgb(levels: Vector) -> Vector:
    return np.where(levels <= 0.04045, levels / 12.92, ((levels + 0.055) / 1.055) ** 2.4)


def _linearize_pq(levels: Vector) -> Vector:
    root = levels ** (32 / 2523)
    light = ((root - 107 / 128).clip(0) / (2413 / 128 - 2392 / 128 * root)) ** (8192 / 1305)
    return light * 10_000 / _WHITE_NITS


def _linearize_hlg(levels: Vector) -> Vector:
    bright = (np.exp((levels - 0.55991073) / 0.17883277) + 0.28466892) / 12
    return np.where(levels <= 0.5, levels**2 / 3, bright) / _HLG_WHITE


# Viewers treat the unlisted transfer functions of standard video as sRGB.
_TRANSFER_FUNCTIONS: dict[int, Callable[[Vector], Vector]] = {
    8: lambda levels: levels,
    16: _linearize_pq,
    18: _linearize_hlg,
}


@dataclass(frozen=True)
class Gamut:
    """A colour space defined by its primaries and its transfer function."""

    primaries: tuple[float, ...]
    curve: Callable[[Vector], Vector]
    """The transfer function from levels in [0, 1] to linear light, where diffuse white is 1."""

    def to_srgb(self, image: Image.Image) -> Image.Image:
        """Convert an RGB `image` from this colour space to sRGB, clipping out-of-gamut colours."""
        if self.primaries == _SRGB_PRIMARIES and self.curve is _linearize_srgb:
            return image
        light = self.curve(np.linspace(0, 1, 256))[np.asarray(image)]
        light = (
            light
            @ np.linalg.solve(_compute_cone_matrix(_SRGB_PRIMARIES), _compute_cone_matrix(self.primaries)).T
        )
        thresholds = _linearize_srgb((np.arange(255) + 0.5) / 255)
        return Image.fromarray(np.searchsorted(thresholds, light).astype(np.uint8))


def read_gamut(image: Image.Image, data: bytes) -> Gamut | None:
    """Return the colour space that the file declares without an ICC profile, or None if the profile or sRGB applies.

    Only PNG's code points take precedence over a profile.
    """
    info, codes = image.info, _read_code_points(image, data)
    if codes and (image.format == "PNG" or not info.get("icc_profile")):
        return Gamut(
            _PRIMARIES.get(codes[0], _SRGB_PRIMARIES), _TRANSFER_FUNCTIONS.get(codes[1], _linearize_srgb)
        )
    if image.format != "PNG" or info.get("icc_profile") or "srgb" in info:
        return None
    primaries, gamma = tuple(info.get("chromaticity", _SRGB_PRIMARIES)), info.get("gamma", 0)
    if not _is_plausible(primaries) or np.allclose(primaries, _SRGB_PRIMARIES, atol=0.005):
        primaries = _SRGB_PRIMARIES
    # A gamma of 1/2.2 is how programs write sRGB.
    is_srgb_gamma = not 0.1 <= gamma <= 10 or abs(gamma * 2.2 - 1) < 0.05
    return Gamut(primaries, _linearize_srgb if is_srgb_gamma else lambda levels: levels ** (1 / gamma))


def _read_code_points(image: Image.Image, data: bytes) -> tuple[int, int] | None:
    """Return the H.273 code points of the primaries and the transfer function, or None if the file has none."""
    if nclx := image.info.get("nclx_profile"):
        return nclx["color_primaries"], nclx["transfer_characteristics"]
    match = _CODE_POINT_PATTERNS[image.format].search(data) if image.format in _CODE_POINT_PATTERNS else None
    return (int.from_bytes(match[1]), int.from_bytes(match[2])) if match and match[1] else None


def _is_plausible(primaries: tuple[float, ...]) -> bool:
    return len(primaries) == len(_SRGB_PRIMARIES) and np.allclose(primaries, _SRGB_PRIMARIES, atol=0.25)


def _compute_cone_matrix(primaries: tuple[float, ...]) -> Matrix:
    """Return the (3, 3) matrix from linear RGB to cone responses, relative to those of the white point."""
    x, y = np.reshape(primaries, (4, 2)).T
    cones = _BRADFORD @ np.array([x, y, 1 - x - y])
    relative_responses = cones[:, 1:] / cones[:, :1]
    return relative_responses * np.linalg.solve(relative_responses, np.ones(3))
