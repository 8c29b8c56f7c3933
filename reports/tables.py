"""Export of the report's tables as CSV files in report.zip."""

import csv
import io
from collections.abc import Iterable, Iterator, Sequence
from zipfile import ZIP_DEFLATED, ZipFile

from ..core.schemas.metrics import DimensionScore, Report, Score, Tuned
from ..formats.tables.cells import escape_formula
from .evidence import compute_error_ratio, get_baseline_mee

_CsvRow = Sequence[str | float | None]

_DIMENSION_MEASURES = ("mae", "mse", "r2", "mae_relative")
_METHOD_MEASURES = ("mee", *_DIMENSION_MEASURES, "answer_accuracy", "rating_correlation")


def build_tables_archive(report: Report) -> bytes:
    """Return a ZIP archive with methods.csv, dimensions.csv and parameters.csv."""
    buffer = io.BytesIO()
    with ZipFile(buffer, "w", ZIP_DEFLATED) as archive:
        archive.writestr("methods.csv", _format_csv(_iter_method_rows(report)))
        archive.writestr("dimensions.csv", _format_csv(_iter_dimension_rows(report)))
        archive.writestr("parameters.csv", _format_csv(_iter_parameter_rows(report)))
    return buffer.getvalue()


def _iter_method_rows(report: Report) -> Iterator[_CsvRow]:
    yield [
        "method",
        "used",
        *_METHOD_MEASURES,
        "rvm_ratio",
        "rnm_ratio",
        *_build_interval_headers(_METHOD_MEASURES),
    ]
    for method in report.methods:
        ratios = [compute_error_ratio(get_baseline_mee(report, name), method.mee) for name in ("rvm", "rnm")]
        is_used = int(method.name == report.method)
        yield [
            method.name,
            is_used,
            *(getattr(method, name) for name in _METHOD_MEASURES),
            *ratios,
            *_get_interval_bounds(method, _METHOD_MEASURES),
        ]


def _iter_dimension_rows(report: Report) -> Iterator[_CsvRow]:
    yield ["method", "dimension", *_DIMENSION_MEASURES, *_build_interval_headers(_DIMENSION_MEASURES)]
    for method in report.methods:
        for score in method.per_dimension:
            yield [
                method.name,
                score.dimension,
                *(getattr(score, name) for name in _DIMENSION_MEASURES),
                *_get_interval_bounds(score, _DIMENSION_MEASURES),
            ]


def _build_interval_headers(measures: Sequence[str]) -> list[str]:
    return [f"{name}_{bound}" for name in measures for bound in ("low", "high")]


def _get_interval_bounds(score: Score | DimensionScore, measures: Sequence[str]) -> list[float | None]:
    return [bound for name in measures for bound in score.intervals.get(name, (None, None))]


def _iter_parameter_rows(report: Report) -> Iterator[_CsvRow]:
    yield ["method", "parameter", "value"]
    for tuned in [Tuned(method=report.method, parameters=report.chosen), *report.tuned]:
        for name, value in tuned.parameters.items():
            yield [tuned.method, name, value]


def _format_csv(rows: Iterable[_CsvRow]) -> str:
    buffer = io.StringIO()
    csv.writer(buffer).writerows(
        [escape_formula(cell) if isinstance(cell, str) else cell for cell in row] for row in rows
    )
    return buffer.getvalue()
