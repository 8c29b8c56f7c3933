"""Reading distance and similarity ratings as matrices and as lists of pairs."""

import io

import numpy as np
import pandas as pd
import pytest
from scipy.spatial.distance import squareform

from kinspace.core.errors import InputError
from kinspace.core.schemas.imports import RatingOptions
from kinspace.core.serialization import deserialize_model, serialize_model
from kinspace.formats.image_names import NameIndex
from kinspace.formats.judgments.deduplication import EarlierImport, diff_import
from kinspace.formats.judgments.ratings import Ratings, read_ratings

STEMS = ["01", "02", "red-oak", "yew"]
NAMES = [f"{stem}.jpg" for stem in STEMS]
NAMES_OPTION = {"names": "\n".join(NAMES)}
DISTANCES = [1.5, 2.0, 3.0, 4.0, 5.0, 6.5]
MATRIX = squareform(DISTANCES)
FRAME = pd.DataFrame(MATRIX, NAMES, NAMES)
LOWER_TRIANGLE = np.tri(4, k=-1, dtype=bool)
PAIRS = (
    FRAME.where(LOWER_TRIANGLE).stack().dropna().rename_axis(["image1", "image2"]).reset_index(name="rating")
)


def parse_ratings(data, is_similarity=False, names=None, **options):
    data = data.encode() if isinstance(data, str) else data
    names = ("names.txt", names.encode()) if names else None
    return read_ratings("r.csv", data, NameIndex(NAMES), is_similarity, RatingOptions(**options), names)


def save_to_bytes(save, *arguments, **options):
    save(buffer := io.BytesIO(), *arguments, **options)
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("data", "options"),
    [
        (FRAME.to_csv(), {}),
        ("Tree distances\n\n" + FRAME.to_csv(sep=";", decimal=",", index_label="image"), {}),
        (FRAME.to_csv(index_label=False, sep=" "), {}),
        (FRAME.to_csv(index=False), {}),
        (FRAME.to_csv(header=False), {}),
        (FRAME.iloc[::-1].to_csv(), {}),
        (pd.DataFrame(MATRIX, STEMS, STEMS).to_csv(), {}),
        (pd.DataFrame(MATRIX, NAMES, ["X01.jpg", "X02.jpg", "red.oak.jpg", "yew.jpg"]).to_csv(), {}),
        (pd.DataFrame(MATRIX, columns=["X01", "X02", "red.oak", "yew"]).to_csv(index=False), {}),
        (save_to_bytes(FRAME.to_excel, startrow=2, startcol=1), {}),
        (FRAME.to_parquet(), {}),
        (FRAME.where(LOWER_TRIANGLE).to_csv(), {}),
        (FRAME.where(LOWER_TRIANGLE.T).to_csv(na_rep="NA"), {}),
        (FRAME.where(LOWER_TRIANGLE.T).to_csv(index=False), {}),
        (FRAME.where(LOWER_TRIANGLE).iloc[1:, :-1].to_csv(), {}),
        (FRAME.where(LOWER_TRIANGLE, 0).to_csv(), {}),
        ("01.jpg\n02.jpg,1.5\nred-oak.jpg,2,4\nyew.jpg,3,5,6.5\n", {}),
        ("01.jpg 0\n02.jpg 1.5 0\nred-oak.jpg 2 4 0\nyew.jpg 3 5 6.5 0\n", {}),
        ("01.jpg,1.5,2,3\n02.jpg,4,5\nred-oak.jpg,6.5\nyew.jpg\n", {}),
        ("1.5\n2 4\n3 5 6.5\n", NAMES_OPTION),
        ("0\n1.5,0\n2,4,0\n3,5,6.5,0\n", NAMES_OPTION),
        ("1.5,2,3\n4,5\n6.5\n", NAMES_OPTION),
        ("0,1.5,2,3\n0,4,5\n0,6.5\n0\n", NAMES_OPTION),
        (",1.5,2,3\n,,4,5\n,,,6.5\n", NAMES_OPTION),
        (save_to_bytes(np.savetxt, np.triu(MATRIX)), NAMES_OPTION),
        (save_to_bytes(np.save, MATRIX), NAMES_OPTION),
        (save_to_bytes(np.save, DISTANCES), NAMES_OPTION),
        (pd.DataFrame(MATRIX).to_csv(), NAMES_OPTION),
        (pd.DataFrame(MATRIX).to_csv(index=False), NAMES_OPTION),
        (pd.DataFrame(MATRIX, range(1, 5), ["V1", "V2", "V3", "V4"]).to_csv(), NAMES_OPTION),
        (PAIRS.to_csv(), {}),
        (PAIRS.to_csv(index=False, header=False), {}),
        (PAIRS.to_csv(index=False, header=["p", "q", "r"]), {}),
        (PAIRS.to_json(orient="records"), {}),
        (FRAME.stack().to_csv(header=False), {}),
        ("0 1 1.5\n0 2 2\n0 3 3\n1 2 4\n1 3 5\n2 3 6.5\n", NAMES_OPTION),
        (
            PAIRS.assign(task="rate", rt=3).to_csv(index=False, header=list("pqrst")) + ",,,intro,1\n",
            {"columns": {"pair": "p,q", "value": "r"}, "where": {"s": "rate"}},
        ),
    ],
)
def test_all_layouts_give_same_distances(data, options):
    ratings = parse_ratings(data, **options)
    pairs, distances, _ = ratings.average_by_pair()
    assert ratings.names == NAMES
    assert pairs.tolist() == np.argwhere(LOWER_TRIANGLE.T).tolist()
    assert distances.tolist() == DISTANCES
    assert set(ratings.keys) == set(parse_ratings(FRAME.to_csv()).keys)


