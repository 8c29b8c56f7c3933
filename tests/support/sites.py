"""A deployment under test, its command-line and Python clients, and helpers for test files."""

import csv
import io
import json
import os
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import numpy as np
from PIL import Image

from kinspace import Client
from kinspace.core.settings import Settings
from kinspace.service.context import AppContext

KINSPACE_EXECUTABLE = str(Path(sys.executable).with_name("kinspace"))


class Deployment:
    """An embedded deployment: a home directory under `directory`, configured by the environment `variables`."""

    def __init__(self, directory, **variables):
        directory.mkdir(parents=True, exist_ok=True)
        self.directory = directory
        self.variables = {"KINSPACE_HOME": str(directory / "home")} | variables

    @contextmanager
    def patch_environment(self):
        with patch.dict(os.environ, self.variables):
            yield

    def open_client(self, collection="default", **options):
        with self.patch_environment():
            return Client(collection, **options)

    @contextmanager
    def open_context(self):
        with self.patch_environment():
            context = AppContext(Settings())
        yield context
        context.database.close()

    def start_cli(self, *arguments, **variables):
        return subprocess.Popen(
            [KINSPACE_EXECUTABLE, *map(str, arguments)],
            cwd=self.directory,
            env=os.environ | self.variables | variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def run_cli(self, *arguments, code=0, **variables):
        """Run `kinspace` with `arguments`, and assert that it exits with `code` and prints no traceback."""
        process = self.start_cli(*arguments, **variables)
        stdout, stderr = process.communicate(timeout=300)
        assert process.returncode == code, stderr
        assert "Traceback" not in stderr, stderr
        return subprocess.CompletedProcess(arguments, code, stdout, stderr)

    def run_cli_json(self, *arguments, **options):
        return json.loads(self.run_cli(*arguments, "--json", **options).stdout)


def wait_until(condition, timeout_seconds=120):
    """Poll `condition` until it returns a true value, and return that value."""
    deadline = time.monotonic() + timeout_seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"the condition was still false after {timeout_seconds} s"
        time.sleep(0.02)
    return value


def read_csv(path):
    """Return the rows of the CSV file at `path`, keyed by the `image` column."""
    with open(path, newline="", encoding="utf-8") as file:
        return {row["image"]: row for row in csv.DictReader(file)}


def write_csv(path, rows):
    with open(path, "w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)
    return path


def extract_matrix(rows, names, columns):
    """Return the (len(names), len(columns)) values of `rows`, which is a result of `read_csv`."""
    return np.array([[float(rows[name][column]) for column in columns] for name in names])


def make_noise_image(seed, size=(48, 48)):
    """Return the bytes of a PNG image that is unique to `seed`."""
    pixels = np.random.default_rng(seed).integers(256, size=(6, 6, 3), dtype=np.uint8)
    file = io.BytesIO()
    Image.fromarray(pixels).resize(size, Image.Resampling.BICUBIC).save(file, "PNG")
    return file.getvalue()


def write_files(directory, files):
    """Write `files`, a mapping from relative name to bytes or source path, and return `directory`."""
    for name, content in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content if isinstance(content, bytes) else content.read_bytes())
    return directory


def write_noise_images(directory, seeds):
    return write_files(directory, {f"{seed}.png": make_noise_image(seed) for seed in seeds})


def get_positions(client):
    """Return the coordinates of every placed image, by name."""
    return {image.image: list(image.placement.coordinates.values()) for image in client.images("placed")}


def train_on_few_anchors(client, pebbles):
    """Add 24 anchors to the collection of `client`, train a model, and return `client`."""
    client.add(pebbles.few_files)
    client.import_coords(pebbles.few)
    client.train()
    return client
