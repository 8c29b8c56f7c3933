"""The pgvector index, compared with a brute-force search."""

import numpy as np
import pytest
from sqlalchemy import select, text
from support.sites import wait_until
from support.spaces import add_points, create_empty_space, remove_points

from kinspace.db.search.pgvector_index import search_hnsw_index
from kinspace.db.tables import Model

POINTS = np.r_[np.zeros((1000, 4)), np.random.default_rng(0).normal(size=(5000, 4))].astype("f4")


@pytest.fixture(scope="module")
def indexed_model(cluster):
    """The database and id of an indexed model of `POINTS`, whose first 1,000 points are identical."""
    with cluster.open_context() as context:
        model_id = create_empty_space(context.database, "indexed", 4)
        add_points(context.database, "indexed", {f"{n:04}": point for n, point in enumerate(POINTS)})

        def is_indexed():
            with context.database.begin_read() as session:
                return session.scalar(select(Model.indexed).where(Model.id == model_id))

        wait_until(is_indexed)
        yield context.database, model_id


def compute_recall(database, model_id, queries, k, points):
    recalls = []
    with database.begin_read() as session:
        model = session.get_one(Model, model_id)
        for point in queries:
            hits = search_hnsw_index(session, model, point, k)
            assert len(hits) == k
            kth_distance = np.sort(np.linalg.norm(points - point, axis=1))[k - 1]
            recalls.append(np.mean([distance <= kth_distance + 1e-5 for _, distance in hits]))
        scan_count_query = text(f"SELECT pg_stat_get_xact_numscans('placements_near_{model_id}'::regclass)")
        assert session.scalar(scan_count_query) >= len(queries)
    return np.mean(recalls)


@pytest.mark.parametrize("k", [5, 100, 1000])
def test_index_recall_matches_exact_search(indexed_model, k):
    assert compute_recall(*indexed_model, POINTS[990:1030], k, POINTS) > 0.99


def test_planner_statistics_reflect_model_size(indexed_model):
    def get_estimated_row_count():
        with indexed_model[0].begin_read() as session:
            plan = session.scalar(
                text(f"EXPLAIN (FORMAT JSON) SELECT * FROM placements WHERE model_id = {indexed_model[1]}")
            )
        return plan[0]["Plan"]["Plan Rows"]

    wait_until(lambda: get_estimated_row_count() > len(POINTS) / 2, 15)


def test_indexed_search_excludes_query_image(indexed_model, cluster):
    with cluster.open_client("indexed") as client:
        names = [hit.image for hit in client.neighbours("2000", 3).neighbours]
    assert names == [f"{n:04}" for n in np.argsort(np.linalg.norm(POINTS - POINTS[2000], axis=1))[1:4]]


def test_index_recall_stays_high_after_most_images_are_removed(indexed_model):
    remove_points(indexed_model[0], "indexed", [f"{n:04}" for n in range(1000, 5700)])
    assert compute_recall(*indexed_model, POINTS[1000:1030], 50, np.r_[POINTS[:1000], POINTS[5700:]]) > 0.99
