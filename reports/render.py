"""Rendering of the report and the model comparison as self-contained HTML pages without scripts."""

from base64 import b64encode
from collections.abc import Callable, Mapping
from functools import cache

from jinja2 import Environment, PackageLoader, StrictUndefined

from ..core.schemas.metrics import Report
from ..core.schemas.models import METRIC_LABELS, Comparison
from .evidence import Evidence, Section
from .formatting import format_amount, format_count, format_fixed, format_interval, format_percent
from .image_sections import (
    build_copies_section,
    build_failed_section,
    build_features_section,
    build_neighbours_section,
    build_novel_section,
    build_shifts_section,
    build_space_section,
    build_worst_section,
    describe_grouped_anchors,
)
from .methods_text import build_paragraph_section
from .score_sections import (
    build_baselines_section,
    build_breakdown_section,
    build_curves_section,
    build_dimensions_section,
    build_distribution_section,
    build_headline_section,
    build_methods_section,
    build_parameters_section,
)

SECTION_BUILDERS: tuple[Callable[[Report, Evidence], Section | None], ...] = (
    build_headline_section,
    build_space_section,
    build_methods_section,
    build_baselines_section,
    build_curves_section,
    build_dimensions_section,
    build_breakdown_section,
    build_distribution_section,
    build_shifts_section,
    build_neighbours_section,
    build_worst_section,
    build_novel_section,
    build_parameters_section,
    build_features_section,
    build_copies_section,
    build_failed_section,
    build_paragraph_section,
)
"""The section builders, in page order. Each returns None if the report has no data for its section."""


def render_report_page(
    report: Report, evidence: Evidence, load_thumbnails: Callable[[list[str]], Mapping[str, bytes]]
) -> str:
    """Return the report page, to be written as UTF-8.

    `load_thumbnails` is called once with image names, and returns a JPEG for each image that has a thumbnail.
    """
    sections = [section for build in SECTION_BUILDERS if (section := build(report, evidence))]
    image_names = list(dict.fromkeys(name for section in sections for name in section.images))
    pictures = {name: encode_data_url(jpeg, "jpeg") for name, jpeg in load_thumbnails(image_names).items()}
    return (
        _get_template_environment()
        .get_template("page.html")
        .render(report=report, sections=sections, pictures=pictures)
    )


def render_comparison(
    comparison: Comparison, load_thumbnails: Callable[[list[str]], Mapping[str, bytes]]
) -> str:
    """Return the page that compares two models. `load_thumbnails` is as for `render_report_page`."""
    image_names = {name for row in comparison.neighbours for name in (row.image, *row.first, *row.second)}
    pictures = {
        name: encode_data_url(jpeg, "jpeg") for name, jpeg in load_thumbnails(sorted(image_names)).items()
    }
    template = _get_template_environment().get_template("comparison.html")
    return template.render(comparison=comparison, measures=METRIC_LABELS, pictures=pictures)


def encode_data_url(data: bytes, image_format: str) -> str:
    """Return the image file `data` as a base64 data URL."""
    return f"data:image/{image_format};base64,{b64encode(data).decode()}"


@cache
def _get_template_environment() -> Environment:
    """Return the Jinja environment, with the filters that the templates use."""
    environment = Environment(
        loader=PackageLoader(__name__.rpartition(".")[0], "templates"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        format_amount=format_amount,
        format_fixed=format_fixed,
        describe_grouped_anchors=describe_grouped_anchors,
        format_interval=format_interval,
        format_percent=format_percent,
        format_count=format_count,
        encode_data_url=encode_data_url,
    )
    return environment
