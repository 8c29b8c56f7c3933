"""A driver for each interface, which maps feature names to functions that block until the operation is complete."""

import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx
from harness import create_http_client, run_cli, run_server
from playwright.sync_api import Page, expect, sync_playwright

import kinspace

SEARCH_FILTER = "shelf=3"


@dataclass(frozen=True)
class Deployment:
    """A cluster at `url`, or else an embedded home under `directory`."""

    directory: Path
    url: str | None = None
    token: str = "benchmark"

    def create_client(self) -> kinspace.Client:
        return kinspace.Client(home=self.directory / ".kinspace", url=self.url, token=self.token)

    @contextmanager
    def ensure_server(self) -> Iterator[str]:
        if self.url:
            yield self.url
        else:
            with run_server(self.directory, KINSPACE_TOKEN=self.token) as url:
                yield url


@contextmanager
def open_python_driver(deployment: Deployment) -> Iterator[dict]:
    with deployment.create_client() as client:
        yield {
            "add": client.add,
            "import": client.import_coords,
            "train": client.train,
            "place": client.place,
            "search by file": client.search,
            "search by name": client.neighbours,
            "filtered search": lambda name: client.neighbours(name, where=SEARCH_FILTER),
            "explain": client.explain,
            "evaluate": client.evaluate,
            "status": client.status,
            "export": client.export,
            "report": client.report,
        }


@contextmanager
def open_cli_driver(deployment: Deployment) -> Iterator[dict]:
    def bind_command(*arguments: object) -> object:
        variables = {"KINSPACE_URL": deployment.url or "", "KINSPACE_TOKEN": deployment.token}
        return lambda *extra_arguments: run_cli(
            deployment.directory, *arguments, *extra_arguments, **variables
        )

    yield {
        "add": bind_command("add", "--wait"),
        "import": bind_command("import", "coords"),
        "train": bind_command("train", "--wait"),
        "search by file": bind_command("search"),
        "search by name": bind_command("search"),
        "filtered search": bind_command("search", "--where", SEARCH_FILTER),
        "report": bind_command("report", "--out"),
        **{name: bind_command(name) for name in ("place", "explain", "evaluate", "status", "export")},
    }


@contextmanager
def open_http_driver(deployment: Deployment) -> Iterator[dict]:
    with deployment.ensure_server() as url, create_http_client(url, deployment.token) as client:

        def post_files(route: str, *files: Path, field: str = "files") -> None:
            client.post(
                route, files=[(field, (file.name, file.read_bytes())) for file in files]
            ).raise_for_status()

        def add_images(directory: Path) -> None:
            files = sorted(directory.iterdir())
            for start in range(0, len(files), 50):
                post_files("images", *files[start : start + 50])
            _wait_until_idle(client)

        def train_model() -> None:
            client.post("trainings").raise_for_status()
            _wait_until_idle(client)

        def get_content(route: str, **params: str) -> bytes:
            return client.get(route, params=params).raise_for_status().content

        yield {
            "add": add_images,
            "import": lambda file: post_files("imports/coords", file),
            "train": train_model,
            "place": lambda file: post_files("place", file),
            "search by file": lambda file: post_files("search", file, field="file"),
            "search by name": lambda name: get_content(f"neighbours/{name}"),
            "filtered search": lambda name: get_content(f"neighbours/{name}", where=SEARCH_FILTER),
            "explain": lambda file: post_files("explain", file, field="file"),
            "evaluate": lambda file: post_files("evaluations", file),
            "status": lambda: get_content("status"),
            "export": lambda file: file.write_bytes(get_content("export")),
            "report": lambda file: file.write_bytes(get_content("report.html")),
        }


@contextmanager
def open_page_driver(deployment: Deployment) -> Iterator[dict]:
    with (
        deployment.ensure_server() as url,
        create_http_client(url, deployment.token) as client,
        sync_playwright() as playwright,
    ):
        page: Page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        expect.set_options(timeout=600_000)
        page.goto(f"{url}/#/default/overview")
        page.get_by_label("Token").fill(deployment.token)
        page.get_by_label("Token").press("Enter")
        expect(page.get_by_text("Drop images here")).to_be_visible()

        def drop_files(label: str, files: object, expected_text: str) -> None:
            page.get_by_label(label).set_input_files(files)
            expect(page.get_by_text(expected_text).first).to_be_visible()

        def train_model() -> None:
            with page.expect_response(lambda response: response.url.endswith("/trainings")):
                page.get_by_role("button", name="Train", exact=True).click()
            _wait_until_idle(client)

        def search_by_file(file: Path) -> None:
            page.get_by_role("link", name="Search", exact=True).click()
            with page.expect_response(lambda response: response.url.endswith("/search")):
                page.get_by_label("Drop an image here").set_input_files(file)
            expect(page.get_by_label("Nearest images")).to_be_visible()

        yield {
            "add": lambda directory: (
                drop_files("Drop images here", sorted(directory.iterdir()), "Added "),
                _wait_until_idle(client),
            ),
            "import": lambda file: drop_files("Drop a table here", file, "The collection has"),
            "train": train_model,
            "search by file": search_by_file,
        }


def _wait_until_idle(client: httpx.Client) -> None:
    while (status := client.get("status").json())["images"]["waiting"] or status["training"][
        "state"
    ] != "done":
        time.sleep(0.1)


DRIVERS = {
    "Python": open_python_driver,
    "CLI": open_cli_driver,
    "HTTP": open_http_driver,
    "page": open_page_driver,
}
