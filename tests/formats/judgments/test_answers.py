"""Reading answer files in every supported layout, and the errors for invalid ones."""

import io
import json
import re

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kinspace.core import limits
from kinspace.core.errors import InputError, LimitError
from kinspace.core.schemas.imports import AnswerOptions
from kinspace.core.serialization import deserialize_model, serialize_model
from kinspace.formats.image_names import NameIndex
from kinspace.formats.judgments.answers import read_answers
from kinspace.formats.judgments.types import Answers, CatchResult, screen_respondents

STEMS = ["ash", "birch", "cedar", "dill", "elm"]
IMAGES = NameIndex([*(f"{word}.jpg" for word in STEMS), "red oak, old.jpg", "007.jpg", "NA.jpg"])
NAMES_TEXT = "\n".join(STEMS)
CANONICAL_CSV = "anchor,near,far\nash,birch,cedar\ndill,elm,ash\n"
ORDER_OPTION = {"order": "anchor-near-far"}


def parse_answers(data, names=None, **options):
    data = data.encode() if isinstance(data, str) else data
    names = ("names.txt", names.encode()) if names else None
    return read_answers("a.csv", data, IMAGES, AnswerOptions(**options), names)


def format_triplets(answers):
    """Return the sorted triplets of `answers`, each as the first letters of its three image names."""
    return sorted("".join(answers.names[item][0] for item in row) for row in answers.to_triplets().rows)


def encode_npy(rows, dtype):
    np.save(buffer := io.BytesIO(), np.array(rows, dtype))
    return buffer.getvalue()


def encode_xlsx(text):
    pd.read_csv(io.StringIO(text)).to_excel(buffer := io.BytesIO(), index=False)
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("data", "options"),
    [
        ("Far;Anchor;Near\nash;dill;elm\ncedar;ash;birch\n", {}),
        ("Study 2\n\n,anchor,near,far\n0,ash,birch,cedar\n1,dill,elm,ash\n", {}),
        (encode_xlsx(CANONICAL_CSV), {}),
        (pd.read_csv(io.StringIO(CANONICAL_CSV)).to_parquet(), {}),
        ("ash,birch,cedar\ndill,elm,ash\n", ORDER_OPTION),
        ("x,y,z\nash,birch,cedar\ndill,elm,ash\n", ORDER_OPTION),
        (",0,1,2\n0,ash,birch,cedar\n1,dill,elm,ash\n", ORDER_OPTION),
        (
            "images/ash.jpg; images/birch.jpg; images/cedar.jpg\nimages/dill.jpg; images/elm.jpg; images/ash.jpg\n",
            {},
        ),
        ("0 1 2\n3 4 0\n", ORDER_OPTION | {"names": NAMES_TEXT}),
        ("1,2,3\n4,5,1\n", ORDER_OPTION | {"names": f"name\n{NAMES_TEXT}"}),
        ("0,1,2\n3,4,0\n", ORDER_OPTION | {"names": pd.Series(STEMS).to_csv()}),
        ("0.0e+00 1.0e+00 2.0e+00\n3.0e+00 4.0e+00 0.0e+00\n", ORDER_OPTION | {"names": NAMES_TEXT}),
        (encode_npy([[0, 1, 2], [3, 4, 0]], np.uint32), ORDER_OPTION | {"names": NAMES_TEXT}),
        (
            encode_npy([[0, 1, 2, 1], [3, 0, 4, -1]], int),
            ORDER_OPTION | {"names": NAMES_TEXT, "columns": {"holds": "4"}},
        ),
        ("0,1,2,True\n3,0,4,False\n", ORDER_OPTION | {"names": NAMES_TEXT, "columns": {"holds": "4"}}),
        ("probe,right,left,choice\nash,birch,cedar,right\ndill,ash,elm,Left\n", {}),
        ("probe,left,right,choice\nash,cedar,birch,birch.jpg\ndill,elm,ash,elm\n", {}),
        ("probe,left,right,choice\nash,cedar,birch,1\ndill,elm,ash,0\n", {"choice": "from-0"}),
        ("probe;left;right;choice\nash;cedar;birch;2,0\ndill;elm;ash;1,0\n", {"choice": "from-1"}),
        ("probe,option_a,option_b,choice\nash,cedar,birch,B\ndill,elm,ash,A\n", {}),
        ("head,left,right,winner\n0,2,1,1\n3,4,0,4\n", {"names": NAMES_TEXT}),
        (
            "head,left,right,winner,loser,head_filename,left_filename,right_filename,winner_filename,winner_html\n"
            "9,8,7,7,8,ash.jpg,cedar.jpg,birch.jpg,birch.jpg,<img>\n6,5,9,5,9,dill.jpg,elm.jpg,ash.jpg,elm.jpg,<img>\n",
            {},
        ),
        (
            "id,left_vote,right_vote,votes,ref_path,left_path,right_path,split\n"
            "4,0,1,7,ref/ash.jpg,x/cedar.jpg,x/birch.jpg,train\n5,1,0,6,ref/dill.jpg,x/elm.jpg,x/ash.jpg,train\n"
            "6,1,0,6,ref/gone.jpg,x/elm.jpg,x/ash.jpg,test\n",
            {"where": {"split": "train"}},
        ),
        ("anchor,ranking\nash,birch|cedar\ndill,\"['elm', 'ash']\"\n", {}),
        ("anchor,left,right,left_rank,right_rank\nash,cedar,birch,7,3\ndill,elm,ash,1,\n", {}),
    ],
)
def test_all_layouts_give_same_triplets_and_keys(data, options):
    answers = parse_answers(data, **options)
    assert format_triplets(answers) == ["abc", "dea"]
    assert sorted(answers.keys) == sorted(parse_answers(CANONICAL_CSV).keys)


