import re
from base64 import b64encode
from dataclasses import replace
from html.parser import HTMLParser

import numpy as np
import pytest

from kinspace.core.schemas.base import Failure
from kinspace.core.schemas.metrics import Curve, MethodScore, Score, Tuned
from kinspace.reports.evidence import Drawings
from kinspace.reports.render import render_report_page

pytestmark = pytest.mark.filterwarnings("error")


def make_thumbnails(names):
    return {name: name.encode() for name in names}


class ParsedPage(HTMLParser):
    """The tags and the visible text of a rendered report."""

    def __init__(self, report, evidence, load_thumbnails=make_thumbnails):
        super().__init__()
        self.html = render_report_page(report, evidence, load_thumbnails)
        self.tags, self.text = [], ""
        self.feed(self.html[self.html.index("<body>") :])
        self.text = " ".join(self.text.split())

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.text += data

    def get_attribute_values(self, attribute):
        """Return the values of `attribute` in all tags, in document order."""
        return [attributes[attribute] for _, attributes in self.tags if attribute in attributes]


@pytest.mark.parametrize(
    ("learned", "expected_class"), [(True, "verdict learned"), (False, "verdict unlearned")]
)
def test_page_starts_with_verdict_and_warnings(report_factory, learned, expected_class):
    page = ParsedPage(*report_factory(learned=learned, verdict="So it is.", warnings=["Mind this."]))
    assert page.text.startswith("Kinspace report So it is. Warning Mind this.")
    assert expected_class in page.get_attribute_values("class")


def test_page_has_no_external_resources(report_factory):
    page = ParsedPage(*report_factory())
    assert all(
        link.startswith(("#", "data:image/jpeg"))
        for link in page.get_attribute_values("src") + page.get_attribute_values("href")
    )
    assert not re.search(r"<script|<link|url\(|@import", page.html)


def test_rendering_is_deterministic(report_factory):
    assert ParsedPage(*report_factory(anchors=4000)).html == ParsedPage(*report_factory(anchors=4000)).html


def test_thumbnails_are_loaded_once_and_all_embedded(report_factory):
    calls = []
    page = ParsedPage(
        *report_factory(anchors=50_000, placed=3000),
        lambda image_names: calls.append(image_names) or make_thumbnails(image_names),
    )
    [names] = calls
    assert 50 < len(names) == len(set(names)) < 300
    assert all(b64encode(name.encode()).decode() in page.html for name in names)
    assert "3,000 of 50,000" in page.text
    assert len(page.html) < 300_000


def test_images_without_thumbnails_render_as_dots_and_names(report_factory):
    page = ParsedPage(*report_factory(), lambda names: {})
    assert not {"img", "image"} & {tag for tag, _ in page.tags}
    assert {"dots anchor", "dots placed"} <= set(page.get_attribute_values("class"))
    assert "anchor_" in page.text


def test_user_text_is_escaped(report_factory):
    text = '</title></svg><script x="">$a_$ & {{ 7 }} 岩 صخرة'
    failed = [Failure(image=text, cause=text)]
    fields = {"collection": text, "verdict": text, "warnings": [text], "failed": failed}
    page = ParsedPage(*report_factory((1, 1), names=[text, "b"], prefix=text, **fields))
    assert "<script" not in page.html
    assert f"{text}anchor_" in page.text
    assert f"{text}{text}" in page.text


@pytest.mark.parametrize("placed", [0, 7])
@pytest.mark.parametrize("offset", [0, 2000.1])
@pytest.mark.parametrize(
    "spreads", [(1,), (0,), (1, 1), (0, 1), (0, 0, 0), (1, 0, 1, 1), (1e9, 1e-9), (1e9, 1, 1e-9)]
)
def test_degenerate_spaces_render_finite_numbers(report_factory, spreads, offset, placed):
    page = ParsedPage(*report_factory(spreads, anchors=10, placed=placed, offset=offset), lambda names: {})
    assert not re.search(r"\b(nan|inf|None)\b", page.html)
    assert page.text.count("Constant:") == spreads.count(0)
    assert ("novel" in page.get_attribute_values("id")) == bool(placed)


