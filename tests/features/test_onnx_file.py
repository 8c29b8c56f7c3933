"""The extractor that runs a user's ONNX file."""

import numpy as np
import onnx
import onnx.parser
import pytest

from kinspace.core.errors import InputError, SetupError
from kinspace.core.settings import Settings
from kinspace.features.image import Picture
from kinspace.features.onnx_file import OnnxFile
from kinspace.models.extractor_spec import ExtractorSpec

PIXELS = np.random.default_rng(0).integers(256, size=(8, 8, 3), dtype=np.uint8)
NETWORK_TEXT = """
<ir_version: 9, opset_import: ["": 18]>
net (float[n, 3, 8, 8] image) => (float[n, 3, 8, 8] grid, float[n, 64, 3] tokens, float[n, 3, 1, 1] pool) {
    grid = Mul(image, gain)
    shape = Constant<value_ints = [0, 3, 64]>()
    flat = Reshape(grid, shape)
    tokens = Transpose<perm = [0, 2, 1]>(flat)
    pool = GlobalMaxPool(grid)
}"""


@pytest.fixture
def settings(tmp_path):
    (tmp_path / "weights").mkdir()
    return Settings(weights=tmp_path / "weights", cache=tmp_path / "cache")


def write_network(directory, gain=2.0, location=None, sparse=False):
    """Write `net.onnx` to `directory`. With `location`, its `gain` tensor goes in that external data file."""
    model = onnx.parser.parse_model(NETWORK_TEXT)
    tensor = onnx.numpy_helper.from_array(np.float32([gain]), "gain")
    if location:
        (directory / location).write_bytes(tensor.raw_data)
        tensor.ClearField("raw_data")
        tensor.data_location = onnx.TensorProto.EXTERNAL
        tensor.external_data.add(key="location", value=location)
    if sparse:
        indices = onnx.numpy_helper.from_array(np.int64([0]))
        model.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(tensor, indices, [1]))
    else:
        model.graph.initializer.append(tensor)
    (directory / "net.onnx").write_bytes(model.SerializeToString())


def make_extractor(**options):
    return OnnxFile(**{"name": "net", "file": "net.onnx", "size": 8} | options)


@pytest.mark.parametrize("location", [None, "net.data"])
def test_feature_maps_and_tokens_are_pooled(settings, location):
    write_network(settings.weights, location=location)
    blocks = make_extractor(mean=(0, 0.5, 1), deviation=(1, 2, 4)).load(settings).extract(Picture(PIXELS))
    values = 2 * (PIXELS.reshape(-1, 3) / 255 - [0, 0.5, 1]) / [1, 2, 4]
    expected = {"net.pool": values.max(0)}
    for output in ("grid", "tokens"):
        expected |= {f"net.{output}.mean": values.mean(0), f"net.{output}.spread": values.std(0)}
    assert blocks.keys() == expected.keys()
    for name, block in blocks.items():
        np.testing.assert_allclose(block, expected[name], atol=1e-5)


def test_channels_last_input_is_supported(settings):
    text = NETWORK_TEXT.partition("net (")[0] + (
        "net (float[1, h, w, 3] image) => (float[1, 3] top) { axes = Constant<value_ints = [1, 2]>()\n"
        "top = ReduceMax<keepdims = 0>(image, axes) }"
    )
    onnx.save(onnx.parser.parse_model(text), settings.weights / "net.onnx")
    blocks = make_extractor(mean=(0, 0, 0), deviation=(1, 1, 1)).load(settings).extract(Picture(PIXELS))
    np.testing.assert_allclose(blocks["net.top"], PIXELS.max(axis=(0, 1)) / 255, atol=1e-6)


def test_relative_path_resolves_in_weights_or_working_directory(settings, tmp_path, monkeypatch):
    write_network(tmp_path)
    monkeypatch.chdir(tmp_path)
    extractor = make_extractor(outputs=("pool",))
    assert extractor.list_file_paths() == ["net.onnx"]
    assert list(extractor.load(Settings(weights=None)).extract(Picture(PIXELS))) == ["net.pool"]
    with pytest.raises(SetupError, match="KINSPACE_WEIGHTS"):
        extractor.load(settings)


@pytest.mark.parametrize("location", [None, "net.data"])
def test_version_depends_on_weights(settings, location):
    versions = []
    for gain in (2, 3, 2):
        write_network(settings.weights, gain, location)
        versions.append(make_extractor().load(settings).version)
    assert versions[0] == versions[2] != versions[1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"size": 9}, r"takes the shape \['n', 3, 8, 8\]"),
        ({"outputs": ["top"]}, '"top". It has: grid, tokens, pool'),
    ],
)
def test_parameters_that_mismatch_file_are_rejected(settings, options, message):
    write_network(settings.weights)
    with pytest.raises(InputError, match=message):
        make_extractor(**options).load(settings)


@pytest.mark.parametrize("data", [b"", b"image,x,y"])
def test_non_onnx_file_is_rejected(settings, data):
    (settings.weights / "net.onnx").write_bytes(data)
    with pytest.raises(InputError, match=r"net\.onnx"):
        make_extractor().load(settings)


@pytest.mark.parametrize("gain", [1e9, np.nan])
def test_nan_or_overflowing_output_is_rejected(settings, gain):
    write_network(settings.weights, gain)
    with pytest.raises(InputError, match=r"net\.grid\.mean.*not finite, or is outside"):
        ExtractorSpec.from_extractor(make_extractor(), settings)


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("location", ["../outside", "{}/outside", "link"])
def test_external_data_outside_directory_is_rejected(settings, tmp_path, location, sparse):
    (settings.weights / "link").symlink_to(tmp_path / "outside")
    write_network(settings.weights, location=location.format(tmp_path), sparse=sparse)
    with pytest.raises(InputError, match="within its own directory"):
        make_extractor().load(settings)