def test_answer_key_matches_stored_value():
    assert parse_answers("respondent,answer_id,anchor,near,far\nann,7,ash,birch,cedar\n").keys.tolist() == [
        9798360629136090357
    ]


@pytest.mark.parametrize(
    ("data", "options"),
    [
        ("ash,birch,cedar\n", {"order": "odd-last"}),
        ("cedar,birch,ash\n", {"order": "odd-first"}),
        ("image1\timage2\timage3\tchoice\tRT\n1\t3\t2\t2\t900\n", {"names": NAMES_TEXT, "first_index": 1}),
        ("image1,image2,image3,odd\ncedar,ash,birch,cedar\n", {}),
        ("image1,image2,odd\nash,birch,cedar\n", {}),
        ("shown,chosen\nash|cedar|birch,birch|ash\n", {}),
    ],
)
def test_odd_one_out_gives_two_triplets(data, options):
    answers = parse_answers(data, **options)
    assert format_triplets(answers) == ["abc", "bac"]
    assert answers.keys == parse_answers("ash,birch,cedar\n", order="odd-last").keys


@pytest.mark.parametrize(
    ("data", "options", "expected"),
    [
        ("ash,birch,cedar\n", {"order": "central-first"}, "bac cab"),
        ("probe,shown,chosen\nash,birch|cedar|dill|elm,elm|birch\n", {}, "abc abd aec aed"),
        ("probe,option1,option2,option3,chosen\nash,birch,,dill,3\n", {"choice": "from-1"}, "adb"),
        ("probe,rank1,rank2,rank3\nash,dill,birch,cedar\n", {}, "abc adb adc"),
        ("probe,shown,ranking\nash,birch|cedar|dill|elm,elm|dill\n", {}, "adb adc aeb aec aed"),
        ("probe,shown,ranks\nash,birch|cedar|dill,\n", {"columns": {"chosen": "ranks"}}, ""),
        (
            "probe,item1,item2,item3,item1_rank,item2_rank,item3_rank\nash,birch,cedar,dill,1,1,3\n",
            {},
            "abd acd",
        ),
        ("probe,left,right,choice\nash,birch,dill,\nash,birch,dill,skip\nash,birch,dill,tie\n", {}, ""),
        ("image1,image2,image3,odd\nash,birch,dill,NULL\n", {}, ""),
        ('anchor,near,far\n007,NA,"red oak, old"\n', {}, "0Nr"),
        ("0,1,2\n", ORDER_OPTION | {"names": "red oak, old.jpg\n007\nNA\n"}, "r0N"),
    ],
)
def test_screens_rankings_ties_and_skips_give_expected_triplets(data, options, expected):
    answers = parse_answers(data, **options)
    assert format_triplets(answers) == expected.split()
    assert answers.count_triplets() == len(expected.split())
    assert len(answers) == max(1, data.count("\n") - 1)


def test_vote_columns_become_weighted_answers_to_one_question():
    answers = parse_answers(
        "anchor,left,right,left_votes,right_votes\nash,birch,dill,3,1\nash,elm,dill,0,0\nash,dill,birch,0,2\n"
    )
    triplets, questions = answers.to_triplets(), answers.compute_question_indices()
    assert (triplets.weights.tolist(), triplets.answer.tolist()) == ([3, 1, 2], [0, 1, 3])
    assert questions[0] == questions[1] == questions[3] != questions[2]
    assert answers.keys[0] == answers.keys[3] != answers.keys[1]
    assert format_triplets(answers.replace_counts([0, 1, 0, 0])) == ["adb"]