def test_all_dimensions_are_listed_and_plots_are_limited(report_factory):
    report, evidence = report_factory([1] * 1000, anchors=10)
    page = ParsedPage(report, evidence)
    assert set(report.dimensions) <= set(page.text.split())
    assert page.html.count("<svg") < 30


def test_methods_are_ranked_with_baseline_ratios(report_factory):
    methods = [
        MethodScore(name="rvm", mee=9),
        MethodScore(name="rnm", mee=6),
        MethodScore(name="stacking", mee=2, mae=1.5, mse=3, r2=0.8),
    ]
    page = ParsedPage(*report_factory(methods=methods))
    assert "stacking used 2.00 1.50 3.00 0.80 4.50 3.00 rnm" in page.text
    assert page.get_attribute_values("class").count("used") == 1


def test_sections_without_metrics_are_omitted(report_factory):
    page = ParsedPage(*report_factory(held_out=Score(), methods=[MethodScore(name="stacking")]))
    assert page.get_attribute_values("id") == [
        "space",
        "distribution",
        "shifts",
        "neighbours",
        "worst",
        "novel",
    ]


def test_worst_anchor_is_listed_first_with_its_largest_error_dimension(report_factory):
    report, evidence = report_factory(anchors=3000)
    evidence.true_positions[2500], evidence.predicted[2500] = (0, 10, 0), (30, -30, 0)
    first_card = re.search(r"anchor_\d+.jpg Error.*?predicted \S+", ParsedPage(report, evidence).text)
    assert first_card[0] == "anchor_2500.jpg Error 50.0 Most on d2: given 10, predicted −30"


def test_images_without_radius_sort_first_at_equal_novelty(report_factory):
    report, evidence = report_factory()
    evidence.novelty[[3, 5, 8]] = 1
    evidence.radius[[5, 8]] = np.nan, 2
    text = ParsedPage(report, evidence).text
    assert re.findall(r"placed_(\d+).jpg Novelty", text)[:3] == ["5", "8", "3"]
    assert "placed_5.jpg Novelty 1.00 No radius" in text
    assert "1 of 20" in text


def test_long_failure_list_is_truncated_with_notice(report_factory):
    text = ParsedPage(
        *report_factory(failed=[Failure(image=f"{index}.png", cause="truncated") for index in range(1200)])
    ).text
    assert text.count("truncated") == 50
    assert "The first 50 of 1,200" in text


@pytest.mark.parametrize("methods", [3, 20])
def test_tuned_parameters_are_listed_and_collapsed_for_many_methods(report_factory, methods):
    page = ParsedPage(
        *report_factory(
            tuned=[Tuned(method=f"m{index}", parameters={"C": "<30>"}) for index in range(methods)]
        )
    )
    assert "m2 C <30>" in page.text
    assert ("<details" in page.html) == (methods == 20)


def test_learned_space_has_neighbours_and_features_sections(report_factory):
    report, evidence = report_factory(judgments="answers", held_out=Score(), methods=[])
    evidence.predicted[2:] = np.nan
    page = ParsedPage(report, replace(evidence, drawings=Drawings("anchor_1.jpg", {"hog": b"png"})))
    assert page.get_attribute_values("id") == ["space", "rivals", "neighbours", "novel", "features"]
    assert "data:image/png;base64,cG5n" in page.get_attribute_values("src")


def test_curve_spans_chart_bounds(report_factory):
    curve = Curve(against="answers", tested_on="held-out answers", values=[50, 100], scores=[0.6, 0.7])
    page = ParsedPage(*report_factory(curves=[curve]))
    assert "M236 188L428 12" in page.get_attribute_values("d")
    assert "+0.100, so more are likely to help" in page.text
