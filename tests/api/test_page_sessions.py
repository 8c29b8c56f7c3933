"""Server-side sessions of the page. Each `start_api` call simulates another API process on one database."""

from contextlib import ExitStack, closing

import httpx
import pytest
from fastapi.testclient import TestClient
from playwright.sync_api import expect
from sqlalchemy import delete, func, select, update

from kinspace.api.server import create_server_app
from kinspace.core.settings import Settings
from kinspace.db.tables import PageSession
from kinspace.scheduler.runtime import create_runtime
from kinspace.service.context import open_context

TOKEN = "first-token"


@pytest.fixture(params=["embedded", pytest.param("cluster", marks=pytest.mark.servers)])
def start_api(request, tmp_path):
    options = {"home": tmp_path}
    if request.param == "cluster":
        variables = request.getfixturevalue("cluster").secrets
        options = {name.removeprefix("KINSPACE_").lower(): value for name, value in variables.items()}
    with ExitStack() as stack:

        def create_api(token=TOKEN):
            context = stack.enter_context(
                closing(open_context(Settings(**options | {"token": token}), create_runtime))
            )
            return TestClient(create_server_app(context))

        execute_statement(create_api(), delete(PageSession))
        yield create_api


def execute_statement(api, statement):
    with api.app.state.context.database.begin_write() as session:
        session.execute(statement)


def count_sessions(api):
    with api.app.state.context.database.begin_read() as session:
        return session.scalar(select(func.count()).select_from(PageSession))


def sign_in(api):
    cookie = api.post("/v1/session", headers={"Authorization": f"Bearer {TOKEN}"}).cookies["kinspace"]
    api.cookies.clear()
    return {"Cookie": f"kinspace={cookie}"}


def get_status_code(api, headers):
    return api.get("/v1/collections", headers=headers).status_code


def test_sign_out_ends_only_that_session_in_every_process(start_api):
    first_api, second_api = start_api(), start_api()
    cookie, other_cookie = sign_in(first_api), sign_in(first_api)
    assert (get_status_code(first_api, cookie), get_status_code(second_api, cookie)) == (200, 200)
    assert second_api.delete("/v1/session", headers=cookie).status_code == 204
    assert (get_status_code(first_api, cookie), get_status_code(second_api, cookie)) == (401, 401)
    assert get_status_code(first_api, other_cookie) == 200


def test_expired_sessions_are_rejected_and_deleted(start_api):
    api = start_api()
    cookie = sign_in(api)
    execute_statement(api, update(PageSession).values(expires=PageSession.expires - 11.9 * 3600))
    assert get_status_code(api, cookie) == 200
    execute_statement(api, update(PageSession).values(expires=PageSession.expires - 0.2 * 3600))
    assert (get_status_code(api, cookie), count_sessions(api)) == (401, 0)

    sign_in(api)
    execute_statement(api, update(PageSession).values(expires=0))
    sign_in(api)
    assert count_sessions(api) == 1


def test_changing_the_token_ends_all_sessions(start_api):
    assert get_status_code(start_api("second-token"), sign_in(start_api())) == 401


def test_cookie_cannot_manage_tokens_or_renew_itself(start_api):
    api = start_api()
    cookie, tokens = sign_in(api), "/v1/collections/default/tokens"
    routes = [("POST", tokens), ("GET", tokens), ("DELETE", f"{tokens}/1"), ("POST", "/v1/session")]
    assert [api.request(*route, headers=cookie).status_code for route in routes] == [403] * 4


def test_cookie_is_rejected_from_another_origin(start_api):
    api = start_api()
    assert get_status_code(api, sign_in(api) | {"Origin": "http://testserver:81"}) == 403


def test_browser_returns_to_sign_in_after_sign_out_and_expiry(browser, served):
    with browser.new_context() as browser_context:
        page = browser_context.new_page()
        sign_out_button = page.get_by_role("button", name="Sign out")

        def submit_token():
            page.get_by_label("Token").fill(served.token)
            page.get_by_role("button", name="Sign in").click()
            expect(sign_out_button).to_be_visible(timeout=60_000)

        page.goto(served.url)
        submit_token()
        cookies = {cookie["name"]: cookie["value"] for cookie in browser_context.cookies()}
        with httpx.Client(base_url=served.url, cookies=cookies, trust_env=False, timeout=60) as http:
            assert http.get("/v1/collections").status_code == 200
            sign_out_button.click()
            expect(page.get_by_label("Token")).to_be_visible(timeout=60_000)
            assert http.get("/v1/collections").status_code == 401

        submit_token()
        with served.open_context() as context, context.database.begin_write() as session:
            session.execute(update(PageSession).values(expires=0))
        expect(page.get_by_label("Token")).to_be_visible(timeout=60_000)
