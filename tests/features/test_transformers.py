"""The SigLIP and DINOv2 graphs against NumPy references, with small generated weights."""

import numpy as np
import onnxruntime
import pytest
from pydantic import ValidationError
from support.networks import run_reference_dinov2, run_reference_siglip, write_tiny_dinov2, write_tiny_siglip

from kinspace.core.errors import SetupError
from kinspace.core.settings import Settings
from kinspace.features.dinov2 import Dinov2
from kinspace.features.image import Picture
from kinspace.features.networks.runtime import apply_network_settings
from kinspace.features.siglip import Siglip

CUDA = "CUDAExecutionProvider"
HAS_CUDA = CUDA in onnxruntime.get_available_providers()
RUNTIME_OPTIONS = [
    ({"precision": "float32"}, 1e-4),
    ({"precision": "int8"}, 0.1),
    pytest.param({"device": "cuda"}, 1e-4, marks=pytest.mark.skipif(not HAS_CUDA, reason="no CUDA provider")),
]


@pytest.fixture
def settings(tmp_path):
    return Settings(weights=tmp_path, cache=tmp_path / "cache")


def make_noise(height, width):
    return np.random.default_rng(1).integers(256, size=(height, width, 3), dtype=np.uint8)


def compute_relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize(("options", "tolerance"), RUNTIME_OPTIONS)
def test_siglip_matches_numpy_reference(settings, options, tolerance):
    pixels = make_noise(64, 64)
    pooled, states = run_reference_siglip(write_tiny_siglip(settings.weights), pixels)
    expected = {"siglip.class": pooled}
    for layer in (5, 0):
        expected |= {
            f"siglip.{layer}.mean": states[layer].mean(0),
            f"siglip.{layer}.spread": states[layer].std(0),
        }
    blocks = Siglip(layers=(5, 0), **options).load(settings).extract(Picture(pixels))
    assert blocks.keys() == expected.keys()
    assert max(compute_relative_error(blocks[name], expected[name]) for name in blocks) < tolerance


@pytest.mark.parametrize(("options", "tolerance"), RUNTIME_OPTIONS)
@pytest.mark.parametrize(("size", "depth"), [("base", 12), ("large", 24)])
def test_larger_dinov2_sizes_match_numpy_reference(settings, size, depth, options, tolerance):
    pixels = make_noise(56, 84)
    *_, (token, mean) = run_reference_dinov2(write_tiny_dinov2(settings.weights, size, depth), pixels, depth)
    blocks = Dinov2(size=size, patches=24, **options).load(settings).extract(Picture(pixels))
    assert compute_relative_error(blocks[f"dinov2.{depth}.class"], token) < tolerance
    assert compute_relative_error(blocks[f"dinov2.{depth}.mean"], mean) < tolerance


def test_dinov2_sizes_have_distinct_block_names(settings):
    names = []
    for size in ("small", "base", "large"):
        write_tiny_dinov2(settings.weights, size, 1)
        names += Dinov2(size=size, layers=(1,)).load_cached(settings).extract(Picture(make_noise(20, 20)))
    assert len(set(names)) == 9


@pytest.mark.parametrize(
    "options", [{"layers": (13,)}, {"size": "large", "layers": (25,)}, {"layers": (3, 3)}]
)
def test_layers_are_validated_against_size(options):
    with pytest.raises(ValidationError, match="layers 0 to"):
        Dinov2(**options)


@pytest.mark.parametrize("network", [Siglip(precision="float32"), Dinov2(patches=16, precision="float32")])
def test_mirror_averages_image_with_its_reflection(settings, network):
    write_tiny_siglip(settings.weights)
    write_tiny_dinov2(settings.weights, "small", 12)
    pixels = np.zeros((128, 128, 3), np.uint8)
    pixels[20:100, 10:60] = make_noise(80, 50)
    original, mirrored = (
        network.load(settings).extract(Picture(view)) for view in (pixels, pixels[:, ::-1].copy())
    )
    averaged = network.model_copy(update={"mirror": True}).load(settings).extract(Picture(pixels))
    assert max(compute_relative_error(original[name], mirrored[name]) for name in averaged) > 0.05
    assert (
        max(
            compute_relative_error(averaged[name], (original[name] + mirrored[name]) / 2) for name in averaged
        )
        < 1e-3
    )


def test_cuda_implies_float32():
    extractor = apply_network_settings(Dinov2(precision="int8", mirror=True), Settings(device="cuda"))
    assert (extractor.device, extractor.precision, extractor.mirror) == ("cuda", "float32", True)


@pytest.mark.skipif(HAS_CUDA, reason="the CUDA provider is installed")
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_cuda_never_falls_back_to_cpu(settings, monkeypatch):
    write_tiny_siglip(settings.weights)
    with pytest.raises(SetupError, match=r"no CUDA provider.*onnxruntime-gpu"):
        Siglip(device="cuda").load(settings)
    # Simulate an installed provider whose shared libraries are missing.
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [CUDA])
    with pytest.raises(SetupError, match="CUDA provider did not"):
        Siglip(device="cuda").load(settings)
