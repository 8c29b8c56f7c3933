"""Symlinks, touched files and mass deletions in a watched directory, one listing at a time."""

import io
import os
import threading
from contextlib import ExitStack, closing
from types import SimpleNamespace

import pytest
from fastapi.testclient import TestClient
from sqlalchemy import select
from support.sites import make_noise_image, write_noise_images

from kinspace.api.app import create_app
from kinspace.core.errors import NotFoundError
from kinspace.core.settings import Settings
from kinspace.db.tables import Content, Source
from kinspace.scheduler.runtime import create_runtime
from kinspace.scheduler.source_sync import SourceSynchronizer
from kinspace.service.context import open_context
from kinspace.service.status import describe_source
from kinspace.storage.sources import DirectoryReader


@pytest.fixture
def watch_directory(tmp_path):
    """A function that registers a directory through the API, with `allowed` and `shared` as the allowed sources."""
    allowed_sources = f"{tmp_path / 'allowed'},{tmp_path / 'shared'}"
    with ExitStack() as stack:

        def create_context(**options):
            settings = Settings(home=tmp_path / "home", write_seconds=0, **options)
            return stack.enter_context(closing(open_context(settings, create_runtime)))

        def register_source(directory, operator=False, scheduler_sources=allowed_sources):
            context = create_context(allowed_sources=allowed_sources)
            # No background scheduler runs, so each listing is one call of `scan_source`.
            context.runtime = SimpleNamespace(start_background_tasks=lambda: None, close=lambda: None)
            api = TestClient(
                create_app(context, operator), base_url="http://localhost/v1/collections/default"
            )
            assert api.post("/sources", json={"location": str(directory)}).status_code == 201
            with context.database.begin_read() as session:
                source = session.scalars(select(Source)).one()
                synchronizer = SourceSynchronizer(
                    create_context(allowed_sources=scheduler_sources), source, lambda: None
                )

            def scan_source():
                synchronizer.scan_source(threading.Event())
                return sorted(image["image"] for image in api.get("/images").json()["images"])

            def get_source_info():
                with context.database.begin_read() as session:
                    return describe_source(session, session.get_one(Source, source.id))

            return SimpleNamespace(
                api=api, context=context, scan_source=scan_source, get_source_info=get_source_info
            )

        yield register_source


def test_symlinks_to_outside_are_refused_and_named(watch_directory, tmp_path):
    root, outside = (
        write_noise_images(tmp_path / "allowed", [1]),
        write_noise_images(tmp_path / "allowed-not", [2]),
    )
    (root / "inside.png").symlink_to("1.png")
    (root / "shared").symlink_to(write_noise_images(tmp_path / "shared", [3]))
    (root / "file.png").symlink_to(outside / "2.png")
    source = watch_directory(root)
    assert source.scan_source() == ["1.png", "inside.png", "shared/3.png"]

    (root / "a" / "b").mkdir(parents=True)
    (root / "a" / "b" / "directory").symlink_to(outside)
    (root / "chain.png").symlink_to("file.png")
    (tmp_path / "shared" / "up").symlink_to("../allowed-not")
    (root / "inside.png").unlink()
    (root / "inside.png").symlink_to(outside / "2.png")
    assert source.scan_source() == ["1.png", "shared/3.png"]
    names = ["a/b/directory", "chain.png", "file.png", "inside.png", "shared/up"]
    assert {failure.image: failure.cause for failure in source.get_source_info().refused} == dict.fromkeys(
        names, "the symlink's target is outside KINSPACE_ALLOWED_SOURCES."
    )

    (root / "file.png").unlink()
    (root / "file.png").symlink_to("1.png")
    assert source.scan_source() == ["1.png", "chain.png", "file.png", "shared/3.png"]


def test_root_replaced_by_symlink_is_refused(watch_directory, tmp_path):
    (root := tmp_path / "allowed" / "new").mkdir(parents=True)
    source = watch_directory(root)
    root.rmdir()
    root.symlink_to(write_noise_images(tmp_path / "outside", [1]))
    assert source.scan_source() == []
    assert "outside KINSPACE_ALLOWED_SOURCES" in source.get_source_info().cause


def test_symlink_created_between_listing_and_reading_is_not_read(tmp_path):
    root = tmp_path / "allowed"
    write_noise_images(root / "a", [1])
    reader = DirectoryReader(root, [root])
    (entry,) = reader.iter_entries()
    (root / "a").rename(tmp_path / "outside")
    (root / "a").symlink_to(tmp_path / "outside")
    with pytest.raises(NotFoundError):
        reader.copy_file(entry, target := io.BytesIO())
    assert target.getvalue() == b""


def test_scheduler_without_allowed_sources_still_confines_symlinks(watch_directory, tmp_path):
    root = write_noise_images(tmp_path / "allowed", [1])
    (root / "link").symlink_to(write_noise_images(tmp_path / "outside", [2]))
    assert watch_directory(root, scheduler_sources="").scan_source() == ["1.png"]


def test_operator_directory_follows_any_symlink(watch_directory, tmp_path):
    root = write_noise_images(tmp_path / "private", [1])
    (root / "link").symlink_to(write_noise_images(tmp_path / "outside", [2]))
    assert watch_directory(root, operator=True).scan_source() == ["1.png", "link/2.png"]


def test_removed_image_returns_only_with_new_bytes(watch_directory, tmp_path):
    root = write_noise_images(tmp_path / "allowed", [1, 2])
    source = watch_directory(root)
    source.scan_source()
    assert source.api.delete("/images/1.png").status_code == 200
    for timestamp in (1, 2):
        for path in root.iterdir():
            os.utime(path, (timestamp, timestamp))
        assert source.scan_source() == ["2.png"]
    with source.context.database.begin_read() as session:
        assert set(session.scalars(select(Content.uploads))) == {0}
    (root / "1.png").write_bytes(make_noise_image(3))
    assert source.scan_source() == ["1.png", "2.png"]


@pytest.mark.parametrize(
    ("file_count", "deleted_count", "expected_count"),
    [(30, 29, 30), (30, 16, 30), (30, 15, 15), (5, 4, 5), (5, 3, 2), (2, 2, 2), (1, 1, 0)],
)
def test_mass_deletion_requires_prune(watch_directory, tmp_path, file_count, deleted_count, expected_count):
    root = write_noise_images(tmp_path / "allowed", range(file_count))
    source = watch_directory(root)
    source.scan_source()
    for index in range(deleted_count):
        (root / f"{index}.png").unlink()
    assert len(source.scan_source()) == expected_count
    assert ("--prune" in (source.get_source_info().cause or "")) == (expected_count == file_count)
    source.api.post("/sources", json={"location": str(root), "prune": True})
    assert len(source.scan_source()) == file_count - deleted_count
