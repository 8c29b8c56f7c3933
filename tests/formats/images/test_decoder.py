"""Decoding images: formats, orientation, colour spaces, corrupt files and memory use."""

import io
import struct
import subprocess
import sys
import tracemalloc
import zlib

import numpy as np
import pillow_heif
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageCms
from PIL.ExifTags import Base
from PIL.PngImagePlugin import PngInfo

from kinspace.core import limits
from kinspace.core.errors import ImageError
from kinspace.formats.images import decoder
from kinspace.formats.images.decoder import decode_image, make_thumbnail

FORMATS = ["JPEG", "PNG", "WEBP", "TIFF", "GIF", "BMP", "AVIF", "HEIF", "MPO"]


def make_smooth_image(size=(120, 80)):
    """Return a smooth RGB image that differs from each of its rotations and reflections."""
    pixels = np.random.default_rng(0).integers(30, 226, (3, 4, 3), dtype=np.uint8)
    return Image.fromarray(pixels).resize(size, Image.Resampling.BICUBIC)


def encode_image(image, format, **options):
    buffer = io.BytesIO()
    if format == "HEIF":
        pillow_heif.from_pillow(image).save(buffer, quality=90, **options)
    elif format == "MPO":
        image.save(buffer, format, save_all=True, append_images=[image.rotate(180)], quality=95, **options)
    else:
        image.save(buffer, format, **({"quality": 95} if format in ("JPEG", "WEBP") else {}), **options)
    return buffer.getvalue()


def compute_pixel_error(first, second):
    """Return the mean absolute difference in 8-bit levels between two images of equal size."""
    assert first.size == second.size
    return np.abs(np.asarray(first, float) - np.asarray(second.convert("RGB"), float)).mean()


def build_png(width, height, bit_depth, colour_type, rows, transparent=b""):
    """Return a PNG with the given IHDR fields, raw scanlines `rows`, and `transparent` as its tRNS chunk."""
    chunks = [(b"IHDR", struct.pack(">IIBBBBB", width, height, bit_depth, colour_type, 0, 0, 0))]
    chunks += [(b"tRNS", transparent)] * bool(transparent) + [(b"IDAT", zlib.compress(rows)), (b"IEND", b"")]
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(body)) + name + body + struct.pack(">I", zlib.crc32(name + body))
        for name, body in chunks
    )


@pytest.mark.parametrize("format", FORMATS)
def test_all_formats_decode_to_same_pixels(format):
    image = make_smooth_image((403, 301))
    result = decode_image(encode_image(image, format), 48)
    assert result.mode == "RGB"
    assert compute_pixel_error(result, decode_image(encode_image(image, "PNG"), 48)) < 3.5


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF", "HEIF"])
@pytest.mark.parametrize(
    ("orientation", "transposition"),
    [
        (2, "FLIP_LEFT_RIGHT"),
        (3, "ROTATE_180"),
        (4, "FLIP_TOP_BOTTOM"),
        (5, "TRANSPOSE"),
        (6, "ROTATE_90"),
        (7, "TRANSVERSE"),
        (8, "ROTATE_270"),
    ],
)
def test_exif_orientation_is_applied_once(format, orientation, transposition):
    exif = Image.Exif()
    exif[Base.Orientation] = orientation
    data = encode_image(
        make_smooth_image().transpose(Image.Transpose[transposition]), format, exif=exif.tobytes()
    )
    assert (
        compute_pixel_error(
            decode_image(data, 40), decode_image(encode_image(make_smooth_image(), "PNG"), 40)
        )
        < 3
    )


def test_corrupt_metadata_is_ignored():
    data = encode_image(
        make_smooth_image(), "JPEG", exif=b"Exif\0\0II*\0\xff\xff", icc_profile=b"not a profile"
    )
    assert compute_pixel_error(decode_image(data, 224), make_smooth_image()) < 2


def test_cmyk_and_lab_are_converted():
    for mode in ("CMYK", "LAB"):
        assert (
            compute_pixel_error(
                decode_image(encode_image(make_smooth_image().convert(mode), "TIFF"), 224),
                make_smooth_image(),
            )
            < 2
        )


