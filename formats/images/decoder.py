"""The image decoder: from a file's bytes to the picture that an image viewer shows, in 8-bit sRGB."""

import io
import math
import threading
from collections.abc import Callable
from contextlib import closing, nullcontext

from PIL import Image, ImageFile
from PIL.ExifTags import Base

from ...core import limits
from ...core.errors import ImageError
from ...core.process import is_process_dedicated
from .colour import convert_to_srgb, flatten_image, read_gamut
from .discovery import RAW_FORMAT, READABLE_FORMATS, detect_image_format
from .integrity import (
    ZeroCopyStream,
    check_colour_tags,
    check_container_complete,
    check_jpeg_complete,
    is_camera_raw,
)
from .pillow_settings import SETTINGS_ERRORS, check_pillow_settings, use_own_pillow_settings

DECODER_VERSION = 1
"""Increment this with any change to the pixels that `decode_image` returns: it is part of stored feature keys."""

Size = tuple[int, int]

# The fast reductions (JPEG's DCT scaling, box averaging) stop at this multiple of the final size,
# so that the same filter does the final resampling in every format.
_REDUCING_GAP = 2

# Larger pictures are decoded one at a time, however many threads serve requests.
_LARGE_IMAGE_PIXELS = 4_000_000
_LARGE_IMAGE_LOCK = threading.Lock()

_TRANSPOSES_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_ACCEPTED_FORMATS = "JPEG, PNG, WebP, TIFF, GIF, BMP, HEIC or AVIF"
_TOO_LARGE_MESSAGE = (
    f"the image is past the limit of {limits.MAX_IMAGE_PIXELS:,} pixels, or {limits.MAX_IMAGE_SIDE:,} on a side. "
    "Save a smaller copy."
)


@use_own_pillow_settings
def decode_image(data: bytes, side: int) -> Image.Image:
    """Return the first frame as upright RGB, downscaled to about `side` × `side` pixels with its aspect ratio kept.

    A smaller image keeps its size. Raise ImageError, whose message does not name the file, for invalid `data`.
    """

    def compute_size(size: Size) -> Size:
        # The second bound holds for a strip so thin that its short side stays at one pixel.
        return _scale_size(size, min(side / math.sqrt(size[0] * size[1]), side * side / max(size)))

    return _decode_resized(data, compute_size, allow_preview=False)


@use_own_pillow_settings
def make_thumbnail(data: bytes, side: int = 128) -> bytes:
    """Return a JPEG of the decoded image whose longest side is `side` pixels, or less if the image is smaller."""
    target = io.BytesIO()
    picture = _decode_resized(data, lambda size: _scale_size(size, side / max(size)), allow_preview=True)
    picture.save(target, "JPEG", quality=85)
    return target.getvalue()


def read_header(data: bytes, image_format: str) -> ImageFile.ImageFile:
    """Open `data` lazily as `image_format`, without registering a third-party plugin in Pillow."""
    if image_format == "HEIF":
        from pillow_heif.as_plugin import HeifImageFile

        return HeifImageFile(ZeroCopyStream(data))
    return Image.open(ZeroCopyStream(data), formats=[image_format])


def _scale_size(size: Size, scale: float) -> Size:
    return size if scale >= 1 else (max(1, round(size[0] * scale)), max(1, round(size[1] * scale)))


def _decode_resized(data: bytes, compute_size: Callable[[Size], Size], allow_preview: bool) -> Image.Image:
    """Decode `data` at the size that `compute_size` returns, translating codec errors to ImageError.

    With `allow_preview`, a HEIF's embedded thumbnail may be used. It is coarser, and decodes even if the main image is
    damaged.
    """
    image_format = _require_readable_format(data)
    try:
        image = _open_validated(data, image_format)
        with (
            _LARGE_IMAGE_LOCK if image.width * image.height > _LARGE_IMAGE_PIXELS else nullcontext(),
            closing(image),
        ):
            _check_complete(image, data, image_format)
            return _load_picture(
                image,
                data,
                compute_size,
                image_format == "JPEG" or (allow_preview and image_format == "HEIF"),
            )
    except ImageError, MemoryError:
        raise
    except Exception as error:  # The codecs report bad data with almost every built-in exception.
        if isinstance(error, SETTINGS_ERRORS) and not is_process_dedicated():
            raise
        if isinstance(error, Image.DecompressionBombError):
            raise ImageError(_TOO_LARGE_MESSAGE) from error
        raise ImageError(
            f"the {image_format} file is truncated or damaged, or of a variant that cannot be read."
        ) from error


