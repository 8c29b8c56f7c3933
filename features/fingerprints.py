"""Perceptual fingerprints, which tell a re-encoded or resized copy of a picture from a different picture.

A fingerprint is a small YCrCb thumbnail. Two are compared cell by cell, and one differing cell is enough: a hash or a
mean difference would equate stimuli that differ in one small attribute.
"""

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import cv2
import numpy as np

from ..core.arrays import DECODED_SIDE, Matrix
from ..formats.images.decoder import decode_image
from .image import Picture

_VERSION = 1
_HEADER = struct.Struct("<BII")
"""The version, and the decoded picture's height and width."""
_MAX_ASPECT_ERROR = 0.01
_MAX_CANDIDATES = 8


@dataclass(frozen=True)
class _Channel:
    side: int
    """The thumbnail's height and width, in cells."""
    blur_pixels: float
    """The Gaussian sigma, in pixels of the smaller picture, that averages out JPEG artefacts."""
    max_difference: float
    """The limit for any one cell, in 8-bit levels. It detects a small attribute."""
    max_rms_difference: float
    """The limit for the root mean square over all cells. It detects a slight recolouring."""


_LUMA = _Channel(side=48, blur_pixels=2, max_difference=7, max_rms_difference=1.5)
_CHROMA = _Channel(side=24, blur_pixels=5, max_difference=11, max_rms_difference=1.7)
_CHANNELS = (_LUMA, _CHROMA, _CHROMA)
_MIN_BLUR_CELLS = 0.6
_SMALL_SIDE = 128
_MAX_SMALL_FACTOR = 1.75
"""Below `_SMALL_SIDE`, few pixels average out the artefacts, so the limits grow by up to this factor."""
_EDGE_CONTRAST = 40
"""The local contrast, in 8-bit levels, at which a difference counts half: resampling and compression move edges."""


@dataclass(frozen=True)
class _Fingerprint:
    height: int
    width: int
    planes: list[Matrix]

    @classmethod
    def parse(cls, data: bytes) -> Self:
        """Decode `data`. Raise ValueError if its length or version is wrong."""
        ends = np.cumsum([channel.side**2 for channel in _CHANNELS])
        if len(data) != _HEADER.size + ends[-1] or data[0] != _VERSION:
            raise ValueError(f"the {len(data)} bytes are not a fingerprint of version {_VERSION}")
        _, height, width = _HEADER.unpack_from(data)
        planes = np.split(np.frombuffer(data, np.uint8, offset=_HEADER.size).astype(np.float32), ends[:-1])
        return cls(
            height,
            width,
            [plane.reshape(channel.side, -1) for plane, channel in zip(planes, _CHANNELS, strict=True)],
        )


def compute_fingerprint(data: bytes) -> bytes:
    """Return the fingerprint of an encoded image. Raise ImageError if `data` cannot be decoded."""
    return compute_picture_fingerprint(Picture(np.asarray(decode_image(data, DECODED_SIDE))))


def compute_picture_fingerprint(picture: Picture) -> bytes:
    """Return the fingerprint of a decoded image."""
    planes = cv2.split(cv2.cvtColor(picture.pixels, cv2.COLOR_RGB2YCrCb))
    return _HEADER.pack(_VERSION, *picture.pixels.shape[:2]) + b"".join(
        _resample_plane(plane, channel.side).tobytes()
        for plane, channel in zip(planes, _CHANNELS, strict=True)
    )


def is_same_picture(first: bytes, second: bytes) -> bool:
    """Return True if two fingerprints differ only as re-encoding or resizing one picture would make them."""
    if first == second:
        return True
    small, large = sorted(map(_Fingerprint.parse, (first, second)), key=lambda item: item.height * item.width)
    return _has_same_aspect(small, large) and all(
        _compute_excess(small, large, index) <= 1 for index in range(len(_CHANNELS))
    )


def group_same_pictures(fingerprints: Sequence[bytes]) -> list[int]:
    """Return, for each fingerprint, the index of the first one that shows the same picture.

    Each is compared with the first member of the `_MAX_CANDIDATES` nearest groups, so groups do not chain.
    """
    thumbnails = np.array(
        [np.frombuffer(data, np.uint8, offset=_HEADER.size) for data in fingerprints], np.int16
    )
    labels: list[int] = []
    for index, fingerprint in enumerate(fingerprints):
        firsts = np.unique(np.array(labels, int))
        distances = np.abs(thumbnails[firsts] - thumbnails[index]).sum(axis=1)
        candidates = firsts[np.argsort(distances, kind="stable")[:_MAX_CANDIDATES]].tolist()
        labels.append(
            next((row for row in candidates if is_same_picture(fingerprints[row], fingerprint)), index)
        )
    return labels


def _resample_plane(plane: Matrix, side: int) -> Matrix:
    """Average `plane` into side × side cells. INTER_AREA is exact only if no axis is enlarged."""
    for axis, length in enumerate(plane.shape):
        if length < side:
            plane = plane.repeat(side, axis=axis)
    return cv2.resize(plane, (side, side), interpolation=cv2.INTER_AREA)


def _has_same_aspect(small: _Fingerprint, large: _Fingerprint) -> bool:
    """Allow for each side of `small` having been rounded by one pixel."""
    error = abs(np.log(small.height * large.width / (small.width * large.height)))
    return bool(error <= _MAX_ASPECT_ERROR + 1 / small.height + 1 / small.width)


def _compute_excess(small: _Fingerprint, large: _Fingerprint, index: int) -> float:
    """Return the difference in channel `index`, as a multiple of that channel's limits."""
    channel = _CHANNELS[index]
    sigma_x, sigma_y = (
        float(np.clip(channel.blur_pixels * channel.side / length, _MIN_BLUR_CELLS, channel.side / 8))
        for length in (small.width, small.height)
    )
    first, second = (
        cv2.GaussianBlur(
            item.planes[index], (0, 0), sigmaX=sigma_x, sigmaY=sigma_y, borderType=cv2.BORDER_REFLECT
        )
        for item in (small, large)
    )
    window = np.ones((2 * round(sigma_y) + 1, 2 * round(sigma_x) + 1), np.uint8)
    contrast = np.minimum(*(cv2.morphologyEx(plane, cv2.MORPH_GRADIENT, window) for plane in (first, second)))
    difference = np.abs(first - second) / (1 + contrast / _EDGE_CONTRAST)
    rms_difference = np.sqrt(np.mean(difference**2))
    excess = max(difference.max() / channel.max_difference, rms_difference / channel.max_rms_difference)
    return float(excess / np.clip(_SMALL_SIDE / np.sqrt(small.height * small.width), 1, _MAX_SMALL_FACTOR))
