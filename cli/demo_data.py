"""The generated demo data set: images of pebbles, and simulated ratings as their coordinates."""

import io
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from ..core.arrays import Matrix, Vector
from ..core.errors import InputError

DIMENSIONS = ("lightness", "warmth", "grain", "spikiness")
_MIN_RATING, _MAX_RATING = 1, 9
_RATING_NOISE = 0.2
_IMAGE_SIZE = 192
_Y, _X = np.meshgrid(*[np.linspace(-1, 1, _IMAGE_SIZE, dtype=np.float32)] * 2, indexing="ij")
_ANGLES = np.linspace(0, 2 * np.pi, 1440, endpoint=False)
_COOL_TINT, _WARM_TINT = np.array([0.70, 0.94, 1.20]), np.array([1.28, 0.90, 0.58])


@dataclass(frozen=True)
class Samples:
    """The paths of a generated data set."""

    images: Path
    coords: Path
    """Coordinates of the judged images."""
    truth: Path
    """Coordinates of all the images."""


def write_samples(directory: Path, image_count: int = 160, judged_count: int = 120, seed: int = 0) -> Samples:
    """Write `image_count` pebble images to `directory`, rated from about 1 to 9 on each of `DIMENSIONS`.

    `coords.csv` has the ratings of the first `judged_count` images, and `truth.csv` has all of them. Nothing is
    written if one of the files exists with different content.
    """
    if not 0 <= judged_count <= image_count:
        raise InputError(f"cannot judge {judged_count} of {image_count} samples. Use 0 to {image_count}.")
    samples = Samples(directory / "images", directory / "coords.csv", directory / "truth.csv")
    files: dict[Path, bytes] = {}
    lines = [f"image,{','.join(DIMENSIONS)}\n"]
    for index in range(image_count):
        rng = np.random.default_rng([seed, index])
        name = f"pebble_{index:03}.jpg"
        properties = rng.random(len(DIMENSIONS))
        ratings = rng.normal(_MIN_RATING + (_MAX_RATING - _MIN_RATING) * properties, _RATING_NOISE)
        files[samples.images / name] = _render_pebble(rng, *properties.tolist())
        lines.append(f"{name},{','.join(f'{rating:.2f}' for rating in ratings)}\n")
    files[samples.coords] = "".join(lines[: judged_count + 1]).encode()
    files[samples.truth] = "".join(lines).encode()
    try:
        _write_missing_files(files)
    except OSError as error:
        raise InputError(f"cannot write the samples in {directory}: {error.strerror}.") from error
    return samples


def _write_missing_files(files: Mapping[Path, bytes]) -> None:
    missing_paths: list[Path] = []
    for path, content in files.items():
        if not (path.exists() or path.is_symlink()):
            missing_paths.append(path)
        elif not path.is_file() or path.read_bytes() != content:
            raise InputError(f"{path} exists and is not the generated sample. Use a new or empty directory.")
    for path in missing_paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        # Write atomically: the next run would treat a truncated file as the user's, and reject it.
        temporary_path = path.with_name(f".{path.name}.kinspace-draft")
        temporary_path.write_bytes(files[path])
        temporary_path.replace(path)


def _render_pebble(
    rng: np.random.Generator, lightness: float, warmth: float, grain: float, spikiness: float
) -> bytes:
    """Return a JPEG of one pebble, lit from the upper left. Each property is between 0 and 1."""
    angle = rng.uniform(0, 2 * np.pi)
    x, y = _X - rng.uniform(-0.04, 0.04), _Y - rng.uniform(-0.05, 0.02)
    angle_index = ((np.arctan2(y, x) + angle) * (len(_ANGLES) / (2 * np.pi))).astype(int) % len(_ANGLES)
    body, outline = _generate_outlines(rng, spikiness)
    distance = np.sqrt(x * x + y * y)
    edge = outline[angle_index]
    alpha = np.clip((edge - distance) * _IMAGE_SIZE / 2 + 0.5, 0, 1)

    # The dome follows the outline at the rim only, so that ridges fade before they reach the centre.
    dome_radius = body[angle_index] + (edge - body[angle_index]) * np.minimum(distance / edge, 1) ** 2
    dome = np.sqrt(np.maximum(1.15 - (distance / dome_radius) ** 2, 0.02))
    gradient_y, gradient_x = (gradient * (_IMAGE_SIZE / 4) for gradient in np.gradient(dome))
    diffuse = np.maximum(
        (0.4 * gradient_x + 0.5 * gradient_y + 0.77) / np.sqrt(gradient_x**2 + gradient_y**2 + 1), 0
    )

    flecks = np.tanh(2 * _generate_noise(rng, round(80 * 0.25**grain)))
    texture = (
        (0.02 + 0.15 * grain) * flecks + 0.035 * _generate_noise(rng, 6) + 0.02 * _generate_noise(rng, 96)
    )
    tone = (0.24 + 0.58 * lightness) * (0.5 + 0.58 * diffuse) * (1 + 1.3 * texture)
    shadow = np.roll(np.clip((edge - distance) * 9 + 0.6, 0, 1), (5, 3), axis=(0, 1))
    achromatic = (1 - 0.2 * shadow**2) * (1 - alpha) + 0.09 * diffuse**24 * alpha
    tint = (_COOL_TINT + (_WARM_TINT - _COOL_TINT) * warmth).tolist()
    channels = [np.clip(tone * alpha * gain + achromatic, 0, 1) * 255 for gain in tint]
    jpeg = io.BytesIO()
    Image.fromarray(np.dstack(channels).round().astype(np.uint8)).save(jpeg, "JPEG", quality=90)
    return jpeg.getvalue()


def _generate_outlines(rng: np.random.Generator, spikiness: float) -> tuple[Vector, Vector]:
    """Return the radius at each of `_ANGLES`, for the smooth body and for the body with its spikes."""
    body = 1 + sum(
        rng.uniform(0.3, 1) * 0.45 / frequency**2 * np.cos(frequency * _ANGLES + rng.uniform(0, 2 * np.pi))
        for frequency in (2, 3, 4)
    )
    spike_count = int(rng.integers(9, 14))
    vertex_angles = (
        (np.arange(2 * spike_count) + rng.uniform(-0.3, 0.3, 2 * spike_count)) * np.pi / spike_count
    )
    heights = np.tile([1, -1], spike_count) * rng.uniform(0.65, 1, 2 * spike_count)
    outline = body * (1 + 0.24 * spikiness * np.interp(_ANGLES, vertex_angles, heights, period=2 * np.pi))
    scale = rng.uniform(0.72, 0.86) / outline.max()
    return np.asarray(body * scale, np.float32), np.asarray(outline * scale, np.float32)


def _generate_noise(rng: np.random.Generator, resolution: int) -> Matrix:
    """Return smooth noise of the image's shape, interpolated from a (`resolution`, `resolution`) grid."""
    coarse = Image.fromarray(rng.standard_normal((resolution, resolution), dtype=np.float32))
    return np.asarray(coarse.resize((_IMAGE_SIZE, _IMAGE_SIZE), Image.Resampling.BICUBIC))