def _require_readable_format(data: bytes) -> str:
    """Return the format of `data`. Raise ImageError if the file is empty, too large or in an unsupported format."""
    if not data:
        raise ImageError("the file is empty.")
    if len(data) > limits.MAX_IMAGE_BYTES:
        raise ImageError(f"the file is past the limit of {limits.MAX_IMAGE_BYTES >> 20} MiB for an image.")
    image_format = detect_image_format(data)
    if image_format == "TIFF" and is_camera_raw(data):
        image_format = RAW_FORMAT
    if image_format is None:
        raise ImageError(f"the file is not an image in a known format. Use {_ACCEPTED_FORMATS}.")
    if image_format not in READABLE_FORMATS:
        raise ImageError(f"{image_format} files cannot be read. Export the picture as JPEG or PNG.")
    return image_format


def _open_validated(data: bytes, image_format: str) -> ImageFile.ImageFile:
    """Open and validate the file without decoding its pixels."""
    image = read_header(data, image_format)
    if image.width * image.height > limits.MAX_IMAGE_PIXELS or max(image.size) > limits.MAX_IMAGE_SIDE:
        raise ImageError(_TOO_LARGE_MESSAGE)
    check_pillow_settings(image)
    if image_format == "TIFF":
        check_colour_tags(image)
    if image_format == "PNG":
        # Loading skips the pixel checksums, and an image must be reopened after `verify`.
        image.verify()
        return read_header(data, image_format)
    return image


def _check_complete(image: ImageFile.ImageFile, data: bytes, image_format: str) -> None:
    if image_format == "JPEG" and image.fp:
        check_jpeg_complete(data, image.fp.tell())
    elif image_format in ("WEBP", "HEIF", "AVIF"):
        check_container_complete(data)


def _load_picture(
    image: ImageFile.ImageFile, data: bytes, compute_size: Callable[[Size], Size], use_draft: bool
) -> Image.Image:
    """Load `image`, resize it, convert it to sRGB and apply its orientation. `use_draft` allows reduced decoding."""
    size = compute_size(image.size)
    draft = image.draft(None, (size[0] * _REDUCING_GAP, size[1] * _REDUCING_GAP)) if use_draft else None
    raw_mode = str(image.tile[0].args) if image.format == "PNG" else ""
    image.load()
    if draft is None:
        size = compute_size(image.size)  # Loading applies the orientation in some formats.

    width, height = draft[1][2:] if draft else image.size
    x_factor, y_factor = int(width / size[0] / _REDUCING_GAP) or 1, int(height / size[1] / _REDUCING_GAP) or 1
    box = (0, 0, width / x_factor, height / y_factor)
    resized = flatten_image(image, raw_mode, (x_factor, y_factor)).resize(size, Image.Resampling.BICUBIC, box)
    gamut = read_gamut(image, data)
    picture = (
        gamut.to_srgb(resized.convert("RGB"))
        if gamut
        else convert_to_srgb(resized, image.info.get("icc_profile"))
    )
    picture.info = {}
    transpose = _get_pending_transpose(image)
    return picture if transpose is None else picture.transpose(transpose)


def _get_pending_transpose(image: Image.Image) -> Image.Transpose | None:
    """Return the transpose still needed after loading. The TIFF and HEIF readers apply it and reset the EXIF tag."""
    try:
        return _TRANSPOSES_BY_ORIENTATION.get(image.getexif().get(Base.Orientation, 1))
    except Warning:  # Raised by the user's warning filters. The orientation may still be readable.
        raise
    except Exception:  # Viewers show a picture whose metadata is damaged.
        return None
