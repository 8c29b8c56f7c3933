"""t-STE compared with cblearn's on the materials' majority answers, and on up to a million generated triplets.

Both libraries run with their defaults, on one thread, after a warm-up fit that loads their code.
"""

import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
from cblearn.embedding import TSTE as CblearnTSTE
from harness import measure_usage, parse_data_directory, print_metric
from threadpoolctl import threadpool_limits

from kinspace.triplets import TSTE
from kinspace.triplets.embedding import compute_triplet_margins

DIMENSION_COUNT, SEED_COUNT, TEST_TRIPLET_COUNT = 8, 5, 20_000


def orient_triplets(triplets: np.ndarray, margin: np.ndarray) -> np.ndarray:
    """Return `triplets` as (anchor, near, far), without ties. A positive `margin` means that column 1 is nearer."""
    return np.where(margin[:, None] > 0, triplets, triplets[:, [0, 2, 1]])[margin != 0]


def read_majority_triplets(path: Path, names: pd.Index) -> np.ndarray:
    table = pd.read_csv(path)
    shown = np.column_stack([names.get_indexer(table[column]) for column in ("anchor", "left", "right")])
    return orient_triplets(shown, (table.left_votes - table.right_votes).to_numpy())


def compare_with_cblearn(directory: Path) -> None:
    names = pd.Index(sorted(file.stem for file in (directory / "images").iterdir()))
    train, test = (
        read_majority_triplets(directory / f"answers_{part}.csv", names) for part in ("train", "test")
    )
    results = []
    for name, method in (("cblearn", CblearnTSTE), ("Kinspace", TSTE)):
        method(n_components=DIMENSION_COUNT, random_state=0).fit(train[:1000])
        runs = []
        for seed in range(SEED_COUNT):
            with measure_usage() as usage:
                points = method(n_components=DIMENSION_COUNT, random_state=seed).fit(train).embedding_
            runs.append((usage.seconds, 100 * np.mean(compute_triplet_margins(points, test) > 0)))
        results.append(np.mean(runs, axis=0))
        print_metric(f"{name}, materials, seconds a fit", results[-1][0])
        print_metric("  % of the test majorities", results[-1][1])
    cblearn_result, kinspace_result = results
    print_metric("  times as fast as cblearn", cblearn_result[0] / kinspace_result[0], minimum=10)
    print_metric("  points of accuracy over cblearn", kinspace_result[1] - cblearn_result[1], minimum=0)


def benchmark_generated_triplets(object_count: int, triplet_count: int) -> float:
    """Fit generated triplets, and return the fit's peak memory in MB.

    A tenth of the training triplets are reversed, and none of the test triplets.
    """
    random = np.random.default_rng(0)
    points = random.normal(size=(object_count, DIMENSION_COUNT))
    shown = random.integers(0, object_count, (2 * triplet_count, 3))
    shown = shown[(shown != np.roll(shown, 1, axis=1)).all(axis=1)][: TEST_TRIPLET_COUNT + triplet_count]
    margin = compute_triplet_margins(points, shown)
    margin[TEST_TRIPLET_COUNT:] *= random.choice([1, -1], triplet_count, p=[0.9, 0.1])
    test, train = np.split(orient_triplets(shown, margin), [TEST_TRIPLET_COUNT])
    tracemalloc.start()
    with measure_usage() as usage:
        model = TSTE(n_components=DIMENSION_COUNT, random_state=0).fit(train)
    megabytes = tracemalloc.get_traced_memory()[1] / 2**20
    tracemalloc.stop()
    print_metric(
        f"{triplet_count:,} triplets over {object_count:,} objects, seconds", usage.seconds, maximum=60
    )
    print_metric("  % of other triplets", 100 * model.score(test))
    print_metric("  peak MB allocated by the fit", megabytes)
    return megabytes


def main() -> None:
    directory = parse_data_directory(__doc__)
    with threadpool_limits(1):
        compare_with_cblearn(directory / "materials")
        small, large = (
            benchmark_generated_triplets(2_500, 250_000),
            benchmark_generated_triplets(10_000, 1_000_000),
        )
    print_metric("Memory for four times the objects and triplets, as a multiple", large / small, maximum=4.4)


if __name__ == "__main__":
    main()
