import pytest

from kinspace.reports.charts import Scale
from kinspace.reports.formatting import format_amount, format_fixed


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (None, "–"),
        (float("nan"), "–"),
        (0, "0"),
        (-3.14159, "−3.14"),
        (0.09999, "0.100"),
        (12345.6, "12,346"),
        (1.234e-7, "1.23e−7"),
        (5e11, "5.00e11"),
    ],
)
def test_format_amount_keeps_three_significant_digits(value, expected):
    assert format_amount(value) == expected


def test_format_fixed_omits_sign_of_rounded_zero():
    assert format_fixed(-0.001) == "0.00"


def test_ticks_with_large_offset_have_distinct_labels():
    ticks = Scale(1999.94, 2000.06, 0, 120).compute_ticks(4)
    assert [tick.label for tick in ticks] == ["1,999.95", "2,000.00", "2,000.05"]
    assert [tick.pixel for tick in ticks] == [10, 60, 110]
