"""The `classic` recipe on the rocks, and the accuracy and speed of kernel reduction and explicit feature maps."""

import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from harness import (
    compute_r2,
    create_temporary_directory,
    parse_data_directory,
    print_metric,
    read_rows,
    run_rocks_split,
)
from joblib import Parallel, delayed

from kinspace.core.arrays import stack_blocks
from kinspace.core.settings import Settings
from kinspace.features.dense_colour import DenseColour
from kinspace.features.derivatives import Derivatives
from kinspace.features.histograms import LocalColourHistogram
from kinspace.learning.encoders import BagOfWords, Fisher
from kinspace.learning.folds import Validation
from kinspace.learning.preprocessing import PreprocessingParams
from kinspace.learning.regressors import FittedRegressor, GridEvaluator, KernelRidge, Ridge
from kinspace.models.extractor_spec import decode_to_picture

PENALTIES = (0.01, 0.03, 0.1, 0.3, 1, 3)
ANCHOR_COUNT, KEPT_FRACTION = 4000, 0.5


def extract_blocks(files: list[Path], *extractors: object) -> dict[str, np.ndarray]:
    def extract_file(file: Path) -> dict:
        picture = decode_to_picture(file.read_bytes())
        return {
            name: block
            for extractor in extractors
            for name, block in extractor.load_cached(Settings()).extract(picture).items()
        }

    return stack_blocks(Parallel(-1)(map(delayed(extract_file), files)))


def fit_with_best_penalty(
    blocks: dict,
    targets: np.ndarray,
    preparation: PreprocessingParams,
    make_regressor: Callable,
    penalties: tuple,
) -> FittedRegressor:
    """Fit on the first `len(targets)` rows of `blocks`, choosing the penalty by cross-validation on those rows."""
    training = {name: block[: len(targets)] for name, block in blocks.items()}
    evaluator = GridEvaluator(training, targets, preparation, Validation().split(np.arange(len(targets))))
    return evaluator.fit(
        make_regressor(
            penalty=min(penalties, key=lambda penalty: evaluator.validate(make_regressor(penalty=penalty))[0])
        )
    )


def make_chi2_ridge(penalty: float) -> KernelRidge:
    return KernelRidge(kernel="chi2", penalty=penalty)


def make_linear_ridge(penalty: float) -> KernelRidge:
    return KernelRidge(kernel="linear", penalty=penalty)


def benchmark_rocks(rocks: Path) -> None:
    train, test = (read_rows(rocks / f"coords_{part}.csv") for part in ("train", "test"))
    y_train, y_true = np.array(list(train.values())), np.array(list(test.values()))
    descriptors = extract_blocks(
        [rocks / "images" / name for name in (*train, *test)], DenseColour(), Derivatives()
    )

    def encode_descriptors(encoder_class: type, words: int) -> dict:
        encoders = [
            encoder_class(name="x", block=block, words=words)
            for block in ("dense-colour", "dense-derivatives")
        ]
        return {
            encoder.block: encoder.encode(
                encoder.fit_codebook(descriptors[encoder.block][: len(y_train)]), descriptors[encoder.block]
            )
            for encoder in encoders
        }

    def score_model(blocks: dict, preparation: PreprocessingParams, make_regressor: Callable) -> float:
        return compute_r2(
            fit_with_best_penalty(blocks, y_train, preparation, make_regressor, PENALTIES).predict(blocks)[
                0, len(y_train) :
            ],
            y_true,
        )

    fisher = encode_descriptors(Fisher, 32)
    width, full_r2 = (
        sum(block.shape[1] for block in fisher.values()),
        score_model(fisher, PreprocessingParams(), make_linear_ridge),
    )
    print_metric(f"R² of Fisher vectors with all {width:,} columns", full_r2)
    print_metric(
        f"  reduced to at most {KEPT_FRACTION:.0%}",
        score_model(fisher, PreprocessingParams(reduce=KEPT_FRACTION), make_linear_ridge),
        minimum=round(full_r2 - 0.01, 4),
    )
    print_metric(
        "  by PCA, which 270 rows let keep everything",
        score_model(fisher, PreprocessingParams(pca=int(KEPT_FRACTION * width)), make_linear_ridge),
    )
    reduced_width = len(y_train) // 2
    print_metric(
        f"  reduced to {reduced_width} columns",
        score_model(fisher, PreprocessingParams(reduce=reduced_width / width), make_linear_ridge),
    )
    print_metric(
        f"  by PCA to {reduced_width}",
        score_model(fisher, PreprocessingParams(pca=reduced_width), make_linear_ridge),
    )

    words = encode_descriptors(BagOfWords, 128)
    exact_r2 = score_model(words, PreprocessingParams(scaling="histogram"), make_chi2_ridge)
    print_metric("R² of bags of words with the exact χ² kernel", exact_r2)
    print_metric(
        "  with its map",
        score_model(words, PreprocessingParams(scaling="histogram", map="chi2"), Ridge),
        minimum=round(exact_r2 - 0.01, 4),
    )


def benchmark_food(food: Path) -> None:
    blocks = extract_blocks(sorted((food / "images").iterdir())[:ANCHOR_COUNT], LocalColourHistogram())
    targets = np.sqrt(blocks["chl"]) @ np.random.default_rng(0).normal(size=(blocks["chl"].shape[1], 8))

    def time_prediction(regressor: object, map: str = "none") -> float:
        model = GridEvaluator(blocks, targets, PreprocessingParams(scaling="histogram", map=map), []).fit(
            regressor
        )
        start = time.perf_counter()
        model.predict({"chl": blocks["chl"][:1000]})
        return time.perf_counter() - start

    exact_seconds = time_prediction(make_chi2_ridge(0.1))
    print_metric("exact χ² at 4,000 anchors, seconds to predict 1,000", exact_seconds)
    print_metric("  its map is faster by", exact_seconds / time_prediction(Ridge(), "chi2"), minimum=10)
    print_metric(
        "  the tabled intersection kernel is faster by",
        exact_seconds / time_prediction(KernelRidge(kernel="intersection")),
    )


def main() -> None:
    data_directory = parse_data_directory(__doc__)
    with create_temporary_directory() as directory:
        split = run_rocks_split(directory, data_directory / "rocks", "--recipe", "classic")
    print_metric("classic: the whole command, seconds", split.seconds)
    print_metric("  reported R²", split.report["held_out"]["r2"])
    print_metric("  R² on the 90", compute_r2(split.predicted, split.y_true), minimum=0.75)
    benchmark_rocks(data_directory / "rocks")
    benchmark_food(data_directory / "food")


if __name__ == "__main__":
    main()