def test_mturk_export_with_short_rows_urls_and_multiple_screens_is_read():
    screens = ",".join(f"Input.p{n},Input.o{n}_a,Input.o{n}_b,Answer.pick{n}" for n in (1, 10))
    cells = "https://x.org/s/ash.jpg?v=1,birch,cedar,left,dill,ash,elm,right"
    data = f"HITId,AssignmentId,WorkerId,AssignmentStatus,{screens},Approve,Reject\n"
    data += f"h,a1,W1,Approved,{cells}\nh,a2,W2,Rejected,{cells}\n"
    columns = {"anchor": "Input.p{n}", "shown": "Input.o{n}_*", "chosen": "Answer.pick{n}"}
    answers = parse_answers(data, columns=columns, where={"AssignmentStatus": "Submitted,Approved"})
    assert (format_triplets(answers), answers.respondents) == (["abc", "dea"], ["W1"])


TRIALS = [
    {"trial_type": "instructions", "subject": 7, "stimulus": "<p>Hello, you</p>"},
    *(
        {
            "trial_type": "pick",
            "subject": 7,
            "stimulus": f"img/{probe}.jpg",
            "choices": [f'<img width="9" src="img/{name}.jpg">' for name in options],
            "response": {"Q0": response},
        }
        for probe, *options, response in [
            ("ash", "cedar", "birch", 1),
            ("dill", "elm", "ash", 0),
            ("ash", "elm", "dill", None),
        ]
    ),
]


@pytest.mark.parametrize(
    "data",
    [
        json.dumps(TRIALS, indent=1),
        json.dumps({"trials": TRIALS}),
        f"{json.dumps(TRIALS[:2])}\n{json.dumps(TRIALS[2:])}\n",
        pd.DataFrame(TRIALS)
        .map(lambda cell: json.dumps(cell) if isinstance(cell, list | dict) else cell)
        .to_csv(index=False),
    ],
)
def test_jspsych_export_is_read_with_where_filter(data):
    options = {"columns": {"anchor": "stimulus", "chosen": "response.Q0"}, "choice": "from-0"}
    answers = parse_answers(data, where={"trial_type": "pick"}, **options)
    assert (format_triplets(answers), len(answers), answers.respondents) == (["abc", "dea"], 3, ["7"])
    with pytest.raises(InputError, match=r"a\.csv, (row 1|line 2): .*--where"):
        parse_answers(data, **options)


def test_screening_reports_respondents_who_fail_catch_trials():
    answers = parse_answers(
        "worker,probe,left,right,choice,expected\n"
        "ann,ash,ash,elm,ash,\nann,ash,birch,elm,birch,birch\nann,ash,birch,cedar,birch,\n"
        "bob,ash,ash,elm,elm,\nbob,ash,birch,elm,birch,birch\nbob,ash,birch,elm,,birch\nbob,dill,elm,ash,elm,\n"
        "cy,elm,ash,dill,ash,\n,ash,ash,elm,elm,\n"
    )
    assert answers.catch.tolist() == [1, 1, 0, 2, 1, 2, 0, 0, 2]
    mask, causes = screen_respondents(answers, 0.75)
    assert causes == {"bob": "Passed 1 of 3 catch trials, less than the 75% required."}
    assert format_triplets(answers.select_rows(mask)) == ["abc", "ead"]
    assert screen_respondents(answers, 1 / 3)[0].all()


def test_catch_column_holds_result_or_marks_duplicate_images():
    answers = parse_answers(
        "image1,image2,image3,odd,catch\nash,ash,elm,elm,1\nash,ash,elm,ash,1\nash,dill,elm,ash,passed\n"
    )
    assert answers.catch.tolist() == [CatchResult.PASSED, CatchResult.FAILED, CatchResult.PASSED]


