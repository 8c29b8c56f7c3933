"""Write the fixtures of the installed release: `python tests/release/make_fixtures.py SCHEMA_VERSION`.

Run it once for each released schema, with `tests` on PYTHONPATH, `pg_dump` on PATH, and the KINSPACE_* settings
of an empty cluster in the environment. The images and judgments are generated.
"""

import io
import json
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
import time
from contextlib import contextmanager, suppress
from itertools import permutations
from pathlib import Path
from unittest.mock import patch

import httpx
import numpy as np
import pandas as pd
from PIL import Image, ImageDraw
from scipy.spatial.distance import cdist
from support import release

from kinspace import Client

QUICK = 'folds = 2\nfeatures = [{kind = "colour"}]\nembedding = {methods = "ste", penalties = 1, dimensions = 2}\n'
NETWORK = 'folds = 2\nfeatures = [{kind = "dinov2", layers = [9]}, {kind = "colour"}, {kind = "texture"}]\n'
GRID = """folds = 3
features = [{kind = "colour"}, {kind = "texture"}]
learners = [{kind = "svr", gamma = [0.1, 1], C = [1, 10], epsilon = 0.1}, {kind = "block-ridge"}]
"""
# The parts of the recipes `thesis` and `classic`, with small grids and codebooks.
THESIS = """folds = 2
combination = "weighting"
weighting = {kind = "svr", gamma = 0.3, C = 2, epsilon = 0.1}
features = [
    {kind = "colour-histogram"}, {kind = "local-colour-histogram"}, {kind = "hog"}, {kind = "lbp"}, {kind = "sift"},
]
encoders = [{kind = "words", name = "sift", block = "sift-points", words = 4}]
learners = [
    {kind = "svr", name = "chg", blocks = "chg", power = 0.5, gamma = [0.1, 1], C = 3, epsilon = 0.05},
    {kind = "svr", name = "sift", blocks = "sift", gamma = 0.3, C = 1, epsilon = 0.05},
    {kind = "svr", name = "concatenation", power = 0.5, gamma = 0.1, C = 1, epsilon = 0.05},
]
"""
CLASSIC = """folds = 2
features = [{kind = "surface"}, {kind = "structure"}, {kind = "outline"}, {kind = "dense-colour"}]
encoders = [{kind = "fisher", name = "colour-fisher", block = "dense-colour", words = 2}]
"""
IMAGE_COUNT, ANCHOR_COUNT = 18, 16


def generate_images(directory):
    """Write rings of dots on tiles to `directory`, and return each image's lightness and warmth."""
    directory.mkdir()
    values = np.random.default_rng(0).uniform(0, 1, (IMAGE_COUNT, 2)).round(3)
    truth = pd.DataFrame(values, [f"{index:02}.png" for index in range(IMAGE_COUNT)], ["lightness", "warmth"])
    for index, (name, (lightness, warmth)) in enumerate(truth.iterrows()):
        tiles = np.random.default_rng(index).integers(70, size=(6, 6, 3)) + int(180 * lightness)
        image = Image.fromarray(tiles.astype(np.uint8)).resize((96, 96), Image.Resampling.NEAREST)
        for angle in np.linspace(0, 2 * np.pi, 4 + index % 5, endpoint=False):
            centre = (48 + 28 * np.cos(angle), 48 + 28 * np.sin(angle))
            ImageDraw.Draw(image).circle(centre, 9, (int(255 * warmth), 20, int(255 - 255 * warmth)))
        image.save(directory / name)
    return truth.rename_axis("image")


@contextmanager
def serve_api():
    process = subprocess.Popen(
        [release.EXECUTABLE, "serve", "--port", "0"],
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        text=True,
    )
    headers = {"Authorization": f"Bearer {os.environ['KINSPACE_TOKEN']}"}
    with httpx.Client(base_url=process.stdout.readline().split()[-1], headers=headers, timeout=60) as http:
        yield http
    process.terminate()
    process.wait()


def fill_store(images, truth):
    """Store one collection of each kind. Return the secret of a search token for `coords`."""
    coords, distances = truth[:ANCHOR_COUNT], pd.DataFrame(cdist(truth, truth), truth.index, truth.index)
    for name, recipe in (
        ("coords", NETWORK),
        ("thesis", THESIS),
        ("classic", CLASSIC),
        ("unfinished", QUICK),
    ):
        with Client(name) as client:
            client.add(images)
            client.import_coords(coords)
            client.import_groups(pd.DataFrame({"group": np.arange(IMAGE_COUNT) % 15}, truth.index))
            client.train(recipe)
    with Client("coords") as client:
        client.tag(pd.DataFrame({"tag": np.where(truth.warmth > 0.5, "warm", "cool")}, truth.index), QUICK)
        client.import_metadata(pd.DataFrame({"price": np.arange(IMAGE_COUNT), "maker": "a"}, truth.index))
        token = client.create_token("shop").token
    with Client("answers") as client:
        client.add(images)
        triplets = [
            (a, b, c) for a, b, c in permutations(truth.index, 3) if distances[a][b] < distances[a][c]
        ]
        answers = pd.DataFrame(triplets[::8], columns=["anchor", "near", "far"])
        answers["respondent"] = [f"r{index % 3}" for index in range(len(answers))]
        client.import_answers(answers[:100])
        client.import_answers(answers)
        client.train(QUICK)
        client.ask("Which two are most alike?")
    with Client("ratings") as client:
        client.add(images)
        client.import_distances(distances)
        client.train(QUICK)
    with Client("imported") as client:
        client.add(images)
        client.import_coords(coords)
        client.import_features(truth.assign(product=truth.lightness * truth.warmth))
        client.train("imported")
    with Client("in-place") as client:
        client.watch(f"s3://{release.SOURCE_BUCKET}/new")
        while client.status().images.total < IMAGE_COUNT:
            time.sleep(0.1)
        client.import_coords(coords)
        client.train(QUICK)
    return token


