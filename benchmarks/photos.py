"""Peak process memory of `kinspace run` on very large photos, and of `kinspace add` on a decompression bomb.

The photos are generated. Each run has two large photos of one format among its anchors, so the report renders them
too.
"""

import struct
import subprocess
import sys
import zlib
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pillow_heif
import tifffile
from harness import KINSPACE_EXECUTABLE, create_temporary_directory, print_metric, run_cli, write_coordinates
from PIL import Image

SIZE_48_MP, SIZE_200_MP = (8064, 6048), (16320, 12240)
SMALL_PHOTO_COUNT, LARGE_PHOTO_COUNT = 12, 2

Writer = Callable[[Image.Image, Path], object]

# Sampling would miss a short peak. The launcher is small, since a child inherits its parent's high-water mark.
LAUNCHER_SCRIPT = """
import resource, subprocess, sys
resource.setrlimit(resource.RLIMIT_DATA, (int(sys.argv[1]) << 30,) * 2)
subprocess.run(sys.argv[3:], stdout=sys.stderr, timeout=int(sys.argv[2]))
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10))
"""


def run_with_limits(
    directory: Path, max_gigabytes: int, timeout_seconds: int, *arguments: object
) -> tuple[float, str]:
    """Run the CLI with memory and time limits, and return its largest process's peak MB and its output."""
    command = [
        sys.executable,
        "-c",
        LAUNCHER_SCRIPT,
        max_gigabytes,
        timeout_seconds,
        KINSPACE_EXECUTABLE,
        *arguments,
    ]
    result = subprocess.run(list(map(str, command)), cwd=directory, capture_output=True, text=True)
    if result.returncode:
        sys.exit(result.stderr)
    return float(result.stdout), result.stderr


def generate_photo(size: tuple[int, int], seed: int) -> Image.Image:
    pixels = np.random.default_rng(seed).integers(256, size=(60, 80, 3), dtype=np.uint8)
    return Image.fromarray(pixels).resize(size, Image.Resampling.BILINEAR)


def add_alpha(image: Image.Image) -> Image.Image:
    return Image.merge("RGBA", [*image.split(), image.getchannel(0)])


def write_16_bit_tiff(image: Image.Image, path: Path) -> None:
    tifffile.imwrite(path, np.asarray(image) * np.uint16(257), photometric="rgb")


def write_heic(image: Image.Image, path: Path) -> None:
    pillow_heif.from_pillow(image).save(path, tile_size=1024, enc_params={"preset": "ultrafast"})


WRITERS: dict[str, Writer] = {
    "JPEG": lambda image, path: image.save(path, "JPEG", quality=92),
    "HEIC": write_heic,
    "progressive CMYK JPEG": lambda image, path: image.convert("CMYK").save(path, "JPEG", progressive=True),
    "PNG with alpha": lambda image, path: add_alpha(image).save(path, "PNG", compress_level=1),
    "16-bit TIFF": write_16_bit_tiff,
    "16-bit TIFF with alpha": lambda image, path: write_16_bit_tiff(add_alpha(image), path),
}


def measure_peak_memory(write_photo: Writer, size: tuple[int, int]) -> float:
    with create_temporary_directory() as directory:
        (images := directory / "images").mkdir()
        names = [f"photo{seed}" for seed in range(SMALL_PHOTO_COUNT + LARGE_PHOTO_COUNT)]
        for seed, name in enumerate(names):
            write_photo(generate_photo(size if seed < LARGE_PHOTO_COUNT else (320, 240), seed), images / name)
        values = np.random.default_rng(0).normal(size=(len(names), 2))
        coords = write_coordinates(directory / "coords.csv", names, values)
        megabytes, _ = run_with_limits(directory, 8, 600, "run", images, "--coords", coords)
        assert f"{len(names)} placed" in run_cli(directory, "status").stdout
    return megabytes


def build_png_bomb(side: int) -> bytes:
    """Return a valid 1-bit PNG of `side` by `side` black pixels."""
    header = struct.pack(">IIBBBBB", side, side, 1, 0, 0, 0, 0)
    chunks = [b"IHDR" + header, b"IDAT" + zlib.compress(bytes((side // 8 + 1) * side)), b"IEND"]
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks
    )


def main() -> None:
    for format, write_photo in WRITERS.items():
        print_metric(
            f"48 megapixels, {format}: largest process, MB",
            measure_peak_memory(write_photo, SIZE_48_MP),
            maximum=1024,
        )
    for format in ("JPEG", "HEIC"):
        print_metric(
            f"200 megapixels, {format}: largest process, MB",
            measure_peak_memory(WRITERS[format], SIZE_200_MP),
        )
    with create_temporary_directory() as directory:
        (directory / "bomb.png").write_bytes(build_png_bomb(64_000))
        megabytes, output = run_with_limits(directory, 2, 30, "add", "bomb.png")
        assert "past the limit" in output, output
    print_metric(
        "a PNG of 4,096 megapixels is refused within 30 s: largest process, MB", megabytes, maximum=1024
    )


if __name__ == "__main__":
    main()
