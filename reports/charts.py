"""Plot geometry: scales, ticks, SVG path data and the layout of maps.

The templates draw the plots as SVG, so that they use the page's colours and fonts.
"""

import math
from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np

from ..core.arrays import Indices, Matrix, Vector
from .formatting import format_amount
from .projection import compute_plot_axes

_TILE_SIDE = 46
_TILE_GAP = 5
_MARGIN = _TILE_SIDE / 2 + 8
_LEFT, _RIGHT = 84, 999
_HEIGHT, _STRIP_HEIGHT = 660, 320
_MAX_SCALE_RATIO = 4


@dataclass(frozen=True)
class Tick:
    """An axis tick: its pixel position and its label."""

    pixel: float
    label: str


@dataclass(frozen=True)
class Scale:
    """A linear map from values between `low` and `high` to pixels between `start` and `end`."""

    low: float
    high: float
    start: float
    end: float

    def to_pixels(self, values: Vector) -> Vector:
        """Return the pixel position of each of `values`."""
        offsets = np.asarray(values, np.float64) - self.low
        fractions = offsets / (self.high - self.low) if self.high > self.low else np.full_like(offsets, 0.5)
        return (self.start + fractions * (self.end - self.start)).round(1)

    def compute_ticks(self, max_steps: int) -> list[Tick]:
        """Return ticks at round values, which divide the range into at most `max_steps` steps."""
        if self.high <= self.low:
            return [Tick((self.start + self.end) / 2, format_amount(self.low))]
        min_step = (self.high - self.low) / max_steps
        unit = 10.0 ** math.floor(math.log10(min_step))
        step = next((factor * unit for factor in (1, 2, 5) if factor * unit >= min_step), 10 * unit)
        values = np.arange(math.ceil(self.low / step), math.floor(self.high / step) + 1) * step
        return [
            Tick(float(pixel), format_amount(float(value), step))
            for pixel, value in zip(self.to_pixels(values), values, strict=True)
        ]


@dataclass(frozen=True)
class Chart:
    """The scales and bounds of a plot that is half as wide as the page."""

    x_scale: Scale
    y_scale: Scale
    left: ClassVar[int] = 44
    right: ClassVar[int] = 440
    bottom: ClassVar[int] = 200

    @classmethod
    def from_ranges(cls, x_max: float, y_min: float, y_max: float) -> Self:
        """Return a chart with x from 0 to `x_max` and y from `y_min` to `y_max`."""
        return cls(Scale(0, x_max, cls.left, cls.right - 12), Scale(y_min, y_max, cls.bottom - 12, 12))

    def build_line_path(self, x: Vector, y: Vector) -> str:
        """Return the SVG path data of a polyline through the values `x` and `y`."""
        points = zip(self.x_scale.to_pixels(x), self.y_scale.to_pixels(y), strict=True)
        return "M" + "L".join(f"{pixel_x:g} {pixel_y:g}" for pixel_x, pixel_y in points)


@dataclass(frozen=True)
class Tile:
    """A thumbnail on a map, centred at the pixel (`x`, `y`)."""

    image: str
    origin: str
    x: float
    y: float


@dataclass(frozen=True)
class PlotAxis:
    """The label and ticks of one axis of a map."""

    label: str
    ticks: list[Tick]


@dataclass(frozen=True)
class PlotLayout:
    """The axes and pixel bounds of a map."""

    x_axis: PlotAxis
    y_axis: PlotAxis | None
    """None if the anchors are collinear."""
    is_stretched: bool
    """Whether the two axes have different scales."""
    height: int
    left: int = _LEFT
    right: int = _RIGHT
    tile_side: int = _TILE_SIDE


def build_dots_path(x: Vector, y: Vector) -> str:
    """Return SVG path data with a zero-length segment at each pixel position.

    Round line caps render each segment as a dot, which takes far fewer bytes than one element per dot.
    """
    return "".join(
        f"M{pixel_x:g} {pixel_y:g}h0" for pixel_x, pixel_y in zip(x.tolist(), y.tolist(), strict=True)
    )


def sample_row_indices(row_count: int, limit: int) -> Indices:
    """Return a deterministic sample of at most `limit` of `row_count` row indices, in ascending order."""
    return np.sort(np.random.default_rng(0).permutation(row_count)[:limit])


def lay_out_map(
    anchors: Matrix, points: Matrix, dimensions: list[str], y_jitter: Vector
) -> tuple[PlotLayout, Vector, Vector]:
    """Return a layout on the projection axes of `anchors`, and the x and y pixel positions of `points`.

    `anchors` and `points` have one column per dimension. If the anchors are collinear, `y_jitter` supplies the y
    values, to separate the points.
    """
    axes = compute_plot_axes(anchors, dimensions)
    is_collinear = len(axes) == 1
    x_values, y_values = (
        axes[0].project_coordinates(points),
        y_jitter if is_collinear else axes[1].project_coordinates(points),
    )
    height = _STRIP_HEIGHT if is_collinear else _HEIGHT
    x_scale = _fit_scale(x_values, _LEFT + _MARGIN, _RIGHT - _MARGIN)
    y_scale = _fit_scale(y_values, height - _MARGIN, _MARGIN)
    finer, coarser = sorted([_get_units_per_pixel(x_scale), _get_units_per_pixel(y_scale)])
    is_stretched = not is_collinear and coarser > _MAX_SCALE_RATIO * finer
    if not is_collinear and not is_stretched:
        x_scale, y_scale = _expand_scale(x_scale, coarser), _expand_scale(y_scale, coarser)
    y_axis = None if is_collinear else PlotAxis(axes[1].label, y_scale.compute_ticks(8))
    layout = PlotLayout(PlotAxis(axes[0].label, x_scale.compute_ticks(10)), y_axis, is_stretched, height)
    return layout, x_scale.to_pixels(x_values), y_scale.to_pixels(y_values)


def select_non_overlapping(x: Vector, y: Vector, candidates: Indices) -> list[int]:
    """Select each index in `candidates`, in order, unless its tile would overlap that of an earlier selection."""
    selected: list[int] = []
    while len(candidates):
        first = int(candidates[0])
        selected.append(first)
        candidates = candidates[
            np.maximum(abs(x[candidates] - x[first]), abs(y[candidates] - y[first])) >= _TILE_SIDE + _TILE_GAP
        ]
    return selected


def _fit_scale(values: Vector, start: float, end: float) -> Scale:
    return Scale(float(values.min()), float(values.max()), start, end)


def _get_units_per_pixel(scale: Scale) -> float:
    """Return the data units per pixel."""
    return (scale.high - scale.low) / abs(scale.end - scale.start)


def _expand_scale(scale: Scale, units_per_pixel: float) -> Scale:
    """Return `scale` with its range expanded about its centre to `units_per_pixel`."""
    middle, half_range = (scale.low + scale.high) / 2, units_per_pixel * abs(scale.end - scale.start) / 2
    return Scale(middle - half_range, middle + half_range, scale.start, scale.end)
