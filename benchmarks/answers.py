"""Spaces learned from human answers and from ratings, scored from `placements.csv` on held-out judgments."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
from harness import create_temporary_directory, measure_usage, parse_data_directory, print_metric, run_cli
from peers import extract_class_tokens
from scipy.spatial.distance import cdist

SPLIT_COUNT = 3


def train_and_place(directory: Path, images: Path, *arguments: object) -> tuple[pd.DataFrame, dict]:
    """Run `kinspace run` on `images`, and return the positions by image name and the report."""
    run_cli(directory, "run", images, *arguments, "-c", images.parent.name, "--out", "out")
    report = json.loads((directory / "out/report.json").read_text())
    return pd.read_csv(directory / "out/placements.csv", index_col=0)[report["dimensions"]], report


def check_triplets(positions: pd.DataFrame, triplets: pd.DataFrame) -> np.ndarray:
    """Return, for each (anchor, near, far) row of `triplets`, whether `positions` agree with it."""
    anchor, near, far = (positions.loc[triplets.iloc[:, column]].to_numpy() for column in range(3))
    return np.linalg.norm(anchor - near, axis=1) < np.linalg.norm(anchor - far, axis=1)


def split_food_answers(food: Path) -> list[tuple[pd.DataFrame, pd.DataFrame]]:
    """Return (training, test) pairs of answers, each holding out a tenth of the images.

    Only images at odd indices are held out, because the defaults were tuned on those at even indices.
    """
    answers, names = (
        pd.read_csv(food / "answers.csv"),
        sorted(file.name for file in (food / "images").iterdir()),
    )
    test_sets = np.array_split(np.random.default_rng(0).permutation(names[1::2]), 5)[:SPLIT_COUNT]
    return [
        (answers[~answers.isin(test_names).any(axis=1)], answers[answers.anchor.isin(test_names)])
        for test_names in test_sets
    ]


def measure_food_accuracy(directory: Path, food: Path, *arguments: object) -> float:
    """Return the percentage of answers about held-out food images that are predicted correctly."""
    correct = []
    for training, test in split_food_answers(food):
        training.to_csv(directory / "training.csv", index=False)
        correct.append(
            check_triplets(
                train_and_place(directory, food / "images", "--answers", "training.csv", *arguments)[0], test
            )
        )
    return 100 * np.concatenate(correct).mean()


def benchmark_food(directory: Path, food: Path) -> None:
    with measure_usage() as usage:
        _, report = train_and_place(directory, food / "images", "--answers", food / "answers.csv")
    print_metric("food: the whole command, seconds", usage.seconds, maximum=600)
    print_metric("  all its processes, MB", usage.total_mb, maximum=4096)
    print_metric("  reported accuracy, %", 100 * report["held_out"]["answer_accuracy"])

    answers = pd.read_csv(food / "answers.csv")
    swapped = np.random.default_rng(0).random(len(answers)) < 0.5
    answers.loc[swapped, ["near", "far"]] = answers.loc[swapped, ["far", "near"]].to_numpy()
    answers.to_csv(directory / "random.csv", index=False)
    _, report = train_and_place(directory, food / "images", "--answers", "random.csv")
    print_metric(
        "  reported accuracy with random answers, %", 100 * report["held_out"]["answer_accuracy"], 48.5, 51.5
    )
    print(" ", report["verdict"])

    accuracy = measure_food_accuracy(directory, food)
    print_metric("food: answers about held-out dishes, %", accuracy, minimum=78)
    files = sorted((food / "images").iterdir())
    tokens = extract_class_tokens(files)[0]
    unit_tokens = pd.DataFrame(
        tokens / np.linalg.norm(tokens, axis=1, keepdims=True), [file.name for file in files]
    )
    cosine_accuracy = (
        100 * check_triplets(unit_tokens, pd.concat(test for _, test in split_food_answers(food))).mean()
    )
    print_metric("  cosine on transformers' DINOv2-small at 224 px, %", cosine_accuracy)
    print_metric("  points ahead", accuracy - cosine_accuracy, minimum=5)


def benchmark_materials(directory: Path, materials: Path) -> None:
    positions, _ = train_and_place(
        directory, materials / "images", "--answers", materials / "answers_train.csv"
    )
    positions.index = [Path(name).stem for name in positions.index]
    test = pd.read_csv(materials / "answers_test.csv").query("left_votes != right_votes")
    correct = check_triplets(positions, test) == (test.left_votes > test.right_votes)
    print_metric("materials: majorities of the test questions, %", 100 * correct.mean(), minimum=88)


def benchmark_rocks(directory: Path, rocks: Path) -> None:
    train, test = (pd.read_csv(rocks / f"coords_{part}.csv", index_col=0) for part in ("train", "test"))
    pd.DataFrame(cdist(train, train), train.index, train.index).to_csv(directory / "distances.csv")

    def measure_correlation(*arguments: object) -> float:
        positions, _ = train_and_place(directory, rocks / "images", *arguments)
        predicted = cdist(positions.loc[test.index], positions.loc[train.index])
        return float(np.corrcoef(predicted.ravel(), cdist(test, train).ravel())[0, 1])

    from_distances, from_coordinates = (
        measure_correlation("--distances", "distances.csv"),
        measure_correlation("--coords", rocks / "coords_train.csv"),
    )
    print_metric(
        "rocks: correlation of distances to the 90, trained on distances",
        from_distances,
        minimum=round(from_coordinates - 0.02, 4),
    )
    print_metric("  trained on coordinates", from_coordinates)


def main() -> None:
    data_directory = parse_data_directory(__doc__)
    with create_temporary_directory() as directory:
        benchmark_materials(directory, data_directory / "materials")
        benchmark_rocks(directory, data_directory / "rocks")
        benchmark_food(directory, data_directory / "food")


if __name__ == "__main__":
    main()