def test_icc_profile_is_applied():
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"____").replace(b"bXYZ", b"rXYZ").replace(b"____", b"bXYZ")
    bgr_image = Image.merge("RGB", make_smooth_image().split()[::-1])
    assert (
        compute_pixel_error(
            decode_image(encode_image(bgr_image, "PNG", icc_profile=swapped), 224), make_smooth_image()
        )
        < 1
    )
    assert (
        compute_pixel_error(
            decode_image(encode_image(make_smooth_image(), "PNG", icc_profile=srgb), 224), make_smooth_image()
        )
        == 0
    )


@pytest.mark.parametrize(
    ("format", "dtype", "scale"),
    [
        ("PNG", "<u2", 257),
        ("TIFF", "<u2", 257),
        ("TIFF", ">u2", 257),
        ("TIFF", "<i4", 257),
        ("TIFF", "<f4", 1 / 255),
        ("TIFF", "<f4", 1),
    ],
)
def test_high_bit_depth_greyscale_is_scaled(format, dtype, scale):
    grey = make_smooth_image().convert("L")
    high_depth_image = Image.fromarray((np.asarray(grey, float) * scale).astype(dtype))
    assert compute_pixel_error(decode_image(encode_image(high_depth_image, format), 224), grey) == 0


def test_floats_outside_standard_ranges_are_normalized():
    high_depth_image = Image.fromarray(np.array([[-3e6, 2e6, np.nan]], np.float32))
    assert np.asarray(decode_image(encode_image(high_depth_image, "TIFF"), 8))[0, :, 0].tolist() == [
        0,
        255,
        255,
    ]


@pytest.mark.parametrize(
    "data",
    [
        *(
            encode_image(Image.new("RGBA", (4, 4), 0), format)
            for format in ("PNG", "WEBP", "TIFF", "GIF", "AVIF")
        ),
        encode_image(Image.new("LA", (4, 4), 0), "PNG"),
        build_png(1, 1, 4, 0, b"\0\x30", transparent=b"\0\x03"),
        build_png(1, 1, 16, 0, b"\0\x12\x34", transparent=b"\x12\x34"),
        build_png(1, 1, 16, 2, b"\0" + b"\x12\x34" * 3, transparent=b"\x12\x34" * 3),
    ],
    ids=range(9),
)
def test_transparent_pixels_become_white(data):
    assert np.asarray(decode_image(data, 8)).min() == 255


@pytest.mark.parametrize("format", ["GIF", "PNG", "WEBP", "TIFF"])
def test_first_frame_is_decoded(format):
    data = encode_image(
        make_smooth_image(), format, save_all=True, append_images=[make_smooth_image().rotate(180)]
    )
    assert compute_pixel_error(decode_image(data, 224), make_smooth_image()) < 5


@pytest.mark.parametrize(
    ("size", "expected"),
    [((1, 1), (1, 1)), ((20, 10), (20, 10)), ((400, 100), (64, 16)), ((9000, 1), (1024, 1))],
)
def test_area_is_bounded_without_upscaling(size, expected):
    assert decode_image(encode_image(make_smooth_image(size), "JPEG"), 32).size == expected


def test_downscaling_does_not_alias():
    stripes = Image.fromarray(np.tile([False, True], (300, 150)))
    assert np.abs(np.asarray(decode_image(encode_image(stripes, "PNG"), 30), int) - 128).max() < 30


def test_thumbnail_is_small_jpeg():
    image = Image.open(io.BytesIO(make_thumbnail(encode_image(make_smooth_image((300, 600)), "PNG"))))
    assert (image.format, image.size) == ("JPEG", (64, 128))


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("fraction", [0.02, 0.2, 0.4])
def test_truncated_file_is_rejected(format, fraction):
    data = encode_image(make_smooth_image(), format)
    with pytest.raises(ImageError):
        decode_image(data[: int(len(data) * fraction)], 16)


