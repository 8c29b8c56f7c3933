"""The time until a map of 100,000 images is usable, and the number of thumbnails it loads. It needs no data."""

import shutil
import time

from generated import add_generated_images
from harness import create_temporary_directory, print_metric, run_cli, run_server
from playwright.sync_api import sync_playwright

from kinspace.cli.demo_data import write_samples
from kinspace.core.settings import Settings

IMAGE_COUNT = 100_000
ANCHOR_COUNT = 24
WAIT_FOR_PAINT = "() => new Promise(done => requestAnimationFrame(() => setTimeout(done)))"


def benchmark_map(url: str) -> None:
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        for visit in ("first visit to a new server", "second visit, in a new profile"):
            page, thumbnails = browser.new_page(viewport={"width": 1440, "height": 900}), []
            page.on("request", lambda request, seen=thumbnails: seen.append("/thumbnails/" in request.url))
            start = time.perf_counter()
            page.goto(url)
            page.wait_for_function(
                f"() => document.querySelector('canvas')?.ariaLabel?.includes('{IMAGE_COUNT:,}')"
            )
            page.evaluate(WAIT_FOR_PAINT)
            print_metric(
                f"Seconds until every point is drawn, {visit}", time.perf_counter() - start, maximum=2
            )
            page.wait_for_timeout(5000)
            print_metric("Thumbnails loaded 5 s later", sum(thumbnails), minimum=1, maximum=IMAGE_COUNT / 100)
            start = time.perf_counter()
            page.locator("canvas").press("ArrowLeft")
            page.evaluate(WAIT_FOR_PAINT)
            print_metric("Seconds to pan", time.perf_counter() - start)
            page.close()


def main() -> None:
    with create_temporary_directory() as directory:
        samples = write_samples(directory / "pebbles", image_count=ANCHOR_COUNT, judged_count=ANCHOR_COUNT)
        run_cli(directory, "run", samples.images, "--coords", samples.coords)
        add_generated_images(Settings(home=directory / ".kinspace"), range(IMAGE_COUNT - ANCHOR_COUNT))
        with run_server(directory) as url:
            benchmark_map(url)


if __name__ == "__main__":
    main()