def answer_study():
    """Answer three screens of the open study, and wait until they are imported."""
    with serve_api() as http, Client("answers") as client:
        query = client.studies()[0].link.partition("?")[2]
        http.post(f"/v1/study/turn?{query}", json={"respondent": "p1"}).raise_for_status()
        for number in range(3):
            reply = {"respondent": "p1", "number": number, "chosen": [0, 1], "milliseconds": 900}
            http.post(f"/v1/study/answers?{query}", json=reply).raise_for_status()
        while not any(table.file == "study 1" and table.rows == 3 for table in client.imports()):
            time.sleep(0.2)
        return http.get("/openapi.json").json()


def interrupt_training():
    """Leave a training with finished, running and waiting jobs."""

    def interrupt(stage, done, total):
        if stage == "Training" and done >= 2:
            raise InterruptedError

    with suppress(InterruptedError), Client("unfinished", progress=interrupt) as client:
        client.train(GRID)


def write_store(directory, images, truth):
    """Fill the store that the environment names, and copy it to `directory` with what it serves."""
    with release.run_cluster_processes():
        expected = {"token": fill_store(images, truth)}
        openapi = answer_study()
        expected["collections"] = {name: release.describe_collection(name) for name in release.COLLECTIONS}
        for name in ("coords", "thesis", "classic"):
            with Client(name) as client:
                client.export_model(directory / f"{name}.kinspace")
                expected[f"placed by {name}"] = client.place(images).model_dump(mode="json")
        interrupt_training()
    assert release.run_query("SELECT count(*) FROM trainings WHERE state = 'fitting'") == [(1,)]
    if url := os.environ.get("KINSPACE_DATABASE_URL"):
        options = ["--inserts", "--no-owner", "--no-privileges", "--file", directory / "database.sql"]
        subprocess.run(["pg_dump", *options, url], check=True)
        s3, bucket = release.connect_s3(), os.environ["KINSPACE_S3_BUCKET"]
        for stored in s3.list_objects(bucket, recursive=True):
            s3.fget_object(bucket, stored.object_name, str(directory / "objects" / stored.object_name))
    else:
        shutil.copytree(
            os.environ["KINSPACE_HOME"], directory / "home", ignore=shutil.ignore_patterns("*.lock")
        )
    with release.run_cluster_processes(), Client("unfinished") as client:
        client.train(GRID)
        expected["finished"] = client.models()[1].held_out.r2
    (directory / "expected.json").write_text(json.dumps(expected))
    return openapi


def write_fixtures(scratch, version):
    output_directory, stores = Path(__file__).parent, scratch / "stores"
    for name in ("sqlite", "postgres"):
        (stores / name).mkdir(parents=True)
    truth, s3 = generate_images(stores / "images"), release.connect_s3()
    s3.make_bucket(release.SOURCE_BUCKET)
    for file in (stores / "images").iterdir():
        s3.put_object(
            release.SOURCE_BUCKET, f"new/{file.name}", io.BytesIO(file.read_bytes()), file.stat().st_size
        )
    os.environ.update(KINSPACE_TOKEN="token-of-the-fixtures", KINSPACE_LEASE_SECONDS="3")
    write_store(stores / "postgres", stores / "images", truth)
    for name in ("KINSPACE_DATABASE_URL", "KINSPACE_BROKER_URL"):
        del os.environ[name]
    with patch.dict(os.environ, KINSPACE_HOME=str(scratch / "home")):
        openapi = write_store(stores / "sqlite", stores / "images", truth)
    with patch.dict(os.environ, KINSPACE_HOME=str(scratch / "empty")):
        keys = release.list_feature_keys()
    (output_directory / f"{version}-feature-keys.txt").write_text("\n".join([*keys, ""]))
    (output_directory / f"{version}-api.txt").write_text("\n".join([*release.list_api_items(openapi), ""]))
    with tarfile.open(output_directory / f"{version}.tar.xz", "w:xz") as archive:
        anonymous = {"uid": 0, "gid": 0, "uname": "", "gname": "", "mtime": 0, "deep": False}
        archive.add(stores, ".", filter=lambda entry: entry.replace(**anonymous))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch_directory:
        write_fixtures(Path(scratch_directory), sys.argv[1])
