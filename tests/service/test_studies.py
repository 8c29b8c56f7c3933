"""Studies, through the routes that the respondents' page calls."""

from contextlib import contextmanager

import httpx
import numpy as np
import pandas as pd
import pytest
from support.sites import extract_matrix, wait_until

from kinspace.core.schemas.studies import CHOSEN_COUNT_BY_LAYOUT
from kinspace.db.tables import Study


@pytest.fixture(params=["served", pytest.param("cluster", marks=pytest.mark.servers)])
def server(request):
    return request.getfixturevalue(request.param)


@contextmanager
def open_respondent_client(deployment, link):
    params = {"study": link.partition("=")[2]}
    with httpx.Client(
        base_url=deployment.variables["KINSPACE_URL"], params=params, trust_env=False, timeout=60
    ) as http:
        yield http


def complete_session(http, respondent, choose_options):
    """Answer every screen of `respondent` with `choose_options(turn)`, and return the final turn."""
    turn = http.post("/v1/study/turn", json={"respondent": respondent}).json()
    while turn["options"]:
        reply = {
            "respondent": respondent,
            "number": turn["number"],
            "chosen": choose_options(turn),
            "milliseconds": 900,
        }
        turn = http.post("/v1/study/answers", json=reply).raise_for_status().json()
    return turn


def make_chooser(deployment, study, pebbles):
    """Return a function that answers a turn of `study` from the true positions in `pebbles`."""
    with deployment.open_context() as context, context.database.begin_read() as session:
        true_positions = extract_matrix(
            pebbles.truth, session.get_one(Study, study.id).images, pebbles.dimensions
        )

    def choose_options(turn):
        shown = true_positions[turn["options"]]
        if turn["probe"] is None:
            odd_index = np.linalg.norm(shown[[1, 0, 0]] - shown[[2, 2, 1]], axis=1).argmin()
            return [index for index in range(3) if index != odd_index]
        return np.argsort(np.linalg.norm(shown - true_positions[turn["probe"]], axis=1))[
            : CHOSEN_COUNT_BY_LAYOUT[study.settings.layout]
        ].tolist()

    return choose_options


def test_answers_are_stored_once_trained_on_and_exported(server, collection, pebbles, tmp_path):
    with server.open_client(collection) as client:
        client.add(pebbles.files[:40])
        redirect = "https://example.org/done?who={respondent}&cc={code}"
        study = client.ask(
            "Which?", layout="4-of-12", screens=30, images=20, code="C 1", redirect=redirect, random_share=0.3
        )
        choose_options = make_chooser(server, study, pebbles)
        with open_respondent_client(server, study.link) as http:
            first, repeated = (
                http.post("/v1/study/turn", json={"respondent": "ann"}).json() for _ in range(2)
            )
            reply = {"respondent": "ann", "number": 0, "chosen": choose_options(first), "milliseconds": 5}
            for invalid_fields, status in (
                ({"chosen": [1, 1, 2, 3]}, 422),
                ({"chosen": []}, 422),
                ({"number": 1}, 409),
            ):
                assert http.post("/v1/study/answers", json=reply | invalid_fields).status_code == status
            first_response, second_response = (
                http.post("/v1/study/answers", json=reply).json() for _ in range(2)
            )
            assert first == repeated and first_response == second_response and first_response["number"] == 1
            assert (
                complete_session(http, "ann", choose_options)["redirect"]
                == "https://example.org/done?who=ann&cc=C%201"
            )
            wait_until(lambda: client.studies()[0].accuracy)
            complete_session(http, "bob", choose_options)
            complete_session(
                http,
                "-careless",
                lambda turn: [index for index in range(12) if turn["options"][index] != turn["probe"]][:4],
            )
        client.export_answers(study.id, tmp_path / "answers.csv")
        table = pd.read_csv(tmp_path / "answers.csv")
        assert (len(table), client.studies()[0].answers, table.anchor.nunique() <= 20) == (90, 90, True)
        assert table.catch.value_counts().to_dict() == {"passed": 6, "failed": 3}
        wait_until(lambda: (client.studies()[0].accuracy or 0) > 0.7 and client.status().anchors == 20)
        imported = client.import_answers(tmp_path / "answers.csv")
        assert [person.respondent.lstrip("'") for person in imported.excluded] == ["-careless"]
        assert client.import_answers(tmp_path / "answers.csv").added == 0
        client.export_answers(study.id, tmp_path / "answers.xlsx")
        assert (
            pd.read_excel(tmp_path / "answers.xlsx", engine="openpyxl").anchor.tolist()
            == table.anchor.tolist()
        )


