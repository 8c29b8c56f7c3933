"""Names with special characters and non-image files, from a directory or a bucket through every route."""

import unicodedata
from urllib.parse import quote

from support.clusters import Bucket
from support.sites import make_noise_image, read_csv, wait_until, write_files

from kinspace.client.files import open_multipart
from kinspace.core.schemas.images import Receipts

RAW_NAMES = [
    "a b+c#d?e=&.png",
    "100%.png",
    "x%20%2Fy.png",
    "cafe\u0301/1.png",
    "th\xe9/1.png",
    "猫/صورة;🙂.PNG",
]
FILES = {name: make_noise_image(seed) for seed, name in enumerate(RAW_NAMES, 700)}
NAMES = [unicodedata.normalize("NFC", name) for name in RAW_NAMES]
NON_IMAGE_FILES = {
    ".DS_Store": b"x",
    "th\xe9/._1.png": b"x",
    "Thumbs.db": b"x",
    "1.xmp": b"x",
    "README": b"x",
}


def test_special_names_round_trip_and_non_images_are_skipped(modelled, deployment, collection, tmp_path):
    client, location = modelled, write_files(tmp_path / "50% #1", FILES | NON_IMAGE_FILES)
    with deployment.open_context() as context:
        if context.settings.is_cluster:
            bucket = Bucket(context.s3, collection)
            location = bucket.location
            for name, data in (FILES | NON_IMAGE_FILES).items():
                bucket.put(name, data)

    added = client.add(location)
    assert (added.added, added.skipped, added.failed) == (len(FILES), len(NON_IMAGE_FILES), [])
    with open_multipart(FILES | NON_IMAGE_FILES) as request:
        receipts = client._api.send_request(Receipts, "POST", "images", **request).files
    assert [receipt.status for receipt in receipts] == ["unchanged"] * len(FILES) + ["skipped"] * len(
        NON_IMAGE_FILES
    )

    client.export(tmp_path / "all.csv")
    assert set(NAMES) < set(read_csv(tmp_path / "all.csv"))
    for raw_name, name in zip(RAW_NAMES, NAMES, strict=True):
        assert client.image(raw_name).image == name
        assert set(NAMES) - {hit.image for hit in client.neighbours(raw_name, 100).neighbours} == {name}
        assert client._api.send("GET", f"thumbnails/{quote(raw_name, safe='')}")[:2] == b"\xff\xd8"
    client.explain(RAW_NAMES[3], like=RAW_NAMES[0], out=tmp_path / "heat.png")
    assert client.add([tmp_path / "heat.png", tmp_path / "50% #1"]).skipped == len(NON_IMAGE_FILES) + 1
    client._api.send("DELETE", f"images/{quote(RAW_NAMES[3])}")
    client.remove(RAW_NAMES[:3] + RAW_NAMES[4:])
    assert not {image.image for image in client.images()} & set(NAMES)

    client.watch(location)
    wait_until(lambda: {image.image for image in client.images()} > set(NAMES))
    wait_until(lambda: client.status().sources[0].skipped == len(NON_IMAGE_FILES))
    client.unwatch(location)
