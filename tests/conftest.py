"""Fixtures that all test directories share: generated images, deployments and clients."""

import itertools
import os
import shutil
import subprocess
from types import SimpleNamespace

# Set before NumPy is imported: spin-waiting BLAS threads are very slow while workers occupy the cores.
os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", ORT_DISABLE_TELEMETRY="1")

import pytest
from playwright.sync_api import sync_playwright
from servers import Servers
from support.clusters import Cluster
from support.customers import Customer
from support.sites import KINSPACE_EXECUTABLE, Deployment, read_csv, train_on_few_anchors, write_csv

from kinspace.cli.demo_data import write_samples

DIMENSIONS = ["lightness", "warmth", "grain", "spikiness"]
_collection_counter = itertools.count()

for variable in [name for name in os.environ if name.startswith("KINSPACE_")]:
    if variable not in ("KINSPACE_WEIGHTS", "KINSPACE_CACHE"):
        del os.environ[variable]

# Remove all AWS credentials, so that no request is sent to AWS.
for variable in [name for name in os.environ if name.startswith("AWS_")]:
    del os.environ[variable]
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    AWS_CONFIG_FILE=os.devnull,
    AWS_SHARED_CREDENTIALS_FILE=os.devnull,
    BOTO_CONFIG=os.devnull,
)


@pytest.fixture(scope="session", autouse=True)
def aws_config(tmp_path_factory):
    """The path of the AWS config file that every test process reads. Only the `customer` fixture writes it."""
    os.environ["AWS_CONFIG_FILE"] = str(path := tmp_path_factory.mktemp("aws") / "config")
    return path


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Give the tests with the marker `servers` one xdist process, and all other tests the other.

    A test that depends on a server fixture gets the marker here. Other tests that start servers declare it.
    Likewise, a test that uses a whole deployment gets the marker `slow`, which `make test-fast` skips.
    """
    for item in items:
        if {"servers", "customer"} & set(item.fixturenames):
            item.add_marker(pytest.mark.servers)
        if {"shared_embedded", "deployment", "served", "embedded", "scheduler", "browser"} & set(
            item.fixturenames
        ):
            item.add_marker(pytest.mark.slow)
        group = "servers" if item.get_closest_marker("servers") else "embedded"
        item.add_marker(pytest.mark.xdist_group(group))


@pytest.fixture(scope="session")
def pebbles(tmp_path_factory):
    """100 generated images. The CSV file `coords` has the coordinates of 70, and `few` of the 24 in `few_files`."""
    samples = write_samples(tmp_path_factory.mktemp("pebbles"), image_count=100, judged_count=70)
    truth, files = read_csv(samples.truth), sorted(samples.images.iterdir())
    rows = [["image", *DIMENSIONS], *(list(truth[file.name].values()) for file in files[:24])]
    return SimpleNamespace(
        images=samples.images,
        coords=samples.coords,
        dimensions=DIMENSIONS,
        files=files,
        truth=truth,
        few_rows=rows,
        few_files=files[:24],
        few=write_csv(samples.coords.with_name("few.csv"), rows),
    )


@pytest.fixture(scope="session")
def servers(tmp_path_factory):
    with Servers(tmp_path_factory.mktemp("servers")) as servers:
        yield servers


@pytest.fixture(scope="session")
def cluster(tmp_path_factory, servers):
    with Cluster(tmp_path_factory.mktemp("cluster"), servers) as cluster:
        yield cluster


@pytest.fixture(scope="session")
def customer(tmp_path_factory, aws_config):
    with Customer(tmp_path_factory.mktemp("customer"), aws_config) as customer:
        yield customer


@pytest.fixture(
    scope="session", params=["shared_embedded", pytest.param("cluster", marks=pytest.mark.servers)]
)
def deployment(request):
    """An embedded deployment or a cluster. Tests share it, so each uses its own collection."""
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="session")
def shared_embedded(tmp_path_factory):
    deployment = Deployment(tmp_path_factory.mktemp("shared_embedded"), KINSPACE_RETRAIN_SECONDS="0")
    # The first client to run a job owns the worker pool. Keeping it open saves each test the pool's start-up.
    with deployment.open_client("keeper") as pool_owner:
        pool_owner.add(
            write_samples(deployment.directory / "keeper", image_count=1, judged_count=1, seed=9).images
        )
        yield deployment


@pytest.fixture
def embedded(tmp_path):
    """An embedded deployment with an empty home directory."""
    return Deployment(tmp_path / "site")


@pytest.fixture
def collection():
    return f"test{next(_collection_counter)}"


@pytest.fixture
def client(deployment, collection):
    with deployment.open_client(collection) as client:
        yield client


@pytest.fixture
def modelled(client, pebbles):
    """A client of a collection with 24 anchors and a model."""
    return train_on_few_anchors(client, pebbles)


@pytest.fixture(scope="session")
def trained(deployment, pebbles):
    """The client, output directory and result of `kinspace run` on all of `pebbles`. Tests must not modify them."""
    output_directory = deployment.directory / "trained"
    result = deployment.run_cli_json(
        "run", pebbles.images, "--coords", pebbles.coords, "--out", output_directory, "-c", "trained"
    )
    with deployment.open_client("trained") as client:
        yield SimpleNamespace(
            client=client,
            out=output_directory,
            result=result,
            rows=read_csv(output_directory / "placements.csv"),
        )


@pytest.fixture(scope="session")
def served(tmp_path_factory):
    """A deployment that runs `kinspace serve` on its own home directory and requires a token."""
    deployment = Deployment(tmp_path_factory.mktemp("served"), KINSPACE_TOKEN="token-of-the-tests")
    with open(deployment.directory / "log", "w") as log, deployment.patch_environment():
        command = [KINSPACE_EXECUTABLE, "serve", "--port", "0"]
        process = subprocess.Popen(
            command, cwd=deployment.directory, stdout=subprocess.PIPE, stderr=log, text=True
        )
    deployment.url, deployment.token = (
        process.stdout.readline().split()[-1],
        deployment.variables["KINSPACE_TOKEN"],
    )
    deployment.variables["KINSPACE_URL"] = deployment.url
    yield deployment
    process.terminate()
    process.communicate(timeout=60)


@pytest.fixture(scope="module")
def browser():
    """Chromium from PATH, or else Playwright's own, which `make test` then installs."""
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        yield browser
        browser.close()
