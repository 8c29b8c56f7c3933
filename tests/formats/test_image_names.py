"""Resolving the names in a table to the images of a collection."""

import pytest

from kinspace.core.errors import InputError
from kinspace.formats.image_names import NameIndex

NAME_INDEX = NameIndex(
    [
        *(
            "a.jpg",
            "b.jpg",
            "b.png",
            "Case.jpg",
            "case.jpg",
            "caf\xe9 1.jpg",
            "007.jpg",
            "=sum.jpg",
            "rock.2",
        ),
        *("cats/1.jpg", "dogs/1.jpg", "cats/tom.jpg", "dogs/big/rex.jpg", "granite_07.jpg", "granite_17.jpg"),
    ]
)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("cafe\u0301 1.jpg", "caf\xe9 1.jpg"),
        ("caf\xe9\xa01.jpg", "caf\xe9 1.jpg"),
        (".\\cats\\1.jpg", "cats/1.jpg"),
        ("./a.jpg", "a.jpg"),
        ("A.JPG", "a.jpg"),
        ("007", "007.jpg"),
        ("Case", "Case.jpg"),
        ("DOGS/1", "dogs/1.jpg"),
        ("tom", "cats/tom.jpg"),
        ("big/rex.jpg", "dogs/big/rex.jpg"),
        ("C:\\study\\cats\\1.jpg", "cats/1.jpg"),
        ("https://example.org/set/caf%C3%A9%201.jpg?size=2", "caf\xe9 1.jpg"),
        ("'=sum.jpg", "=sum.jpg"),
    ],
)
def test_inexact_name_resolves_when_unique(text, expected):
    assert NAME_INDEX.resolve(text) == expected


@pytest.mark.parametrize(
    "text",
    ["a.png", "dogs/tom.jpg", "birds/1.jpg", "cats/a.jpg", "/x/cats/a.jpg", "7", "om.jpg", "rock", "."],
)
def test_name_never_resolves_to_different_image(text):
    with pytest.raises(InputError, match="no image is named"):
        NAME_INDEX.resolve(text)


@pytest.mark.parametrize(
    ("text", "candidates"),
    [
        ("b", '"b.jpg", "b.png"'),
        ("1.jpg", '"cats/1.jpg", "dogs/1.jpg"'),
        ("CASE.jpg", '"Case.jpg", "case.jpg"'),
    ],
)
def test_ambiguous_name_error_lists_candidates(text, candidates):
    with pytest.raises(InputError, match=candidates):
        NAME_INDEX.resolve(text)


@pytest.mark.parametrize("other_count", [0, 20_000])
def test_unknown_name_error_suggests_closest(other_count):
    names = ["granite_07.jpg", "granite_17.jpg", *(f"{number:x}.jpg" for number in range(other_count))]
    with pytest.raises(InputError) as error:
        NameIndex(names).resolve("granite_7")
    assert str(error.value) == 'no image is named "granite_7". The closest is "granite_07.jpg".'
