from kinspace.core.schemas.metrics import Curve, Score
from kinspace.features.registry import _BUILT_IN_CLASSES
from kinspace.models.recipe import read_recipe
from kinspace.reports.methods_text import CITATIONS_BY_KIND, REFERENCES, add_methods_paragraph
from kinspace.reports.render import render_report_page


def describe_with_recipe(report, recipe_name, extractor_slice=slice(None)):
    recipe = read_recipe(recipe_name)
    return add_methods_paragraph(report, recipe.model_dump(mode="json"), recipe.features[extractor_slice])


def get_cited_authors(report):
    return {reference.partition(",")[0] for reference in report.references}


def test_report_without_intervals_or_version_renders_methods_paragraph(report_factory):
    report, evidence = report_factory(recipe="<b>")
    report = describe_with_recipe(report, "default", slice(2))
    assert get_cited_authors(report) == {"Oquab", "Rasmussen", "Breiman"}
    for expected in (
        "40 images in 3 dimensions",
        "patches = 121",
        "5-fold",
        "was 0.91,",
        "also tried local binary",
    ):
        assert expected in report.methods_paragraph
    page = render_report_page(report, evidence, lambda names: {})
    assert "Stacked regressions" in page
    assert "95% CI" not in page
    assert "<b>" not in page


def test_paragraph_cites_only_used_components(report_factory):
    thesis = describe_with_recipe(report_factory(method="weighting")[0], "thesis")
    assert get_cited_authors(thesis) == {"Swain", "Dalal", "Ojala", "Lowe", "Csurka", "Smola"}
    report, _ = report_factory(
        method="joint",
        judgments="answers",
        chosen={"method": "ckl", "blocks": "hsv"},
        curves=[Curve(against="answers", tested_on="", values=[600, 1200], scores=[0.7, 0.8])],
        held_out=Score(answer_accuracy=0.8, intervals={"answer_accuracy": (0.75, 0.85)}),
    )
    joint = describe_with_recipe(report, "answers", slice(1, 2))
    assert get_cited_authors(joint) == {"Tamuz", "Rasmussen", "Efron", "Hesterberg"}
    assert "1,200 answers about 40 images" in joint.methods_paragraph
    assert "80.0% (95% CI 75.0% to 85.0%)" in joint.methods_paragraph


def test_citation_table_covers_built_in_extractors_and_all_references():
    assert {extractor_type.model_fields["kind"].default for extractor_type in _BUILT_IN_CLASSES} <= set(
        CITATIONS_BY_KIND
    )
    assert {key for _, *keys in CITATIONS_BY_KIND.values() for key in keys} == set(REFERENCES)
