"""Finding image files in directories."""

import os
import sys

import numpy as np
import pytest
from PIL import Image

from kinspace.core.errors import InputError
from kinspace.formats.images.discovery import find_images, is_image_candidate
from kinspace.reports.heatmap import draw_heatmap

JPEG_SIGNATURE = b"\xff\xd8\xff\xe0"
requires_linux = pytest.mark.skipif(
    sys.platform != "linux", reason="needs symlinks, FIFOs and non-UTF-8 file names"
)


def write_files(directory, *names, data=JPEG_SIGNATURE):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(data)


def test_names_are_sorted_relative_paths_with_prefix(tmp_path):
    write_files(tmp_path, "set/b/1.jpg", "set/a/1.jpg", "set/cafe\u0301 #1%+.JPG", "other/2.png")
    result = find_images([tmp_path / "set", tmp_path / "other/2.png"], "new/")
    assert list(result.files) == ["new/2.png", "new/a/1.jpg", "new/b/1.jpg", "new/caf\xe9 #1%+.JPG"]
    assert result.files["new/a/1.jpg"] == tmp_path / "set/a/1.jpg"


def test_non_image_files_are_skipped_and_counted(tmp_path):
    ignored_names = [".DS_Store", "._a.jpg", ".kinspace/a.jpg", "__MACOSX/a.jpg", "Thumbs.db", "a.jpg.xmp"]
    write_files(tmp_path, *ignored_names, "out/report.html", "scan", "scan.001")
    write_files(tmp_path, "README", "empty.PNG", "photo.CR2", "logo.svg", data=b"")
    result = find_images([tmp_path])
    assert list(result.files) == ["empty.PNG", "logo.svg", "photo.CR2", "scan", "scan.001"]
    assert (result.skipped, result.refused) == (8, [])
    assert not any(map(is_image_candidate, [*ignored_names, "folder/"]))
    assert all(map(is_image_candidate, result.files))


@requires_linux
def test_symlinks_are_followed_and_cycles_terminate(tmp_path):
    write_files(tmp_path, "set/a/1.jpg", "elsewhere/2.jpg", "beside.jpg")
    links = {"a/loop": "set", "up": ".", "more": "elsewhere", "gone.jpg": "gone", "self.jpg": "set/self.jpg"}
    for link, target in links.items():
        (tmp_path / "set" / link).symlink_to(tmp_path / target)
    os.mkfifo(tmp_path / "set/pipe.jpg")
    result = find_images([tmp_path / "set"])
    assert list(result.files) == ["a/1.jpg", "more/2.jpg"]
    assert [failure.image for failure in result.refused] == ["gone.jpg", "self.jpg"]


@requires_linux
def test_invalid_file_name_fails_only_that_file(tmp_path):
    write_files(tmp_path, "a\nb.jpg", os.fsdecode(b"caf\xe9.jpg"), "good.jpg")
    result = find_images([tmp_path])
    assert list(result.files) == ["good.jpg"]
    assert len([failure.model_dump_json() for failure in result.refused]) == 2


def test_unreadable_directory_fails_only_that_directory(tmp_path, monkeypatch):
    write_files(tmp_path, "locked/1.jpg", "2.jpg")
    scandir = os.scandir

    def scan_unless_locked(path):
        if path == tmp_path / "locked":
            raise PermissionError(13, "Permission denied")
        return scandir(path)

    monkeypatch.setattr(os, "scandir", scan_unless_locked)
    result = find_images([tmp_path])
    assert (list(result.files), result.refused[0].image) == (["2.jpg"], "locked")


def test_name_collision_between_different_files_raises(tmp_path):
    write_files(tmp_path, "cats/1.jpg", "dogs/1.jpg")
    assert len(find_images([tmp_path / "cats", tmp_path / "cats/1.jpg"]).files) == 1
    with pytest.raises(InputError, match="--prefix"):
        find_images([tmp_path / "cats", tmp_path / "dogs"])


def test_missing_path_raises(tmp_path):
    with pytest.raises(InputError, match="nowhere: no such file"):
        find_images([tmp_path / "nowhere"])


def test_files_written_by_kinspace_are_skipped_and_counted(tmp_path):
    write_files(
        tmp_path, "home/kinspace.db", "home/kinspace.db-shm", "home/objects/images/ab/ab12", "objects/1.jpg"
    )
    heatmap = draw_heatmap(Image.new("RGB", (8, 8)), np.ones((2, 2)), (slice(0, 1), slice(0, 1)))
    write_files(tmp_path, "heat.png", data=heatmap)
    result = find_images([tmp_path, tmp_path / "home/objects/images"])
    assert (list(result.files), result.skipped) == (["objects/1.jpg"], 5)


def test_hidden_prefix_raises(tmp_path):
    with pytest.raises(InputError, match="hidden directory"):
        find_images([tmp_path], ".new")
