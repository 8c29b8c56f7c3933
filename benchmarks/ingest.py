"""Ingestion of 2,000 food images, compared with a batched transformers script and ONNX Runtime at float32.

Kinspace's time is the whole `kinspace add`, from start-up to stored placements. The baselines' times exclude imports
and model loading, and they store nothing. They process the first 400 images, on every core.
"""

from pathlib import Path

from harness import (
    HAS_VNNI,
    compute_colour_coordinates,
    compute_r2,
    create_temporary_directory,
    measure_usage,
    parse_data_directory,
    print_metric,
    run_cli,
    run_rocks_split,
    symlink_files,
    write_coordinates,
)
from peers import extract_class_tokens, measure_peak_throughput, time_onnx_float32

from kinspace.features.dinov2 import Dinov2

IMAGE_COUNT, ANCHOR_COUNT, BASELINE_IMAGE_COUNT = 2000, 300, 400
HIDDEN_SIZE, LAYER_COUNT = 384, 12


def count_operations(token_count: int) -> float:
    """Return the number of multiplications and additions in the network's matrix products for one image."""
    return 2 * LAYER_COUNT * token_count * HIDDEN_SIZE * (12 * HIDDEN_SIZE + 2 * token_count)


def measure_ingestion_rate(anchors: list[Path], new_files: list[Path], recipe: str) -> float:
    """Train `recipe` on `anchors`, and return the images per second at which `new_files` are added."""
    with create_temporary_directory() as directory:
        coords = write_coordinates(
            directory / "coords.csv", [file.name for file in anchors], compute_colour_coordinates(anchors)
        )
        run_cli(
            directory,
            "run",
            symlink_files(directory / "anchors", anchors),
            "--coords",
            coords,
            "--recipe",
            recipe,
        )
        images = symlink_files(directory / "arrivals", new_files)
        with measure_usage() as usage:
            run_cli(directory, "add", images)
        assert f"{len(anchors) + len(new_files):,} placed" in run_cli(directory, "status").stdout
    print_metric(f"kinspace add with the recipe {recipe}, images a second", len(new_files) / usage.seconds)
    print_metric("  largest process, MB", usage.max_process_mb, maximum=1024)
    return len(new_files) / usage.seconds


def main() -> None:
    data_directory = parse_data_directory(__doc__)
    files = sorted((data_directory / "food/images").iterdir())
    anchors, new_files = files[:ANCHOR_COUNT], files[ANCHOR_COUNT : ANCHOR_COUNT + IMAGE_COUNT]
    default_rate, fast_rate = (
        measure_ingestion_rate(anchors, new_files, recipe) for recipe in ("default", "fast")
    )
    with create_temporary_directory() as directory:
        split = run_rocks_split(directory, data_directory / "rocks", "--recipe", "fast")
    print_metric("  its R² on the 90 rocks", compute_r2(split.predicted, split.y_true))
    for precision, peak in measure_peak_throughput().items():
        print_metric(f"the processor's {precision} matrix products, billion operations a second", peak / 1e9)
        print_metric(
            "  the default's share of that", default_rate * count_operations(Dinov2().patches + 1) / peak
        )
    for name, seconds, minimum in (
        ("ONNX Runtime at float32 and 224 px", time_onnx_float32(new_files[:BASELINE_IMAGE_COUNT]), None),
        ("transformers", extract_class_tokens(new_files[:BASELINE_IMAGE_COUNT])[1], 10 if HAS_VNNI else 5),
    ):
        print_metric(f"{name}, images a second", BASELINE_IMAGE_COUNT / seconds)
        print_metric("  the default's ratio", default_rate * seconds / BASELINE_IMAGE_COUNT, minimum=minimum)
        print_metric("  that of fast", fast_rate * seconds / BASELINE_IMAGE_COUNT)


if __name__ == "__main__":
    main()
