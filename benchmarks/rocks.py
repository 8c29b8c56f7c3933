"""Accuracy on the authors' split of the rocks, and the calibration of the reported error and of the radius."""

import json
from pathlib import Path

import numpy as np
from harness import (
    compute_mee,
    compute_r2,
    create_temporary_directory,
    measure_usage,
    parse_data_directory,
    print_metric,
    read_rows,
    run_cli,
    symlink_files,
    write_coordinates,
)
from PIL import Image


def main() -> None:
    data_directory = parse_data_directory(__doc__)
    rocks = data_directory / "rocks"
    train, test, published = (
        read_rows(rocks / f"{name}.csv") for name in ("coords_train", "coords_test", "published_predictions")
    )
    y_true, y_train = np.array(list(test.values())), np.array(list(train.values()))
    with create_temporary_directory() as directory:

        def train_and_report(coords: Path, *images: Path) -> dict:
            run_cli(directory, "run", rocks / "images", *images, "--coords", coords, "--out", "out")
            return json.loads((directory / "out/report.json").read_text())

        with measure_usage() as usage:
            held_out = train_and_report(rocks / "coords_train.csv")["held_out"]
        positions, radii = (
            read_rows(directory / "out/placements.csv", part) for part in (slice(1, 9), slice(10, 11))
        )
        predicted, radius = (
            np.array([positions[name] for name in test]),
            np.array([radii[name][0] for name in test]),
        )
        ensemble = np.array([published[name] for name in test])
        print_metric("the whole command, seconds", usage.seconds)
        print_metric("R² on the 90", compute_r2(predicted, y_true), minimum=0.80)
        print_metric("  the published CNN ensemble", compute_r2(ensemble, y_true))
        print_metric("MEE on the 90", compute_mee(predicted, y_true))
        print_metric("  the published CNN ensemble", compute_mee(ensemble, y_true))
        print_metric("reported R²", held_out["r2"])
        print_metric(
            "reported MEE / MEE on the 90", held_out["mee"] / compute_mee(predicted, y_true), 0.9, 1.1
        )
        print_metric(
            "share of the 90 within their radius",
            np.mean(np.linalg.norm(predicted - y_true, axis=1) <= radius),
            0.82,
            0.97,
        )

        food_directory = symlink_files(
            directory / "dishes", sorted((data_directory / "food/images").iterdir())[:200]
        )
        placements = json.loads(run_cli(directory, "place", food_directory, "--json").stdout)["placements"]
        print_metric(
            "share of 200 dishes given no radius by the rocks' model",
            np.mean([placement["radius"] is None for placement in placements]),
        )

        shuffled = np.random.default_rng(0).permutation(y_train)
        report = train_and_report(write_coordinates(directory / "permuted.csv", list(train), shuffled))
        print_metric("reported R² with the coordinates permuted", report["held_out"]["r2"], maximum=0.05)
        print(" ", report["verdict"])

        (directory / "copies").mkdir()
        for name in train:
            Image.open(rocks / "images" / name).save(directory / "copies" / f"copy_{name}", quality=75)
        names = [*train, *(f"copy_{name}" for name in train)]
        report = train_and_report(
            write_coordinates(directory / "doubled.csv", names, np.r_[y_train, y_train]), directory / "copies"
        )
        print_metric(
            "change in reported R² with every anchor saved twice",
            report["held_out"]["r2"] - held_out["r2"],
            -0.02,
            0.02,
        )


if __name__ == "__main__":
    main()
