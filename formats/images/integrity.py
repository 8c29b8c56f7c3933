"""Checks for truncated or damaged image files that the codecs would decode without an error.

The WebP, HEIF and AVIF codecs render whatever data is present. libjpeg only warns about missing pixels, and Pillow
discards the warning. TIFF needs additional checks for camera RAW files and truncated tags.
"""

import ctypes
import io
import re
import struct
from contextlib import suppress

import simplejpeg
from PIL import Image
from PIL.ExifTags import Base

# A complete file may end with a few zeros of metadata.
_MAX_TRAILING_ZEROS = 4096

_LOST_PIXELS_PATTERN = re.compile("premature end|instead of RST|bad Huffman code", re.IGNORECASE)
_EXTRANEOUS_BYTES_PATTERN = re.compile(r"(\d{3,}) extraneous bytes")
_DISK_BLOCK_BYTES = 4096
# Valid pixel data may end in zeros.
_RETAINED_ZEROS = bytes(16)

_RAW_PHOTOMETRIC_INTERPRETATIONS = (32803, 34892)


class ZeroCopyStream(io.BufferedReader):
    """A stream over `data` that Pillow reads without copying it, since a scan can be hundreds of megabytes.

    Pillow determines the size of a plain BytesIO in a way that copies it.
    """

    def __init__(self, data: bytes) -> None:
        super().__init__(io.BytesIO(data))
        self._data = data

    def getvalue(self) -> bytes:
        """Return the underlying bytes. Without this method, Pillow copies a compressed TIFF for libtiff."""
        return self._data


def check_container_complete(data: bytes) -> None:
    """Raise OSError if a WebP, HEIF or AVIF file is truncated or, as after a preallocated copy, ends in zeros."""
    end = 8 + int.from_bytes(data[4:8], "little") if data.startswith(b"RIFF") else _find_media_end(data)
    if end > len(data) or data.endswith(bytes(max(_MAX_TRAILING_ZEROS, end // 100)), 0, end):
        raise OSError("the file's end is missing")


def _find_media_end(data: bytes) -> int:
    """Return the end offset of the first "mdat" box. Phones append videos and proprietary trailers after it."""
    start = 0
    while start + 16 <= len(data):
        size, name, large_size = struct.unpack_from(">I4sQ", data, start)
        size = large_size if size == 1 else size
        if size < 8:
            break
        start += size
        if name == b"mdat":
            return start
    return len(data)


def check_jpeg_complete(jpeg: bytes, scan_offset: int) -> None:
    """Raise OSError if `jpeg` lacks pixel data. `scan_offset` is the offset of the first scan's data."""
    message = _get_decode_error(jpeg)
    if extraneous := _EXTRANEOUS_BYTES_PATTERN.search(message):
        # Some cameras pad a complete image with zeros. If the zeros replaced pixels, the remaining data is too short.
        zeros_pattern = re.compile(rb"\0(?<!\0\0)\0{%d,}" % (min(int(extraneous[1]), _DISK_BLOCK_BYTES) - 1))
        message = _get_decode_error(
            jpeg[:scan_offset] + zeros_pattern.sub(_RETAINED_ZEROS, jpeg[scan_offset:])
        )
    if _LOST_PIXELS_PATTERN.search(message):
        raise OSError(message)


def _get_decode_error(jpeg: bytes) -> str:
    """Return libjpeg's error or warning for `jpeg`, or an empty string if it decodes cleanly."""
    try:
        simplejpeg.decode_jpeg(jpeg, "GRAY", min_height=1, min_width=1, strict=True)
    except ValueError as error:
        return str(error)
    return ""


def is_camera_raw(tiff: bytes) -> bool:
    """Return True if `tiff` is a camera RAW file, whose small preview Pillow would decode as the image."""
    tags = Image.Exif()
    with suppress(Exception):  # The decoder reports a damaged file.
        tags.load_from_fp(ZeroCopyStream(tiff))
        is_preview = tags.get(Base.NewSubfileType) == 1 and Base.SubIFDs in tags and Base.Make in tags
        return (
            is_preview
            or Base.DNGVersion in tags
            or tags.get(Base.PhotometricInterpretation) in _RAW_PHOTOMETRIC_INTERPRETATIONS
        )
    return False


def check_colour_tags(image: Image.Image) -> None:
    """Raise OSError if a TIFF's palette or ICC profile is truncated.

    Tags are often at the end of the file. Pillow reads a truncated one as empty, and returns wrong colours.
    """
    tags = getattr(image, "tag_v2", {})
    if any(tag in tags and not tags[tag] for tag in (Base.ColorMap, Base.InterColorProfile)):
        raise OSError("a colour tag lies past the end of the file")


def silence_libtiff() -> None:
    """Stop libtiff from printing each error to stderr before Pillow raises it. Pillow has no option for this.

    Where libtiff is linked statically, as on Windows, its handler cannot be set and this does nothing.
    """
    with suppress(OSError, AttributeError):
        ctypes.CDLL(Image.core.__file__).TIFFSetErrorHandler(None)
