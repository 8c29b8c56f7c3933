import numpy as np
import pandas as pd
import pytest
from PIL import Image
from scipy.ndimage import binary_erosion
from scipy.spatial.distance import pdist

from kinspace.cli.demo_data import write_samples
from kinspace.core.errors import InputError


def read_files(directory):
    return {path.relative_to(directory): path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    return write_samples(tmp_path_factory.mktemp("samples") / "new", image_count=60, judged_count=45)


@pytest.fixture(scope="module")
def images(samples):
    return np.array([Image.open(path) for path in sorted(samples.images.iterdir())], float)


def test_first_images_are_judged_and_all_have_true_coordinates(samples):
    truth = pd.read_csv(samples.truth)
    assert list(truth) == ["image", "lightness", "warmth", "grain", "spikiness"]
    assert list(truth.image) == sorted(path.name for path in samples.images.iterdir())
    assert list(truth.image) == [f"pebble_{number:03}.jpg" for number in range(60)]
    assert pd.read_csv(samples.coords).equals(truth[:45])


def test_every_dimension_correlates_with_image_statistic(samples, images):
    def compute_statistics(image):
        grey = image.mean(axis=2)
        mask = (image.min(axis=2) < 195) | (np.ptp(image, axis=2) > 20)
        centre_colour = image[76:116, 76:116].mean(axis=(0, 1))
        outline = mask & ~binary_erosion(mask)
        return (
            centre_colour.mean(),
            centre_colour[0] / centre_colour[2],
            grey[76:116, 76:116].std() / centre_colour.mean(),
            outline.sum() ** 2 / mask.sum(),
        )

    statistics = pd.DataFrame(
        map(compute_statistics, images), columns=["lightness", "warmth", "grain", "spikiness"]
    )
    truth = pd.read_csv(samples.truth)[statistics.columns]
    assert statistics.corrwith(truth, method="spearman").min() > 0.7


def test_images_have_white_background_and_no_near_copies(images):
    assert images.shape[1:] == (192, 192, 3)
    assert min(images[:, [0, -1]].min(), images[:, :, [0, -1]].min()) > 235
    assert pdist(images[:, ::4, ::4].reshape(60, -1), "cityblock").min() / (48 * 48 * 3) > 5


def test_output_is_determined_by_seed(tmp_path):
    for name, seed in [("a", 0), ("b", 0), ("c", 1)]:
        write_samples(tmp_path / name, 3, 2, seed)
    first, repeated, other = (read_files(tmp_path / name) for name in "abc")
    assert first == repeated
    assert not set(first.values()) & set(other.values())


def test_second_call_restores_missing_files_and_keeps_others(tmp_path):
    samples = write_samples(tmp_path, 3, 2)
    (tmp_path / "notes.txt").write_text("mine")
    expected = read_files(tmp_path)
    (samples.images / "pebble_001.jpg").unlink()
    write_samples(tmp_path, 3, 2)
    assert read_files(tmp_path) == expected


@pytest.mark.parametrize("name", ["truth.csv", "images/pebble_002.jpg", "coords.csv/inside", "images"])
def test_conflicting_user_file_prevents_all_writes(tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("mine")
    with pytest.raises(InputError, match="exists"):
        write_samples(tmp_path, 3, 2)
    assert list(read_files(tmp_path).values()) == [b"mine"]


def test_judged_count_cannot_exceed_image_count(tmp_path):
    with pytest.raises(InputError, match="0 to 3"):
        write_samples(tmp_path, 3, 4)
