"""The DINOv2 extractor: its ONNX graph, graph cache and weights lookup."""

import hashlib
import os

import numpy as np
import pytest
from safetensors.numpy import load_file
from support.networks import run_reference_dinov2

from kinspace.core.errors import SetupError
from kinspace.core.settings import Settings
from kinspace.features.dinov2 import Dinov2
from kinspace.features.image import Picture
from kinspace.features.networks.weights import compute_weights_digest, find_weights
from kinspace.models.extractor_spec import decode_to_picture

REPOSITORY = "facebook/dinov2-small"


@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-3), ("int8", 0.2)])
def test_graph_matches_numpy_reference(pebbles, tmp_path, precision, tolerance):
    pixels = np.ascontiguousarray(decode_to_picture(pebbles.files[0].read_bytes()).pixels[55:139, 40:152])
    blocks = Dinov2(patches=48, precision=precision).load(Settings(cache=tmp_path)).extract(Picture(pixels))
    reference = list(
        run_reference_dinov2(load_file(find_weights(REPOSITORY, Settings().weights)), pixels, 12)
    )
    for layer in (3, 12):
        for name, expected in zip(("class", "mean"), reference[layer - 1], strict=True):
            assert np.linalg.norm(blocks[f"dinov2.{layer}.{name}"] - expected) < tolerance * np.linalg.norm(
                expected
            )


def test_truncated_cached_graph_is_rebuilt(pebbles, tmp_path):
    extractor, picture = Dinov2(layers=(1,)), decode_to_picture(pebbles.files[0].read_bytes())
    expected = extractor.load(Settings(cache=tmp_path)).extract(picture)
    (graph_path,) = tmp_path.glob("*.onnx")
    graph_bytes = graph_path.read_bytes()
    graph_path.write_bytes(graph_bytes[: len(graph_bytes) // 2])
    np.testing.assert_equal(extractor.load(Settings(cache=tmp_path)).extract(picture), expected)
    assert graph_path.read_bytes() == graph_bytes


def test_weights_are_read_from_configured_directory(tmp_path):
    with pytest.raises(SetupError, match=r"huggingface\.co/facebook/dinov2-small.*KINSPACE_WEIGHTS"):
        find_weights(REPOSITORY, tmp_path)
    (tmp_path / "dinov2-small").mkdir()
    truncated_path = tmp_path / "dinov2-small/model.safetensors"
    truncated_path.write_bytes(find_weights(REPOSITORY, Settings().weights).read_bytes()[:1_000_000])
    assert find_weights(REPOSITORY, tmp_path) == truncated_path
    with pytest.raises(SetupError, match="cut short"):
        Dinov2().load(Settings(weights=tmp_path, cache=tmp_path))


def test_top_level_weights_file_is_used_only_for_default_network(tmp_path):
    (tmp_path / "model.safetensors").touch()
    assert find_weights(REPOSITORY, tmp_path) == tmp_path / "model.safetensors"
    with pytest.raises(SetupError, match="dinov2-base"):
        find_weights("facebook/dinov2-base", tmp_path)


def test_large_file_is_rehashed_only_when_changed(tmp_path):
    file, cache = tmp_path / "weights", tmp_path / "cache"
    file.write_bytes(bytes(2**24))
    digest = compute_weights_digest(file, cache)
    (digest_path,) = cache.iterdir()
    digest_path.write_text(digest[:10])
    assert compute_weights_digest(file, cache) == digest == hashlib.sha256(bytes(2**24)).hexdigest()
    digest_path.write_text("f" * 64)
    assert compute_weights_digest(file, cache) == "f" * 64

    original_stat = file.stat()
    file.write_bytes(b"x" * 2**24)
    os.utime(file, ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))
    assert compute_weights_digest(file, cache) == hashlib.sha256(b"x" * 2**24).hexdigest()