def test_concatenated_answers_round_trip_through_serialization():
    parts = [
        parse_answers(CANONICAL_CSV),
        parse_answers("subject,image1,image2,odd\nzed,elm,007,birch\n"),
        parse_answers(CANONICAL_CSV).select_rows(np.zeros(2, bool)),
    ]
    joined = deserialize_model(Answers, serialize_model(Answers.concatenate(parts)))
    assert format_triplets(joined) == ["0eb", "abc", "dea", "e0b"]
    assert (joined.respondent.tolist(), joined.respondents) == ([-1, -1, 0], ["zed"])
    assert (format_triplets(parts[2]), parts[2].compute_question_indices().tolist()) == ([], [])


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (
            f"{CANONICAL_CSV}ash,brich,elm\n",
            {},
            'line 4: no image is named "brich". The closest is "birch.jpg"',
        ),
        ("ash,brich,elm\nash,birch,elm\n", ORDER_OPTION, 'line 1: no image is named "brich"'),
        (
            "probe,shown,chosen\nash,x/gone.jpg|x/elm.jpg|x/dill.jpg,elm\n",
            {},
            'line 2: no image is named "x/gone',
        ),
        (f"{CANONICAL_CSV}ash,ash,elm\n", {}, 'line 4: the answer repeats "ash.jpg"'),
        ("worker,anchor,near,far\nann,ash,elm,elm\n", {}, 'line 2: the answer repeats "elm.jpg"'),
        (f"{CANONICAL_CSV}ash,,elm\n", {}, "line 4: a screen needs at least 2 options"),
        ("head,left,right,winner\nash,birch,elm,dill\n", {}, 'line 2: "dill.jpg" was not shown'),
        ("ash,birch,elm\n", {}, "line 1: three columns of images can mean several things. Give --order"),
        (
            "0,1,2\n",
            ORDER_OPTION | {"names": "2,ash\n0,birch\n1,elm\n"},
            "names.txt, line 1: .* not in order",
        ),
        ("0,1,2\n", ORDER_OPTION, "--names FILE"),
        ("1,2,3\n", ORDER_OPTION | {"names": NAMES_TEXT}, "--first-index"),
        ("0,1,2\n0,1,5\n", ORDER_OPTION | {"names": NAMES_TEXT}, 'line 2: "5" is not among the numbers'),
        ("0,1,2\n", ORDER_OPTION | {"names": f"My trees\n{NAMES_TEXT}"}, "names.txt, line 1: no image"),
        (
            "probe,left,right,choice\nash,birch,elm,1\n",
            {},
            "line 2: .* may be an image or a position. Give --choice",
        ),
        ("probe,left,right,choice\nash,birch,elm,2\n", {"choice": "from-0"}, "not a position from 0 to 1"),
        ("shown,chosen\nash|birch|elm,ash\n", {}, "--column odd=HEADING"),
        ("probe,left,right,choice,response\nash,birch,elm,elm,elm\n", {}, "--column chosen=HEADING"),
        ("probe,left,right,left_votes,right_votes\nash,birch,elm,-1,2\n", {}, "line 2: .* is negative"),
        ("anchor,near,far,catch\nash,birch,elm,yes\n", {}, "line 2: .*--column expected=HEADING"),
        (CANONICAL_CSV, {"order": "odd-last"}, "contradict --order"),
        (CANONICAL_CSV, {"columns": {"who": "far"}}, 'no role "who"'),
        (CANONICAL_CSV, {"columns": {"id": "trial"}}, 'no column is headed "trial"'),
        (
            CANONICAL_CSV,
            {"where": {"far": "elm"}},
            'no row passes --where far=elm. The column holds "cedar", "ash"',
        ),
        (encode_npy([[0, 1, 2]], object), ORDER_OPTION, "holds Python objects"),
        ('[{"anchor": "ash",\n', {}, "truncated or damaged"),
    ],
)
def test_invalid_file_error_names_cause(data, options, message):
    with pytest.raises(InputError, match=re.compile(message)):
        parse_answers(data, **options)


def test_option_and_triplet_limits_are_enforced(monkeypatch):
    with pytest.raises(LimitError, match=r"line 2: .* 100 images"):
        parse_answers(f"probe,shown,chosen\nash,{'|'.join(['elm'] * 101)},elm\n")
    monkeypatch.setattr(limits, "MAX_TRIPLETS", 1)
    with pytest.raises(LimitError, match="2 triplets"):
        parse_answers(CANONICAL_CSV)


HEADINGS = "anchor near far left right choice shown odd central ranking left_votes right_votes worker catch expected count x"
CELLS = [*STEMS, "", "0", "1", "2", "-1", "left", "true", "ash|elm", "[]", "[1]", "ash|birch|dill"]


@settings(max_examples=150, deadline=None, derandomize=True)
@given(
    st.sampled_from(["anchor near far", "anchor left right choice", "shown odd", "anchor shown ranking", ""]),
    st.lists(st.sampled_from(HEADINGS.split()), max_size=3),
    st.sampled_from([None, "item", "from-0"]),
    st.data(),
)
def test_arbitrary_table_raises_or_gives_triplets_of_distinct_images(
    base_headings, extra_headings, choice, data
):
    header = base_headings.split() + extra_headings
    row = st.lists(st.sampled_from(CELLS), min_size=len(header), max_size=len(header))
    text = "\n".join(map(",".join, [header, *data.draw(st.lists(row, min_size=1, max_size=2))]))
    try:
        answers = parse_answers(text, choice=choice)
    except InputError as error:
        assert str(error).startswith("a.csv")
    else:
        assert all(len(set(row)) == 3 for row in answers.to_triplets().rows.tolist())
