"""Extractors that other distributions register through entry points."""

import re
import sys
from pathlib import Path

import numpy as np
import pytest
from pydantic import TypeAdapter, ValidationError

from kinspace.core.errors import SetupError
from kinspace.core.serialization import deserialize_model, serialize_model
from kinspace.core.settings import Settings
from kinspace.features.colour import Colour
from kinspace.features.image import Picture
from kinspace.features.registry import AnyExtractor, load_extractor_classes
from kinspace.models.extractor_spec import ExtractorSpec

DOCS_PATH = Path(__file__).parents[2] / "docs/features.md"
ENTRY_POINTS = """[kinspace.extractors]
brightness = my_features:Brightness
misnamed = my_features:Brightness
broken = my_features:Missing
colour = my_features:Brightness
"""


def parse_extractor(**fields):
    return TypeAdapter(AnyExtractor).validate_python(fields)


@pytest.fixture
def entry_points_file(tmp_path, monkeypatch):
    """Install a distribution with the example extractor from the docs, and yield its `entry_points.txt`."""
    (example,) = re.findall(r"```python\n(.*?)```", DOCS_PATH.read_text("utf-8"), re.DOTALL)
    (tmp_path / "my_features.py").write_text(example)
    dist_info = tmp_path / "my_features-1.0.dist-info"
    dist_info.mkdir()
    (dist_info / "METADATA").write_text("Metadata-Version: 2.1\nName: my-features\nVersion: 1.0\n")
    (dist_info / "entry_points.txt").write_text(ENTRY_POINTS)
    monkeypatch.syspath_prepend(tmp_path)
    yield dist_info / "entry_points.txt"
    sys.modules.pop("my_features", None)


def test_plugin_spec_round_trips_with_its_fields(entry_points_file):
    serialized = serialize_model(
        ExtractorSpec.from_extractor(parse_extractor(kind="brightness", bins=2), Settings())
    )
    blocks = (
        deserialize_model(ExtractorSpec, serialized)
        .load(Settings())
        .extract(Picture(np.zeros((4, 4, 3), np.uint8)))
    )
    np.testing.assert_equal(blocks, {"brightness(bins=2)": [1, 0]})

    entry_points_file.unlink()
    with pytest.raises(SetupError, match=r'"brightness" is not installed.*dinov2'):
        deserialize_model(ExtractorSpec, serialized)


def test_unknown_field_error_names_field(entry_points_file):
    with pytest.raises(ValidationError) as raised:
        parse_extractor(kind="brightness", bin=2)
    assert raised.value.errors()[0]["loc"] == ("bin",)


@pytest.mark.parametrize(
    ("kind", "message"), [("broken", "cannot be imported"), ("misnamed", "must be a subclass")]
)
def test_invalid_entry_point_fails_only_when_requested(entry_points_file, kind, message):
    kinds = load_extractor_classes()
    assert kinds["colour"] is Colour and "brightness" in kinds and kind not in kinds
    with pytest.raises(SetupError, match=message):
        parse_extractor(kind=kind)
