"""Shared benchmark code: the data directory, timing, peak memory, and printing each metric with its target."""

import argparse
import csv
import json
import os
import platform
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import httpx
import loky
import numpy as np
import psutil
from PIL import Image

KINSPACE_EXECUTABLE = str(Path(sys.executable).with_name("kinspace"))
CPU_INFO = Path("/proc/cpuinfo").read_text() if Path("/proc/cpuinfo").exists() else ""
HAS_VNNI = "vnni" in CPU_INFO


def parse_data_directory(description: str | None) -> Path:
    """Return the data directory from the command line, and print a description of the CPU."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("data", type=Path, help="the data directory that docs/figures.md describes")
    directory = parser.parse_args().data.absolute()
    cpu_name = next(
        (line.split(":")[1].strip() for line in CPU_INFO.splitlines() if "model name" in line),
        platform.machine(),
    )
    print(f"{cpu_name}, {loky.cpu_count()} cores, {'with' if HAS_VNNI else 'without'} VNNI")
    return directory


@contextmanager
def create_temporary_directory() -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as directory:
        yield Path(directory)


@dataclass
class Measurement:
    """The duration and peak resident memory of a `measure_usage` block."""

    seconds: float = 0
    max_process_mb: float = 0
    """The peak resident memory of the largest monitored process."""
    total_mb: float = 0
    """The peak of the monitored processes' summed resident memory."""


@contextmanager
def measure_usage(
    processes: Sequence[psutil.Process] = (), include_self: bool = False
) -> Iterator[Measurement]:
    """Measure the block's duration and peak memory.

    Memory is that of `processes`. By default it is that of this process's descendants, plus this process if
    `include_self`.
    """
    usage, stop_event = Measurement(), threading.Event()

    def sample_memory() -> None:
        for _ in chain([None], iter(lambda: stop_event.wait(0.2), True)):
            with suppress(psutil.Error):
                monitored = processes or [psutil.Process()] * include_self + psutil.Process().children(
                    recursive=True
                )
                sizes = [process.memory_info().rss / 2**20 for process in monitored]
                usage.max_process_mb = max([usage.max_process_mb, *sizes])
                usage.total_mb = max(usage.total_mb, sum(sizes))

    (sampler := threading.Thread(target=sample_memory, daemon=True)).start()
    start = time.perf_counter()
    yield usage
    usage.seconds = time.perf_counter() - start
    stop_event.set()
    sampler.join()


def run_cli(directory: Path, *arguments: object, **variables: str) -> subprocess.CompletedProcess[str]:
    """Run the CLI with its home in `directory` and the environment `variables`. Exit if it fails."""
    result = subprocess.run(
        [KINSPACE_EXECUTABLE, *map(str, arguments)],
        cwd=directory,
        env=os.environ | variables,
        capture_output=True,
        text=True,
    )
    if result.returncode:
        sys.exit(result.stderr)
    return result


@contextmanager
def run_server(directory: Path, **variables: str) -> Iterator[str]:
    """Run `kinspace serve` with its home in `directory`, and yield its URL."""
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
    with subprocess.Popen(
        [KINSPACE_EXECUTABLE, "serve", "--port", "0"], cwd=directory, env=os.environ | variables, **streams
    ) as server:
        try:
            yield server.stdout.readline().split()[-1]
        finally:
            server.terminate()


def create_http_client(url: str, token: str) -> httpx.Client:
    """Return an authenticated client whose base URL is the default collection's."""
    headers = {"Authorization": f"Bearer {token}"}
    return httpx.Client(
        base_url=f"{url}/v1/collections/default", headers=headers, timeout=900, trust_env=False
    )


def symlink_files(directory: Path, files: Sequence[Path]) -> Path:
    """Create `directory` with a symlink to each of `files`, and return it."""
    directory.mkdir()
    for file in files:
        (directory / file.name).symlink_to(file)
    return directory


def compute_colour_coordinates(files: Sequence[Path]) -> np.ndarray:
    """Return generated (len(files), 6) coordinates: the mean RGB of each image's left and right half."""
    return np.array(
        [np.asarray(Image.open(file).convert("RGB").resize((2, 1))).ravel() for file in files], float
    )


def measure_median_ms(action: Callable[[int], object], repeats: int) -> float:
    """Return the median milliseconds of `action(1)` to `action(repeats)`, after the warm-up call `action(0)`."""
    seconds = []
    for index in range(repeats + 1):
        start = time.perf_counter()
        action(index)
        seconds.append(time.perf_counter() - start)
    return 1000 * float(np.median(seconds[1:]))


def read_rows(path: Path, columns: slice = slice(1, None)) -> dict[str, np.ndarray]:
    """Return the numbers in `columns` of each CSV row, keyed by the first column. An empty cell is NaN."""
    with path.open() as file:
        return {
            row[0]: np.array([cell or "nan" for cell in row[columns]], float)
            for row in list(csv.reader(file))[1:]
        }


def write_coordinates(path: Path, names: Sequence[str], values: np.ndarray) -> Path:
    """Write a coordinates CSV with the dimensions d1, d2 and so on, and return `path`."""
    with path.open("w", newline="") as file:
        rows = [[name, *row] for name, row in zip(names, values.tolist(), strict=True)]
        csv.writer(file).writerows([["image", *(f"d{index + 1}" for index in range(values.shape[1]))], *rows])
    return path


@dataclass
class RocksResult:
    """The coordinates, predictions, report and duration of a run on the rocks."""

    y_train: np.ndarray
    y_true: np.ndarray
    predicted: np.ndarray
    report: dict
    seconds: float


def run_rocks_split(directory: Path, rocks: Path, *arguments: object) -> RocksResult:
    """Train on the authors' 270 training rocks, and place their 90 test rocks."""
    train, test = (read_rows(rocks / f"coords_{part}.csv") for part in ("train", "test"))
    with measure_usage() as usage:
        run_cli(
            directory,
            "run",
            rocks / "images",
            "--coords",
            rocks / "coords_train.csv",
            "--out",
            "out",
            *arguments,
        )
    positions = read_rows(directory / "out/placements.csv", slice(1, 9))
    arrays = map(np.array, (list(train.values()), list(test.values()), [positions[name] for name in test]))
    return RocksResult(*arrays, json.loads((directory / "out/report.json").read_text()), usage.seconds)


def compute_r2(predicted: np.ndarray, y_true: np.ndarray) -> float:
    """Return R², averaged over the dimensions."""
    return float(np.mean(1 - np.square(predicted - y_true).mean(axis=0) / y_true.var(axis=0)))


def compute_mee(predicted: np.ndarray, y_true: np.ndarray) -> float:
    """Return the mean Euclidean error."""
    return float(np.linalg.norm(predicted - y_true, axis=1).mean())


def print_metric(name: str, value: float, minimum: float | None = None, maximum: float | None = None) -> None:
    """Print `name` and `value`, and whether `value` meets the target of `minimum` and `maximum`."""
    bounds = [f"{sign} {bound:g}" for sign, bound in (("≥", minimum), ("≤", maximum)) if bound is not None]
    is_met = (minimum is None or value >= minimum) and (maximum is None or value <= maximum)
    target = f"target {', '.join(bounds)}: {'met' if is_met else 'MISSED'}" if bounds else ""
    print(f"{name:<68}{value:>10.4g}   {target}".rstrip(), flush=True)