def test_two_of_three_layout_limits_skips_and_trains(served, collection, pebbles):
    with served.open_client(collection) as client:
        client.add(pebbles.few_files)
        study = client.ask("Which?", screens=150, skip_share=0.02, catch_share=0, random_share=1)
        choose_options, remaining_skips = make_chooser(served, study, pebbles), []
        with open_respondent_client(served, study.link) as http:
            complete_session(
                http,
                "ann",
                lambda turn: (
                    remaining_skips.append(turn["skips"]) or ([] if turn["skips"] else choose_options(turn))
                ),
            )
        assert remaining_skips[:5] == [3, 2, 1, 0, 0]
        recipe = 'folds = 3\nfeatures = [{kind = "colour"}]\nembedding = {methods = "tste", penalties = 0.5, offsets = 0.5}'
        assert client.train(recipe, dimensions=3).model.held_out.answer_accuracy > 0.55


def test_link_grants_access_only_to_its_study_until_revoked(served, collection, pebbles):
    with served.open_client(collection) as client:
        client.add(pebbles.few_files)
        study = client.ask("Which?", images=13)
        with open_respondent_client(served, study.link) as http:
            assert http.get("/v1/study/images/12").headers["content-type"] == "image/jpeg"
            assert http.get("/v1/study/images/13").status_code == 404
            assert study.settings.code not in http.get("/v1/study").text
            bearer = {"Authorization": f"Bearer {http.params['study']}"}
            for path in ("status", "studies", "images/pebble_000.jpg"):
                assert http.get(f"/v1/collections/{collection}/{path}", headers=bearer).status_code == 401
            assert "revoked" in served.run_cli("studies", "--revoke", study.id, "-c", collection).stdout
            assert [http.get(path).status_code for path in ("/v1/study", "/v1/study/images/0")] == [404, 404]


def test_session_cookie_is_accepted_only_from_same_origin(served):
    with httpx.Client(base_url=served.url, trust_env=False) as http:
        assert http.post("/v1/session").status_code == 401
        cookie = http.post("/v1/session", headers={"Authorization": f"Bearer {served.token}"}).headers[
            "set-cookie"
        ]
        assert "SameSite=strict" in cookie and "HttpOnly" in cookie and served.token not in cookie
        assert http.get("/v1/collections", headers={"Origin": served.url}).is_success
        for foreign_headers in ({"Origin": "http://127.0.0.1:1"}, {"Sec-Fetch-Site": "same-site"}):
            assert http.get("/v1/collections", headers=foreign_headers).status_code == 403


def test_respondent_answers_by_keyboard_on_phone_viewport(served, browser, collection, pebbles, tmp_path):
    question, consent = "<b>Which</b> are alike?", "<i>Consent</i>"
    with served.open_client(collection) as client:
        client.add(pebbles.few_files)
        study = client.ask(question, layout="1-of-12", screens=3, consent=consent)
        page = browser.new_page(viewport={"width": 375, "height": 667})
        page.goto(f"{served.url}{study.link}&PROLIFIC_PID=p7")
        page.get_by_text(consent).wait_for()
        assert page.inner_text("h1") == question
        page.get_by_role("button", name="I agree").press("Enter")
        for number in (1, 2, 3):
            if number == 3:
                page.get_by_text("Screen 3 of 3").wait_for()
                page.reload()
            page.get_by_text(f"Screen {number} of 3").wait_for()
            assert page.evaluate("document.documentElement.scrollWidth") <= 375
            for key in ("ArrowDown", "ArrowRight", "Space", "Enter"):
                page.keyboard.press(key)
        page.get_by_text(study.settings.code).wait_for()
        client.export_answers(study.id, tmp_path / "answers.csv")
    table = pd.read_csv(tmp_path / "answers.csv")
    assert list(table.respondent) == ["p7"] * 3 and list(table.chosen1) == list(table.option6)
    assert (table.milliseconds > 0).all()


def test_rate_limit_applies_per_respondent(served, collection, pebbles):
    with served.open_client(collection) as client:
        client.add(pebbles.few_files)
        study = client.ask("Which?")
    with open_respondent_client(served, study.link) as http:
        responses = [http.post("/v1/study/turn", json={"respondent": "script"}) for _ in range(301)]
        assert [response.status_code for response in responses] == [200] * 300 + [429]
        assert responses[-1].headers["Retry-After"] == "60"
        assert http.post("/v1/study/turn", json={"respondent": "person"}).status_code == 200
        assert http.post("/v1/study/turn", json={"respondent": "x" * 20_000}).status_code == 413
