"""The thesis's recipe on the rocks, and a subset of its SVR grid compared with scikit-learn's GridSearchCV.

The subset is all 8 features on 1,000 food images, 2 generated dimensions, 2 values each of gamma and C, and 5 folds.
Both get the same preprocessed features and folds, and one process per core.
"""

from itertools import product
from pathlib import Path

import numpy as np
from harness import (
    compute_mee,
    compute_r2,
    create_temporary_directory,
    measure_usage,
    parse_data_directory,
    print_metric,
    run_rocks_split,
)
from joblib import Parallel, delayed
from scipy.spatial.distance import cdist
from sklearn.model_selection import GridSearchCV
from sklearn.multioutput import MultiOutputRegressor
from sklearn.svm import SVR

from kinspace.core.arrays import stack_blocks
from kinspace.core.settings import Settings
from kinspace.learning.folds import Validation
from kinspace.learning.preprocessing import PreprocessingParams, Scaler
from kinspace.learning.regressors import GridEvaluator, Svr
from kinspace.models.extractor_spec import decode_to_picture
from kinspace.models.recipe import read_recipe

IMAGE_COUNT = 1000
FEATURES = ("chg", "chl", "hog-2x2", "hog-3x3", "lbp-1-8", "lbp-2-16", "lbp-3-24", "sift")
GAMMAS, C_VALUES, EPSILON = (0.1, 1), (0.3, 3), 0.05
SQRT_PREPARATION = PreprocessingParams(power=0.5)
TEST_FOLDS = Validation().split(np.arange(IMAGE_COUNT))


def benchmark_rocks(rocks: Path) -> None:
    with create_temporary_directory() as directory:
        split = run_rocks_split(directory, rocks, "--recipe", "thesis")
    print_metric("the whole command, seconds", split.seconds)
    print_metric("R² on the 90", compute_r2(split.predicted, split.y_true), minimum=0.55)
    print_metric(
        "RNM / MEE on the 90",
        cdist(split.y_true, split.y_train).mean() / compute_mee(split.predicted, split.y_true),
        minimum=2,
    )
    scores = {method["name"]: method["r2"] for method in split.report["methods"]}
    for name in (*FEATURES, "selection", "concatenation"):
        print_metric(f"held-out R² of {name}", scores[name])
    print_metric(
        "held-out R² of weighting", scores["weighting"], minimum=round(max(map(scores.get, FEATURES)), 4)
    )


def extract_thesis_blocks(files: list[Path]) -> dict[str, np.ndarray]:
    recipe = read_recipe("thesis")

    def extract_file(file: Path) -> dict:
        picture = decode_to_picture(file.read_bytes())
        return {
            block_name: values
            for extractor in recipe.features
            for block_name, values in extractor.load_cached(Settings()).extract(picture).items()
        }

    blocks = stack_blocks(Parallel(-1)(map(delayed(extract_file), files)))
    is_local, all_rows = {name: block.ndim > 2 for name, block in blocks.items()}, np.ones(len(files), bool)
    sources = (
        source
        for learner in recipe.learners[:8]
        for source in recipe.list_inputs(learner, is_local)[0].values()
    )
    return dict(
        zip(FEATURES, (source.fit(blocks, all_rows).transform(blocks) for source in sources), strict=True)
    )


def generate_coordinates(blocks: dict[str, np.ndarray]) -> np.ndarray:
    random = np.random.default_rng(0)
    parts = [block @ random.normal(size=(block.shape[1], 2)) for block in blocks.values()]
    signal = sum(np.tanh((part - part.mean(axis=0)) / part.std(axis=0)) for part in parts)
    return signal / signal.std(axis=0) + random.normal(0, 0.3, signal.shape)


def search_with_kinspace(block: np.ndarray, targets: np.ndarray) -> tuple[float, float]:
    """Return the best (gamma, C), computed as in a worker's grid search job."""
    evaluator = GridEvaluator({"block": block}, targets, SQRT_PREPARATION, TEST_FOLDS)
    return min(
        product(GAMMAS, C_VALUES),
        key=lambda grid_point: evaluator.validate(Svr(gamma=grid_point[0], C=grid_point[1], epsilon=EPSILON))[
            0
        ],
    )


def search_with_sklearn(block: np.ndarray, targets: np.ndarray) -> tuple[float, float]:
    """Return the best (gamma, C) according to GridSearchCV."""
    scaled = Scaler.fit_range(targets).transform(targets)
    spread = scaled.std(axis=0)
    search = GridSearchCV(
        MultiOutputRegressor(SVR(epsilon=EPSILON)),
        {"estimator__gamma": GAMMAS, "estimator__C": C_VALUES},
        scoring=lambda model, X, y: -np.square((model.predict(X) - y) / spread).mean(),
        cv=[(np.delete(np.arange(IMAGE_COUNT), rows), rows) for rows in TEST_FOLDS],
        refit=False,
        n_jobs=-1,
    )
    best = search.fit(SQRT_PREPARATION.fit({"block": block}).transform({"block": block}), scaled).best_params_
    return best["estimator__gamma"], best["estimator__C"]


def main() -> None:
    data_directory = parse_data_directory(__doc__)
    benchmark_rocks(data_directory / "rocks")
    blocks = extract_thesis_blocks(sorted((data_directory / "food/images").iterdir())[:IMAGE_COUNT])
    targets = generate_coordinates(blocks)
    with measure_usage() as kinspace_usage:
        actual = Parallel(-1)(delayed(search_with_kinspace)(block, targets) for block in blocks.values())
    with measure_usage() as sklearn_usage:
        expected = [search_with_sklearn(block, targets) for block in blocks.values()]
    print_metric("GridSearchCV, seconds", sklearn_usage.seconds)
    print_metric("Kinspace, seconds", kinspace_usage.seconds)
    print_metric("  times as fast", sklearn_usage.seconds / kinspace_usage.seconds, minimum=15)
    print_metric(
        "  features for which both choose the same",
        sum(a == b for a, b in zip(actual, expected, strict=True)),
        minimum=8,
    )


if __name__ == "__main__":
    main()
