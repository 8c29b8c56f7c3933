"""Number formatting that is readable at any scale of the user's units."""

import math
from collections.abc import Callable

from ..core.schemas.metrics import DimensionScore, Score

MISSING = "–"


def format_amount(value: float | None, resolution: float | None = None) -> str:
    """Format `value`, in the user's units, with three significant digits or enough to show a step of `resolution`."""
    if value is None or not math.isfinite(value):
        return MISSING
    if value == 0:
        return "0"
    leading_exponent = _get_exponent(value)
    last_exponent = _get_exponent(resolution) if resolution else leading_exponent - 2
    if -4 <= leading_exponent < 6:
        return _use_minus_sign(f"{value:z,.{max(-last_exponent, 0)}f}")
    mantissa, exponent = f"{value:.{max(leading_exponent - last_exponent, 0)}e}".split("e")
    return _use_minus_sign(f"{mantissa}e{int(exponent)}")


def format_fixed(value: float | None) -> str:
    """Format a dimensionless `value`, such as R² or a ratio, with two decimals unless it is large."""
    if value is None or not abs(value) < 100:
        return format_amount(value)
    return _use_minus_sign(f"{value:z.2f}")


def format_percent(fraction: float | None) -> str:
    """Format `fraction` as a percentage, with one decimal if it is below 10%."""
    if fraction is None or not math.isfinite(fraction):
        return MISSING
    if 0 < fraction < 0.001:
        return "under 0.1%"
    return f"{fraction:.1%}" if 0 < fraction < 0.1 else f"{fraction:.0%}"


def format_precise_percent(fraction: float | None) -> str:
    """Format `fraction` as a percentage with one decimal."""
    return MISSING if fraction is None else f"{fraction:.1%}"


def format_interval(score: Score | DimensionScore, measure: str) -> str:
    """Format the confidence interval of `measure` in `score`. Return "" if there is none."""
    formatter = _FORMATTERS_BY_MEASURE.get(measure, format_amount)
    return " to ".join(map(formatter, score.intervals.get(measure, ())))


def format_count(count: int) -> str:
    """Format `count` with thousands separators."""
    return f"{count:,}"


def _get_exponent(value: float) -> int:
    """Return the decimal exponent of `value` after rounding to three digits, so that 0.09999 counts as 0.1."""
    return int(f"{value:.2e}".split("e")[1])


def _use_minus_sign(text: str) -> str:
    return text.replace("-", "−")


_FORMATTERS_BY_MEASURE: dict[str, Callable[[float], str]] = {
    "r2": format_fixed,
    "rating_correlation": format_fixed,
    "mae_relative": format_percent,
    "answer_accuracy": format_precise_percent,
}
