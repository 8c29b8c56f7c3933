"""Search filters, batch searches and search tokens."""

from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import pandas as pd
import pytest
from support.spaces import add_points, create_empty_space, remove_points

from kinspace.core.errors import ForbiddenError, InputError, NotFoundError, UnauthorizedError

NAMES = [f"{number:03}.jpg" for number in range(600)]
# With this seed, compared distances differ by more than the rounding error of a stored point.
POINTS = dict(zip(NAMES, np.random.default_rng(92).normal(size=(600, 3)), strict=True))
METADATA = pd.DataFrame(
    {
        "product": [f"00{number // 4}" for number in range(600)],
        "colour": [["red", "blue", 'a,"b"..c', None][number % 7 % 4] for number in range(600)],
        "price (€)": [number * 37 % 600 / 4 for number in range(600)],
        "added": [f"2024-{number % 12 + 1:02}-15 10:30" for number in range(600)],
    },
    index=pd.Index(NAMES, name="image"),
)
PRICE = METADATA["price (€)"]


def populate_collection(deployment, collection, names=NAMES):
    with deployment.open_context() as context:
        create_empty_space(context.database, collection, 3)
        add_points(context.database, collection, {name: POINTS[name] for name in names})


def compute_nearest_names(name, k, table=METADATA, distinct=None):
    distances = [np.linalg.norm(POINTS[other] - POINTS[name]) for other in table.index]
    ranked = table.iloc[np.argsort(distances)].drop(index=name, errors="ignore")
    return list((ranked.drop_duplicates(distinct) if distinct else ranked).index[:k])


def get_hit_names(result):
    return [hit.image for hit in result.neighbours]


def test_filtered_search_matches_brute_force(deployment, client, collection):
    populate_collection(deployment, collection)
    assert list(client.import_metadata(METADATA).columns.values()) == ["text", "text", "number", "date"]
    for where, mask in [
        ("Colour=red", METADATA.colour == "red"),
        ("colour = red, blue", METADATA.colour.isin(["red", "blue"])),
        ("colour!=red", METADATA.colour.notna() & (METADATA.colour != "red")),
        ({"colour": 'a,"b"..c'}, METADATA.colour == 'a,"b"..c'),
        ({"product": ["007", "0012"]}, METADATA["product"].isin(["007", "0012"])),
        ("product=7", PRICE < 0),
        ("price (€)=10..11.5", PRICE.between(10, 11.5)),
        (["price (€)>140", "price (€)<=149"], (PRICE > 140) & (PRICE <= 149)),
        ("added=2024-02..2024-03-15", METADATA.added.str[5:7].isin(["02", "03"])),
        ("added>2024-11", METADATA.added.str[5:7] == "12"),
    ]:
        for distinct in (None, "product"):
            result = client.neighbours("001.jpg", 20, where=where, distinct=distinct)
            assert get_hit_names(result) == compute_nearest_names("001.jpg", 20, METADATA[mask], distinct), (
                where
            )
    (hit,) = client.neighbours("001.jpg", 1, where="price (€)=0").neighbours
    assert hit.distance == pytest.approx(np.linalg.norm(POINTS["000.jpg"] - POINTS["001.jpg"]), abs=1e-4)
    assert hit.metadata == METADATA.loc["000.jpg"].to_dict() == client.image("000.jpg").metadata

    for where, cause in [
        ("color=red", 'no column "color". The columns are: product'),
        ("colour=a..c", "no ranges"),
        ("price (€)=cheap", "not a number"),
        ("price (€)=9..1", "is empty"),
        ("added<30/06/2024", "not a date"),
        ("red", "not a condition"),
    ]:
        with pytest.raises(InputError, match=cause):
            client.neighbours_of(["001.jpg"], where=where)


def test_search_reflects_image_and_metadata_changes(deployment, client, collection):
    def assert_results_match(table):
        assert get_hit_names(client.neighbours("000.jpg", 3, where="colour=red")) == compute_nearest_names(
            "000.jpg", 3, table[table.colour == "red"]
        )

    populate_collection(deployment, collection, NAMES[:300])
    client.import_metadata(METADATA, skip_missing=True)
    assert_results_match(METADATA[:300])
    with deployment.open_context() as context:
        add_points(context.database, collection, {name: POINTS[name] for name in NAMES[300:]})
        assert_results_match(METADATA[:300])
        client.import_metadata(METADATA[300:])
        assert_results_match(METADATA)
        removed_names = compute_nearest_names("000.jpg", 200)
        remove_points(context.database, collection, removed_names)
        assert_results_match(METADATA.drop(index=removed_names))
        add_points(context.database, collection, {name: POINTS[name] for name in removed_names})
    assert_results_match(METADATA)
    changed_metadata = METADATA.assign(colour=np.roll(METADATA.colour, 1))
    client.import_metadata(changed_metadata[["colour"]])
    assert_results_match(changed_metadata)
    assert client.image("000.jpg").metadata["product"] == "000"
    client.import_metadata(METADATA[["added", "colour"]][:50], replace=True)
    assert_results_match(METADATA[:50])
    assert client.status().metadata == {"added": "date", "colour": "text"}


def test_batched_and_concurrent_searches_return_own_results(deployment, client, collection):
    populate_collection(deployment, collection)
    result = client.neighbours_of([*NAMES[:60], "none.jpg", "../x", *NAMES[60:120]], 2)
    assert list(map(get_hit_names, result.results)) == [
        compute_nearest_names(name, 2) for name in NAMES[:120]
    ]
    assert [failure.image for failure in result.failed] == ["none.jpg", "../x"]

    def check_search(number):
        if number % 10:
            return get_hit_names(client.neighbours(NAMES[number], number)) == compute_nearest_names(
                NAMES[number], number
            )
        with pytest.raises(NotFoundError, match="The closest is"):
            client.neighbours(f"{number}.jpg")
        return True

    with ThreadPoolExecutor(16) as executor:
        assert all(executor.map(check_search, range(60)))


def test_search_token_only_searches_its_collection_until_revoked(served, collection):
    populate_collection(served, collection)
    populate_collection(served, f"{collection}-other")
    with served.open_client(collection) as owner:
        created = owner.create_token("shop")
        with served.open_client(collection, token=created.token) as search_client:
            assert get_hit_names(search_client.neighbours("000.jpg")) == compute_nearest_names("000.jpg", 5)
            with (
                served.open_client(f"{collection}-other", token=created.token) as other,
                pytest.raises(ForbiddenError),
            ):
                other.neighbours("000.jpg")
            with httpx.Client(base_url=served.url, trust_env=False) as http:
                responses = {
                    (method, path): http.request(
                        method,
                        path.replace("{collection}", collection),
                        headers={"Authorization": f"Bearer {created.token}"},
                    )
                    for path, methods in http.get("/openapi.json").json()["paths"].items()
                    for method, operation in methods.items()
                    if operation["security"]
                }
            allowed_routes = {
                path.partition("}/")[2]
                for (_, path), response in responses.items()
                if response.status_code != 403
            }
            assert allowed_routes == {"search", "search/region", "neighbours", "neighbours/{name}"}
            owner.revoke_token(created.id)
            with pytest.raises(UnauthorizedError, match="revoked"):
                search_client.neighbours("000.jpg")
        assert [(token_info.label, token_info.revoked) for token_info in owner.tokens()] == [("shop", True)]
    assert not any(
        created.token.encode() in file.read_bytes() for file in served.directory.rglob("*") if file.is_file()
    )
