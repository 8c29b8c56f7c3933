"""Embedded commands that are killed, or that share a home directory."""

import sqlite3
from contextlib import closing, suppress

import numpy as np
import psutil
import pytest
from support.sites import Deployment, extract_matrix, read_csv, wait_until


def fetch_row(deployment, query):
    """Return the first row of `query` in the database of `deployment`, or None if there is none or SQLite fails."""
    with (
        suppress(sqlite3.Error),
        closing(
            sqlite3.connect(f"file:{deployment.directory}/home/kinspace.db?mode=ro", uri=True)
        ) as connection,
    ):
        return connection.execute(query).fetchone()


@pytest.fixture(scope="module")
def reference_deployment(tmp_path_factory, pebbles):
    """A deployment with one uninterrupted run."""
    deployment = Deployment(tmp_path_factory.mktemp("undisturbed"))
    deployment.run_cli("run", *pebbles.files[:60], "--coords", pebbles.few)
    return deployment


def read_placements(deployment):
    return (deployment.directory / "kinspace-out/placements.csv").read_bytes()


def test_run_killed_at_each_stage_gives_same_result(embedded, pebbles, reference_deployment):
    arguments = ("run", *pebbles.files[:60], "--coords", pebbles.few)
    for stage_query in (
        "SELECT 1 FROM contents",
        "SELECT 1 FROM features",
        "SELECT 1 FROM jobs WHERE kind = 'cross-validate' AND state = 'done'",
        "SELECT 1 FROM models",
    ):
        process = embedded.start_cli(*arguments)
        wait_until(lambda stage_query=stage_query: fetch_row(embedded, stage_query))
        children = psutil.Process(process.pid).children()
        process.kill()
        process.communicate(timeout=30)
        wait_until(lambda children=children: not any(map(is_alive, children)))
    embedded.run_cli(*arguments)
    assert read_placements(embedded) == read_placements(reference_deployment)


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE


def test_run_recovers_from_killed_workers(embedded, pebbles, reference_deployment):
    process = embedded.start_cli("run", *pebbles.files[:60], "--coords", pebbles.few)
    for kind in ("place-images", "cross-validate"):
        wait_until(
            lambda kind=kind: fetch_row(
                embedded, f"SELECT 1 FROM jobs WHERE kind = '{kind}' AND state = 'running'"
            )
        )
        for child in psutil.Process(process.pid).children():
            if "popen_loky" in " ".join(child.cmdline()):
                child.kill()
    _, stderr = process.communicate(timeout=120)
    assert process.returncode == 0, stderr
    assert read_placements(embedded) == read_placements(reference_deployment)


def test_positions_do_not_depend_on_cores_order_or_batches(embedded, pebbles, reference_deployment):
    one_core = {"KINSPACE_WORKERS": "1", "OMP_NUM_THREADS": "1"}
    with Deployment(embedded.directory, **one_core).open_client() as client:
        client.add(pebbles.files[40:60])
        client.add(pebbles.files[:25])
        client.import_coords(pebbles.few)
        client.train()
        client.add(pebbles.files[39])
        client.add(pebbles.files[25:39])
        client.export(embedded.directory / "other.csv")
        place_results = [
            list(placement.coordinates.values())
            for placement in client.place(pebbles.files[24:60]).placements
        ]
    names = [file.name for file in pebbles.files[:60]]
    expected = extract_matrix(
        read_csv(reference_deployment.directory / "kinspace-out/placements.csv"), names, pebbles.dimensions
    )
    exported = extract_matrix(read_csv(embedded.directory / "other.csv"), names, pebbles.dimensions)
    assert np.abs((exported - expected) / expected.std(axis=0)).max() < 1e-5
    assert np.abs((place_results - expected[24:]) / expected.std(axis=0)).max() < 1e-5


def test_second_run_extracts_no_features(reference_deployment, pebbles):
    expected = read_placements(reference_deployment)
    # With the stored images deleted, any feature extraction would fail.
    for image_file in (reference_deployment.directory / "home/objects/images").glob("*/*"):
        image_file.unlink()
    result = reference_deployment.run_cli_json("run", *pebbles.files[:60], "--coords", pebbles.few)
    assert (result["images"]["unchanged"], result["model"]["number"]) == (60, 2)
    assert read_placements(reference_deployment) == expected


def test_concurrent_runs_on_new_home_give_same_result(embedded, pebbles, reference_deployment):
    processes = [
        embedded.start_cli("run", *pebbles.files[:60], "--coords", pebbles.few, "--out", output_directory)
        for output_directory in "ab"
    ]
    for process, output_directory in zip(processes, "ab", strict=True):
        _, stderr = process.communicate(timeout=120)
        assert process.returncode == 0, stderr
        assert (embedded.directory / output_directory / "placements.csv").read_bytes() == read_placements(
            reference_deployment
        )


def test_missing_weights_stop_run_before_any_change(embedded, pebbles):
    offline_variables = {
        "HF_HUB_CACHE": str(embedded.directory / "hub"),
        "HF_HUB_OFFLINE": "1",
        "KINSPACE_WEIGHTS": "",
    }
    process = embedded.run_cli("run", pebbles.images, "--coords", pebbles.few, code=1, **offline_variables)
    assert "KINSPACE_WEIGHTS=DIRECTORY" in process.stderr
    assert embedded.run_cli_json("status")["images"]["total"] == 0
