"""Extractor specs: their compatibility checks and the encoding of feature rows."""

import numpy as np
import pytest
from support.networks import write_tiny_siglip

from kinspace.core.errors import ImageError, SetupError
from kinspace.core.serialization import ArrayModel, deserialize_model, serialize_model
from kinspace.core.settings import Settings
from kinspace.db.schema import upgrade_schema
from kinspace.db.tables import Extractor
from kinspace.features.colour import Colour
from kinspace.features.siglip import Siglip
from kinspace.models.artifacts import load_trained_model
from kinspace.models.extractor_spec import ExtractorSpec


def perturb_probe(spec):
    """Return a copy of `spec` whose probe features are 5% larger, as if another machine had computed them."""
    return spec.model_copy(update={"probe": {name: block * 1.05 for name, block in spec.probe.items()}})


def test_load_rejects_spec_with_different_probe_or_version():
    spec = ExtractorSpec.from_extractor(Colour(), Settings())
    assert spec.load(Settings()).version == "1"
    for mismatched in (perturb_probe(spec), spec.model_copy(update={"version": "0-1"})):
        with pytest.raises(SetupError, match="kinspace train"):
            mismatched.load(Settings())


def test_spec_with_different_probe_is_registered_separately(embedded):
    with embedded.open_context() as context:
        upgrade_schema(context.database)
        spec = ExtractorSpec.from_extractor(Colour(), context.settings)
        with context.database.begin_write() as session:
            session.add(
                Extractor(identity=spec.identity, serialized_spec=serialize_model(perturb_probe(spec)))
            )
        assert [
            context.register_extractor(ExtractorSpec.from_extractor(Colour(), context.settings))
            for _ in range(2)
        ] == [2, 2]


def test_rows_are_stored_as_float16():
    spec = ExtractorSpec.from_extractor(Colour(), Settings())
    row = spec.serialize_blocks(spec.probe)
    assert len(row) == 2 * (128 + 21)
    np.testing.assert_allclose(spec.deserialize_blocks([row, row])["lab"][1], spec.probe["lab"], atol=1e-3)


@pytest.mark.parametrize("block", [np.full(21, 7e4), np.full(21, -np.inf), np.full(21, np.nan), np.zeros(20)])
def test_unstorable_block_raises_image_error(block):
    spec = ExtractorSpec.from_extractor(Colour(), Settings())
    with pytest.raises(ImageError, match="block lab"):
        spec.serialize_blocks(spec.probe | {"lab": block})


def test_settings_apply_to_new_specs_but_not_stored_ones(tmp_path):
    write_tiny_siglip(tmp_path)
    default_settings = Settings(weights=tmp_path, cache=tmp_path)
    float32_settings, cuda_settings = (
        default_settings.model_copy(update=update)
        for update in ({"precision": "float32"}, {"device": "cuda"})
    )
    int8_spec, float32_spec = (
        deserialize_model(ExtractorSpec, serialize_model(ExtractorSpec.from_extractor(Siglip(), settings)))
        for settings in (default_settings, float32_settings)
    )
    assert (int8_spec.extractor.precision, float32_spec.extractor.precision) == ("int8", "float32")
    assert int8_spec.identity != float32_spec.identity
    assert (
        ExtractorSpec.from_extractor(Colour(), cuda_settings).identity
        == ExtractorSpec.from_extractor(Colour(), default_settings).identity
    )
    for spec, settings in (
        (int8_spec, float32_settings),
        (int8_spec, cuda_settings),
        (float32_spec, default_settings),
    ):
        assert spec.load(settings).tolerance == spec.extractor.load_cached(default_settings).tolerance


def test_newer_model_format_is_rejected():
    class NewerModel(ArrayModel):
        format: int = 99

    with pytest.raises(SetupError, match="format 99"):
        load_trained_model(serialize_model(NewerModel()))
