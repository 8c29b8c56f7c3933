"""Training on 800 food images with generated coordinates, compared with himalaya's multiple-kernel search.

Both get the same blocks and kernels, and are scored on 400 other images. himalaya tunes and fits one model, as
StackedKernelRidge does. `kinspace train` does that six times, for its held-out metrics, then places the images.
"""

import numpy as np
import pandas as pd
from harness import (
    compute_mee,
    create_temporary_directory,
    measure_usage,
    parse_data_directory,
    print_metric,
    symlink_files,
    write_coordinates,
)
from himalaya.kernel_ridge import MultipleKernelRidgeCV
from sklearn.pipeline import make_pipeline

import kinspace
from kinspace.learning.kernels import compute_matern_kernel, compute_squared_distances
from kinspace.learning.preprocessing import Scaler

ANCHOR_COUNT, TEST_IMAGE_COUNT, DIMENSION_COUNT = 800, 400, 8


def generate_coordinates(blocks: list[np.ndarray]) -> np.ndarray:
    """Return coordinates whose dimensions are nonlinear mixes of three random blocks, with 20% noise variance."""
    random = np.random.default_rng(0)
    columns = []
    for _ in range(DIMENSION_COUNT):
        parts = [
            blocks[index] @ random.normal(size=blocks[index].shape[1])
            for index in random.choice(len(blocks), 3, replace=False)
        ]
        signal = sum(np.tanh((part - part.mean()) / part.std()) for part in parts)
        columns.append(signal / signal.std() + random.normal(0, 0.5, len(signal)))
    return np.array(columns).T


def predict_with_himalaya(blocks: list[np.ndarray], targets: np.ndarray) -> np.ndarray:
    """Fit himalaya's default search (100 random kernel weightings, 5 folds), and predict the test images."""
    scaled = [Scaler.fit_block(block[:ANCHOR_COUNT]).transform(block, np.float32) for block in blocks]
    kernels = np.array(
        [
            compute_matern_kernel(compute_squared_distances(block, block[:ANCHOR_COUNT]), 0.3)
            for block in scaled
        ]
    )
    solver_params = {"alphas": np.logspace(-3, 2, 11), "progress_bar": False}
    model = MultipleKernelRidgeCV(kernels="precomputed", solver_params=solver_params, random_state=0)
    mean = targets.mean(axis=0)
    return (
        model.fit(kernels[:, :ANCHOR_COUNT], (targets - mean).astype(np.float32)).predict(
            kernels[:, ANCHOR_COUNT:]
        )
        + mean
    )


def main() -> None:
    files = sorted((parse_data_directory(__doc__) / "food/images").iterdir())[
        : ANCHOR_COUNT + TEST_IMAGE_COUNT
    ]
    features: pd.DataFrame = make_pipeline(kinspace.ImageDecoder(), kinspace.ImageFeatures()).transform(files)
    names = features.columns.str.rpartition("[").get_level_values(0)
    blocks = [features.loc[:, names == name].to_numpy() for name in names.unique()]
    coordinates = generate_coordinates(blocks)
    y_train, y_true = coordinates[:ANCHOR_COUNT], coordinates[ANCHOR_COUNT:]

    regressor = kinspace.StackedKernelRidge()
    with measure_usage() as estimator_usage:
        estimator_predictions = regressor.fit(features[:ANCHOR_COUNT], y_train).predict(
            features[ANCHOR_COUNT:]
        )

    with create_temporary_directory() as directory, kinspace.Client(home=directory / "home") as client:
        anchors = [file.name for file in files[:ANCHOR_COUNT]]
        # A first run caches the features, which himalaya also gets precomputed. It uses other coordinates, so
        # that the timed training reuses none of its results.
        other_coords = write_coordinates(directory / "other.csv", anchors, y_train[::-1])
        client.run(
            symlink_files(directory / "anchors", files[:ANCHOR_COUNT]),
            coords=other_coords,
            out=directory / "out",
        )
        client.import_coords(write_coordinates(directory / "coords.csv", anchors, y_train))
        with measure_usage() as client_usage:
            client.train()
        client_predictions = np.array(
            [
                list(placement.coordinates.values())
                for placement in client.place(files[ANCHOR_COUNT:]).placements
            ]
        )

    with measure_usage() as himalaya_usage:
        himalaya_predictions = predict_with_himalaya(blocks, y_train)
    print_metric("himalaya, seconds", himalaya_usage.seconds)
    print_metric("  its MEE", compute_mee(himalaya_predictions, y_true))
    for name, usage, predicted in (
        ("StackedKernelRidge", estimator_usage, estimator_predictions),
        ("Client.train", client_usage, client_predictions),
    ):
        print_metric(f"{name}, seconds", usage.seconds)
        print_metric("  times as fast as himalaya", himalaya_usage.seconds / usage.seconds, minimum=30)
        print_metric(
            "  its MEE / himalaya's",
            compute_mee(predicted, y_true) / compute_mee(himalaya_predictions, y_true),
            maximum=1.01,
        )


if __name__ == "__main__":
    main()
