"""The percentage of images that get a radius: from the anchors' own data set, and from each of the others."""

from pathlib import Path

import numpy as np
from harness import parse_data_directory, print_metric

from kinspace.core.arrays import Blocks, count_block_rows, stack_blocks, take_rows
from kinspace.core.settings import Settings
from kinspace.features.networks.runtime import apply_network_settings
from kinspace.learning.novelty import (
    DomainDetector,
    NoveltyDetector,
    RadiusModel,
    Sketch,
    group_near_duplicates,
)
from kinspace.models.extractor_spec import decode_to_picture
from kinspace.models.recipe import read_recipe

DATA_SETS = {"food": 500, "rocks": 360, "fruits": 120, "materials": 100, "objects": 92}
"""The number of images to read from each data set."""
BLOCK_PREFIXES = {
    "default": ("",),
    **{f"layer {layer}": (f"dinov2.{layer}.",) for layer in (12, 9, 6, 3, 0)},
    "colour and texture": ("hsv", "lab", "lbp"),
}
ANCHOR_COUNTS = (15, 30, 60, 109, 300)
SEEDS = range(3)


def extract_blocks(directory: Path, image_count: int) -> Blocks:
    settings, paths = Settings(), sorted(directory.iterdir())
    extractors = [
        apply_network_settings(feature, settings).load_cached(settings)
        for feature in read_recipe("default").features
    ]
    indices = np.random.default_rng(0).permutation(len(paths))[:image_count]
    pictures = (decode_to_picture(paths[index].read_bytes()) for index in indices)
    return stack_blocks(
        [
            {name: block for extractor in extractors for name, block in extractor.extract(picture).items()}
            for picture in pictures
        ]
    )


def measure_radius_rates(anchors: Blocks, queries: list[Blocks]) -> list[float]:
    """Return the fraction of each of `queries` that gets a radius. It does not depend on the judgments."""
    groups = group_near_duplicates(Sketch.fit(anchors).transform(anchors))
    novelty_detector, domain_detector = (
        NoveltyDetector.fit(anchors, groups),
        DomainDetector.fit(anchors, groups),
    )
    radius = RadiusModel.fit(novelty_detector.knn_distances, np.ones(len(groups)))
    rates = []
    for blocks in queries:
        novelty = novelty_detector.score_images(blocks)
        in_domain = domain_detector.is_in_domain(blocks) | (novelty.duplicate_index >= 0)
        rates.append(float(np.mean(in_domain & np.isfinite(radius.predict(novelty.knn_distance)))))
    return rates


def print_rates(features: dict[str, Blocks]) -> None:
    for recipe, prefixes in BLOCK_PREFIXES.items():
        for data_set, all_blocks in features.items():
            blocks = {name: block for name, block in all_blocks.items() if name.startswith(prefixes)}
            others = {
                name: take_rows(other, slice(100)) for name, other in features.items() if name != data_set
            }
            rates = []
            for anchor_count in (size for size in ANCHOR_COUNTS if size + 30 <= count_block_rows(blocks)):
                for seed in SEEDS:
                    rows = np.random.default_rng(seed).permutation(count_block_rows(blocks))
                    queries = [take_rows(blocks, rows[anchor_count:][:200]), *others.values()]
                    rates.append(measure_radius_rates(take_rows(blocks, rows[:anchor_count]), queries))
            for name, rate in zip([data_set, *others], np.mean(rates, axis=0), strict=True):
                print_metric(f"{recipe}: {name} in a model of {data_set}, % with a radius", 100 * rate)


def main() -> None:
    directory = parse_data_directory(__doc__)
    print_rates({name: extract_blocks(directory / name / "images", size) for name, size in DATA_SETS.items()})


if __name__ == "__main__":
    main()
