"""The in-memory index, compared with a brute-force search."""

import numpy as np
import pytest

from kinspace.core.metadata import Condition
from kinspace.db.search.memory_index import PointTable


@pytest.mark.parametrize("seed", range(12))
def test_search_matches_brute_force(seed):
    generator = np.random.default_rng(seed)
    count, dimension_count, dot = [3, 200, 9000][seed % 3], generator.integers(1, 12), seed % 4 == 3
    ids, vectors = (
        generator.permutation(10 * count)[:count] + 1,
        generator.normal(size=(count, dimension_count)).astype("f4"),
    )
    values = np.where(generator.random((2, count)) < 0.1, np.nan, generator.integers(300, size=(2, count)))
    points = PointTable(dimension_count, dot, 2)
    points.add_column(0)
    points.add_column(1)
    for batch in np.array_split(np.arange(count), 5):
        points.upsert_points(ids[batch], vectors[batch] + 1)
        points.upsert_points(ids[batch], vectors[batch])
        for column in (0, 1):
            points.columns[column][points.find_rows(ids[batch])] = values[column, batch]
    points.delete_points(ids[::7])

    for _ in range(20):
        point, k, distinct = (
            generator.normal(size=dimension_count),
            generator.choice([1, 10, 400]),
            generator.choice([None, 1]),
        )
        lows, negated = (
            np.sort(generator.integers(300, size=generator.integers(1, 4))),
            generator.random() < 0.2,
        )
        spans = tuple((low, low + generator.choice([0, 100])) for low in lows)
        distances, expected, seen_groups = (
            -vectors @ point if dot else np.linalg.norm(vectors - point, axis=1),
            [],
            set(),
        )
        for row in np.argsort(distances):
            value, group = values[:, row].tolist()
            is_in_range = any(low <= value <= high for low, high in spans)
            if (
                row % 7
                and value == value
                and is_in_range != negated
                and not (distinct and group in seen_groups)
            ):
                expected.append(distances[row])
                seen_groups.add(group)
        hits = points.find_nearest(point, k, [Condition(0, spans, negated)], distinct)
        assert [distance for _, distance in hits] == pytest.approx(expected[:k], abs=1e-5)
        assert distances[[np.flatnonzero(ids == image_id)[0] for image_id, _ in hits]] == pytest.approx(
            expected[:k], abs=1e-5
        )