@pytest.mark.parametrize("format", ["JPEG", "PNG"])
def test_zero_filled_tail_is_rejected(format):
    data = encode_image(make_smooth_image(), format)
    with pytest.raises(ImageError, match="truncated or damaged"):
        decode_image(data[: len(data) // 2].ljust(len(data), b"\0"), 16)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "empty"),
        (b"<html>404</html>", "not an image"),
        (encode_image(make_smooth_image(), "EPS"), "not an image"),
        (b'<?xml version="1.0"?>\n<!-- drawn -->\n<svg/>', "SVG"),
        (b"II*\0\x10\0\0\0CR\x02\0", "RAW"),
        (encode_image(make_smooth_image(), "TIFF", tiffinfo={Base.DNGVersion: b"\1\4\0\0"}), "RAW"),
        (build_png(17_000, 17_000, 8, 2, b""), f"{limits.MAX_IMAGE_PIXELS:,} pixels"),
        (build_png(90_000, 90_000, 8, 2, b""), f"{limits.MAX_IMAGE_PIXELS:,} pixels"),
        (build_png(1, 200_000_000, 1, 0, b""), f"{limits.MAX_IMAGE_SIDE:,} on a side"),
    ],
    ids=range(9),
)
def test_invalid_file_error_names_cause(data, cause):
    with pytest.raises(ImageError, match=cause):
        decode_image(data, 224)


SMALL_FILES = [encode_image(make_smooth_image((24, 16)), format) for format in FORMATS]
SMALL_FILES.append(encode_image(make_smooth_image((24, 16)), "TIFF", compression="tiff_adobe_deflate"))


@settings(derandomize=True, database=None, deadline=None, max_examples=150)
@given(st.sampled_from(range(len(SMALL_FILES))), st.integers(40, 10_000), st.integers(0, 255))
def test_corrupt_byte_gives_image_or_image_error(file_index, offset, value):
    data = bytearray(SMALL_FILES[file_index])
    data[offset % len(data)] = value
    try:
        assert decode_image(bytes(data), 16).mode == "RGB"
    except ImageError as error:
        assert str(error).endswith(".")


@pytest.mark.skipif(sys.platform == "win32", reason="libtiff cannot be silenced on Windows")
def test_corrupt_tiff_writes_nothing_to_stderr():
    data = SMALL_FILES[-1][:20] + bytes(30) + SMALL_FILES[-1][50:-4]
    script = (
        "import sys; from kinspace.formats.images.decoder import decode_image as decode\n"
        "from kinspace.core.process import mark_process_dedicated; mark_process_dedicated()\n"
        "try: decode(sys.stdin.buffer.read(), 8)\n"
        "except ValueError: print('pillow_heif' in sys.modules)"
    )
    result = subprocess.run([sys.executable, "-c", script], input=data, capture_output=True)
    assert (result.stdout.strip(), result.stderr) == (b"False", b"")


