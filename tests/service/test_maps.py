"""The routes of the web page on Postgres. The Chromium tests use an embedded deployment."""

import numpy as np
from support.sites import get_positions, train_on_few_anchors


def test_map_routes_and_refined_search(cluster, collection, pebbles):
    with cluster.open_client(collection) as client, cluster.open_http_client() as http:
        train_on_few_anchors(client, pebbles).add(pebbles.files[24:30])
        collection_path = f"/v1/collections/{collection}"
        data = http.get(f"{collection_path}/map/points", params={"x": 0, "y": 2}).raise_for_status().content
        ids, x, y = np.frombuffer(data, "<f8", 3 * 30, offset=3 * 8).reshape(3, 30)
        name = http.get(f"{collection_path}/map/images/{ids[-1]:.0f}").json()["image"]
        assert [x[-1], y[-1]] == get_positions(client)[name][::2]
        assert http.get(f"{collection_path}/thumbnails/{name}").headers["content-type"] == "image/jpeg"
        assert http.get("/v1/queues").is_success

        client.train()
        anchor_hits = client.search(pebbles.files[27], k=30, model=1).neighbours
        assert {hit.image for hit in anchor_hits} == {file.name for file in pebbles.few_files}
        farthest_hit = client.search(pebbles.files[27], k=30).neighbours[-1]
        refined_hits = client.search(pebbles.files[27], k=30, closer=[farthest_hit.image]).neighbours
        assert refined_hits[-1].image != farthest_hit.image