def test_blank_is_missing_and_asymmetric_entries_are_averaged():
    pairs, distances, counts = parse_ratings(",01,02,yew\n01,0,2,\n02,4,0,0\nyew,,0,0\n").average_by_pair()
    assert (pairs.tolist(), distances.tolist(), counts.tolist()) == ([[0, 1], [1, 2]], [3, 0], [2, 2])


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (",01,02,yew\n01,8,,\n02,6,8,\nyew,1,2,8\n", [2, 7, 6]),
        ("a,b,rating\n01,02,6\n01,yew,1\nyew,01,3\n02,yew,\n", [1, 5]),
        ("a,b,rating\n01,02,0.75\n01,yew,-0.5\n", [0.25, 1.5]),
        ("a,b,rating\n01,02,300\n01,yew,100\n", [0, 200]),
    ],
)
def test_similarities_are_subtracted_from_scale_maximum(data, expected):
    assert parse_ratings(data, is_similarity=True).average_by_pair()[1].tolist() == expected


def test_extended_file_adds_only_new_ratings():
    text = "subject,left,right,rating\nann,01,02,3\nann,02,01,3\n"
    first, extended = parse_ratings(text), parse_ratings(f"{text}bob,01,02,6\nbob,yew,02,1\n")
    diff = diff_import(extended, [EarlierImport(first, first.counts)])
    assert (diff.added_count, diff.superseded) == (2, [0])
    joined = deserialize_model(
        Ratings, serialize_model(Ratings.concatenate([first, extended.replace_counts([0, 0, 1, 0])]))
    )
    assert [part.tolist() for part in joined.average_by_pair()] == [[[0, 1]], [4], [3]]
    with pytest.raises(InputError, match="cannot be mixed"):
        Ratings.concatenate([first, parse_ratings(text, is_similarity=True)])


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (
            FRAME.to_csv(),
            {"is_similarity": True},
            "line 2: .* look like distances. Give the file as --distances",
        ),
        ((7 - FRAME).to_csv(), {}, "line 2: .* look like similarities"),
        ("a,b,distance\n01,02,1\n", {"is_similarity": True}, "line 1: .* holds distances"),
        ("a,b,rating\n01,02,1\n01,yew,-1\n", {}, "line 3: the distance -1 is negative"),
        ("a,b,rating\n01,02,1\n01,yews,1\n", {}, 'line 3: no image is named "yews"'),
        ("a,b,rating\n01,02,\n", {}, "no rating"),
        (FRAME.to_csv().replace("\nyew", "\n02"), {}, 'line 5: "02.jpg" is repeated'),
        (
            FRAME.to_csv().replace("4.0", "four", 1),
            {},
            'line 3: "four" in column "red-oak.jpg" is not a number',
        ),
        (FRAME.to_csv(header=False).replace("02.jpg", "03.jpg"), {}, 'line 2: no image is named "03.jpg"'),
        (save_to_bytes(np.savetxt, MATRIX), {}, "--names FILE"),
        (
            save_to_bytes(np.savetxt, MATRIX),
            {"names": "01\n02\nyew\n"},
            "neither a square nor a triangle for 3 names",
        ),
        (
            save_to_bytes(np.savetxt, MATRIX),
            {"names": "01\n02\nyew\n01\n"},
            "names.txt, line 4: .* is repeated",
        ),
        ("", {}, "empty"),
    ],
)
def test_invalid_file_error_names_cause(data, options, message):
    with pytest.raises(InputError, match=message):
        parse_ratings(data, **options)
