import io
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
from PIL import Image

from kinspace.features.histograms import ColourHistogram
from kinspace.models.extractor_spec import decode_to_picture
from kinspace.service import reports
from kinspace.storage.object_store import FileSystemStore

FEATURES = [
    {"kind": "dinov2"},
    {"kind": "colour-histogram", "bins": 3},
    {"kind": "colour-histogram", "bins": 4},
    {"kind": "hog", "cells": 2},
    {"kind": "hog", "cells": 3},
    {"kind": "uninstalled"},
]


def test_features_are_drawn_with_first_settings_on_stored_anchor(tmp_path, monkeypatch, pebbles):
    images = {name: SimpleNamespace(digest=name * 64) for name in "ab"}
    monkeypatch.setattr(reports, "get_images_by_name", lambda *_: images)
    store = FileSystemStore(tmp_path)
    context = SimpleNamespace(read_image_bytes=store.get, database=SimpleNamespace(begin_read=nullcontext))
    model = SimpleNamespace(recipe={"features": FEATURES}, anchors=SimpleNamespace(names=list(images)))
    assert reports.draw_features(context, 1, model) is None

    data = pebbles.files[0].read_bytes()
    store.put(images["b"].digest, data)
    drawings = reports.draw_features(context, 1, model)
    assert (drawings.image, list(drawings.pngs)) == (
        "b",
        ["colour-histogram", "hog, cells 2", "hog, cells 3"],
    )
    np.testing.assert_array_equal(
        Image.open(io.BytesIO(drawings.pngs["colour-histogram"])),
        ColourHistogram(bins=3).draw_visualization(decode_to_picture(data)),
    )
