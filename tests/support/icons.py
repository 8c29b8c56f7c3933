"""Generated stimuli of a factorial design, and copies of an image."""

import io
import itertools

from PIL import Image, ImageDraw

FACTORS = ("shape", "colour", "size", "dot", "bar")


def encode_image(image, image_format="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, image_format, **options)
    return buffer.getvalue()


def draw_icon(levels, side=128):
    """Draw the icon with one binary level for each of FACTORS."""
    shape, colour, size, dot, bar = levels
    image = Image.new("RGB", (512, 512), "white")
    canvas = ImageDraw.Draw(image)
    margin = 70 if size else 90
    draw_shape = canvas.ellipse if shape else canvas.rectangle
    draw_shape((margin, margin, 512 - margin, 512 - margin), fill=(200, 60, 50) if colour else (200, 95, 50))
    if dot:
        canvas.ellipse((240, 190, 272, 222), fill="black")
    if bar:
        canvas.rectangle((200, 310, 312, 318), fill="white")
    return image.resize((side, side), Image.Resampling.LANCZOS)


def draw_factorial_icons(side=128):
    """Return the 32 icons, by their levels."""
    return {levels: draw_icon(levels, side) for levels in itertools.product((0, 1), repeat=len(FACTORS))}


def scale_image(image, factor, resample=Image.Resampling.LANCZOS):
    return image.resize((round(image.width * factor), round(image.height * factor)), resample)
