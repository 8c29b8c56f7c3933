"""Codemaps compared with encoding each region, the latency of `explain`, and an occlusion test of its heatmaps."""

import itertools
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from harness import (
    create_temporary_directory,
    parse_data_directory,
    print_metric,
    read_rows,
    run_cli,
    run_server,
    symlink_files,
)
from PIL import Image

from kinspace import Client
from kinspace.core.settings import Settings
from kinspace.features.dense_sift import DenseSift
from kinspace.features.image import resample_regions
from kinspace.learning.codemaps import Codemap, get_cell_indices
from kinspace.learning.encoders import Fisher
from kinspace.models.extractor_spec import decode_to_picture

REGION_COUNT = 1000
RANDOM_OCCLUSION_COUNT = 2


def time_call(function: Callable[[], object], repeats: int) -> tuple[object, float]:
    """Call `function` `repeats` times, and return its last result and the median duration in seconds."""
    seconds = []
    for _ in range(repeats):
        start = time.perf_counter()
        result = function()
        seconds.append(time.perf_counter() - start)
    return result, float(np.median(seconds))


def benchmark_codemaps(file: Path, side: int) -> None:
    """Score random boxes linearly, with L2-normalised Fisher vectors of 4,096 SIFT descriptors."""
    random, lattice = np.random.default_rng(0), (side, side)
    (block,) = (
        DenseSift(places=4096).load_cached(Settings()).extract(decode_to_picture(file.read_bytes())).values()
    )
    encoder = Fisher(name="fisher", block="dense-sift", words=64, pca=64, power=1)
    codebook = encoder.fit_codebook(block[None])
    weights = random.normal(size=(2 * encoder.words * encoder.pca, 1))
    spans = [slice(*bounds) for bounds in itertools.combinations(range(side + 1), 2)]
    regions = np.zeros((REGION_COUNT, *lattice))
    for region, pair in zip(
        regions, random.choice(len(spans) ** 2, REGION_COUNT, replace=False), strict=True
    ):
        region[spans[pair // len(spans)], spans[pair % len(spans)]] = 1

    def encode_regions_separately() -> np.ndarray:
        cells, has_weight = get_cell_indices(block, lattice), block[:, 2] > 0
        region_descriptors = (block[(region.ravel()[cells] > 0) & has_weight] for region in regions)
        return np.concatenate(
            [
                encoder.encode(codebook, descriptors[None] if len(descriptors) else 0 * block[None, :1])
                for descriptors in region_descriptors
            ]
        )

    vectors, separate_seconds = time_call(encode_regions_separately, 1)
    scores, codemap_seconds = time_call(
        lambda: Codemap.of(encoder, codebook, block, lattice).scores(regions, weights), 5
    )
    codemap = Codemap.of(encoder, codebook, block, lattice)
    print(f"{REGION_COUNT:,} regions on a lattice of {side} × {side}")
    print_metric("  largest difference in a score", np.abs(scores - vectors @ weights).max(), maximum=1e-5)
    print_metric(
        "  largest difference in an encoding", np.abs(codemap.encode(regions) - vectors).max(), maximum=1e-5
    )
    print_metric(
        "  times as fast, with making the codemap",
        separate_seconds / codemap_seconds,
        minimum=56 if side == 8 else None,
    )
    print_metric(
        "  times as fast, from the codemap",
        separate_seconds / time_call(lambda: codemap.scores(regions, weights), 5)[1],
    )


@contextmanager
def open_server_client(directory: Path) -> Iterator[Client]:
    with run_server(directory) as url, Client(url=url) as client:
        yield client


def benchmark_occlusion(client: Client, directory: Path, files: list[Path]) -> None:
    """Compare the coordinate shifts from occluding the highest-scoring tenth of the cells and a random tenth.

    An occlusion fills the rock's pixels in those cells with its mean colour. Each rock is explained for two
    dimensions.
    """
    random, shifts = np.random.default_rng(0), {"hot": [], "anywhere": [], "on the rock": []}
    for index, file in enumerate(files):
        image, foreground = Image.open(file).convert("RGB"), decode_to_picture(file.read_bytes()).foreground
        pixels = np.asarray(image)
        rock_mask = resample_regions(foreground, pixels.shape[:2]) > 0.5
        before = client.place(file).placements[0].coordinates
        dimensions = [list(before)[(2 * index + offset) % len(before)] for offset in range(2)]
        heatmaps = {name: np.array(client.explain(file, dimension=name).cells) for name in dimensions}
        lattice = heatmaps[dimensions[0]].shape
        cells = np.arange(lattice[0] * lattice[1])
        occluded_count = round(len(cells) / 10)
        occlusions = [
            ("hot", np.argsort(-heatmap.ravel())[:occluded_count], [name])
            for name, heatmap in heatmaps.items()
        ]
        for kind, candidates in (
            ("anywhere", cells),
            ("on the rock", cells[resample_regions(foreground, lattice).ravel() > 0.5]),
        ):
            occlusions += [
                (kind, random.permutation(candidates)[:occluded_count], dimensions)
                for _ in range(RANDOM_OCCLUSION_COUNT)
            ]
        for kind, occluded_cells, names in occlusions:
            occluded_mask = rock_mask & (
                resample_regions(np.isin(cells, occluded_cells).reshape(lattice), rock_mask.shape) > 0.5
            )
            occluded_pixels = np.where(
                occluded_mask[..., None], pixels[rock_mask].mean(axis=0).astype(np.uint8), pixels
            )
            Image.fromarray(occluded_pixels).save(directory / "covered.bmp")
            after = client.place(directory / "covered.bmp").placements[0].coordinates
            shifts[kind] += [before[name] - after[name] for name in names]
    hot, anywhere, on_rock = (np.abs(kind_shifts).mean() for kind_shifts in shifts.values())
    print_metric("move from covering the hottest tenth / a random tenth", hot / anywhere, minimum=2)
    print_metric("  / as many random cells, all on the rock", hot / on_rock)
    for kind, kind_shifts in shifts.items():
        print_metric(f"  {kind}: mean size of the move", np.abs(kind_shifts).mean())
        print_metric(f"  {kind}: mean fall of the coordinate", np.mean(kind_shifts))


def main() -> None:
    rocks = parse_data_directory(__doc__) / "rocks"
    train, test = (
        [rocks / "images" / name for name in read_rows(rocks / f"coords_{part}.csv")]
        for part in ("train", "test")
    )
    for side in (8, 16):
        benchmark_codemaps(train[0], side)
    with create_temporary_directory() as directory:
        run_cli(
            directory,
            "run",
            symlink_files(directory / "train", train),
            "--coords",
            rocks / "coords_train.csv",
        )
        with open_server_client(directory) as client:
            seconds = [
                time_call(lambda file=file: client.explain(file, out=directory / "map.png"), 1)[1]
                for file in test[:21]
            ]
            print_metric("explain on a warm server, median seconds", np.median(seconds[1:]), maximum=1)
            benchmark_occlusion(client, directory, test)


if __name__ == "__main__":
    main()