def make_noise_image():
    return Image.fromarray(np.random.default_rng(0).integers(256, size=(160, 240, 3), dtype=np.uint8))


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_rows": 1}], ids=str)
def test_truncated_jpeg_with_end_marker_is_rejected(options):
    data = encode_image(make_noise_image(), "JPEG", **options)
    half, end_marker = data[: len(data) // 2], data[-2:]
    for corrupt in (half + end_marker, half.ljust(len(data) - 2, b"\0") + end_marker):
        with pytest.raises(ImageError, match="truncated or damaged"):
            decode_image(corrupt, 16)
    for padded in (
        data[:-2] + bytes(40) + end_marker,
        data[:-2] + bytes(5000) + end_marker,
        data + bytes(5000),
    ):
        assert compute_pixel_error(decode_image(padded, 16), decode_image(data, 16)) == 0


@pytest.mark.parametrize("format", ["WEBP", "HEIF", "AVIF"])
def test_truncated_video_codec_image_is_rejected(format):
    data = encode_image(make_noise_image(), format)
    for corrupt in (data[:-20], data[: len(data) // 2].ljust(len(data), b"\0")):
        with pytest.raises(ImageError, match="truncated or damaged"):
            decode_image(corrupt, 16)
    assert compute_pixel_error(decode_image(data + bytes(8192), 16), decode_image(data, 16)) == 0


def encode_png_with_chunks(colour, **chunks):
    info = PngInfo()
    for name, body in chunks.items():
        info.add(name.encode(), body)
    return encode_image(Image.new("RGB", (4, 4), colour), "PNG", pnginfo=info)


def encode_heif_with_nclx(colour, primaries, transfer):
    options = {"color_primaries": primaries, "transfer_characteristics": transfer, "matrix_coefficients": 6}
    return encode_image(Image.new("RGB", (64, 64), colour), "HEIF", full_range_flag=1, **options)


RED_IN_P3 = (234, 51, 35)
P3_CHROMATICITIES = struct.pack(">8I", 31270, 32900, 68000, 32000, 26500, 69000, 15000, 6000)
LINEAR_GAMMA = struct.pack(">I", 100_000)
AVIF_IN_P3 = encode_image(Image.new("RGB", (8, 8), RED_IN_P3), "AVIF", quality=100).replace(
    b"nclx\0\1", b"nclx\0\x0c"
)


@pytest.mark.parametrize(
    ("data", "expected", "tolerance"),
    [
        (encode_png_with_chunks((55, 0, 255), gAMA=LINEAR_GAMMA), (128, 0, 255), 0),
        (encode_png_with_chunks((55, 9, 200), gAMA=LINEAR_GAMMA, sRGB=b"\0"), (55, 9, 200), 0),
        (encode_png_with_chunks((55, 9, 200), gAMA=struct.pack(">I", 45455)), (55, 9, 200), 0),
        (encode_png_with_chunks((55, 9, 200), gAMA=bytes(4), cHRM=bytes(32)), (55, 9, 200), 0),
        (encode_png_with_chunks(RED_IN_P3, cHRM=P3_CHROMATICITIES), (255, 0, 0), 1),
        (encode_png_with_chunks(RED_IN_P3, cICP=bytes([12, 13, 0, 1]), gAMA=LINEAR_GAMMA), (255, 0, 0), 1),
        # BT.2408 puts an 18% grey card at 38% of either HDR signal.
        (encode_png_with_chunks((97, 97, 97), cICP=bytes([9, 16, 0, 1])), (100, 100, 100), 2),
        (encode_png_with_chunks((97, 97, 97), cICP=bytes([9, 18, 0, 1])), (118, 118, 118), 2),
        (encode_heif_with_nclx(RED_IN_P3, 12, 13), (255, 0, 0), 8),
        (encode_heif_with_nclx(RED_IN_P3, 1, 1), RED_IN_P3, 2),
        (AVIF_IN_P3, (255, 0, 0), 8),
    ],
    ids=range(11),
)
def test_declared_colour_space_is_applied(data, expected, tolerance):
    assert decode_image(data, 8).getpixel((0, 0)) == pytest.approx(expected, abs=tolerance)


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "P"])
def test_decoding_in_strips_matches_whole_image(mode):
    image = make_noise_image().resize((1301, 907)).convert(mode)
    expected = image.convert("RGB").resize((57, 40), Image.Resampling.BICUBIC, reducing_gap=2)
    assert compute_pixel_error(decode_image(encode_image(image, "TIFF"), 48), expected) == 0


def test_embedded_heif_thumbnail_is_used_only_for_thumbnails(monkeypatch):
    image, sizes = make_smooth_image((640, 480)), []
    data = encode_image(image, "HEIF", thumbnails=[160], enc_params={"preset": "ultrafast"})
    monkeypatch.setattr(decoder, "flatten_image", lambda image, *args: sizes.append(image.size) or image)
    make_thumbnail(data, 32), decode_image(data, 32)
    assert sizes == [(160, 120), (640, 480)]


@pytest.mark.parametrize(
    ("format", "options"), [("PNG", {}), ("TIFF", {}), ("TIFF", {"compression": "tiff_lzw"})], ids=str
)
def test_input_bytes_are_not_copied(format, options):
    data = encode_image(make_noise_image(), format, **options)
    decode_image(data, 16)
    data += bytes(2**24)
    tracemalloc.start()
    try:
        decode_image(data, 16)
        assert tracemalloc.get_traced_memory()[1] < len(data) / 4
    finally:
        tracemalloc.stop()


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_threads_release_memory_after_decoding():
    script = """
import sys
from concurrent.futures import ThreadPoolExecutor
from kinspace.core.process import mark_process_dedicated
from kinspace.formats.images.decoder import make_thumbnail as thumbnail
mark_process_dedicated()
data, pools = sys.stdin.buffer.read(), [ThreadPoolExecutor(1) for _ in range(4)]
get_megabytes = lambda: int(open("/proc/self/statm").read().split()[1]) // 256
before = get_megabytes()
thumbnails = [pool.submit(thumbnail, data).result() for pool in pools]
print(get_megabytes() - before)
"""
    data = encode_image(Image.new("RGB", (4000, 3000)), "PNG", compress_level=1)
    assert int(subprocess.run([sys.executable, "-c", script], input=data, capture_output=True).stdout) < 30
