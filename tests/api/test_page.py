"""The owner's page, in Chromium."""

import re
import struct

import httpx
import pytest
from playwright.sync_api import expect
from support.sites import get_positions, make_noise_image, write_csv, write_files

MARKUP = "<img src=x onerror=alert(1)>"
TIMEOUT_MILLISECONDS = 60_000

expect.set_options(timeout=TIMEOUT_MILLISECONDS)


@pytest.fixture
def page(browser, served, collection):
    """A signed-in page that shows the overview of an empty collection."""
    with browser.new_context() as context:
        context.set_default_timeout(TIMEOUT_MILLISECONDS)
        page, errors = context.new_page(), []
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda line: "Content Security Policy" in line.text and errors.append(line.text))
        page.goto(f"{served.url}/#/{collection}/overview")
        page.get_by_label("Token").fill(served.token)
        click_button(page, "Sign in")
        expect(page.get_by_text("No model yet")).to_be_visible()
        yield page
    assert errors == []


@pytest.fixture
def owner(served, collection):
    with served.open_client(collection) as client:
        yield client


@pytest.fixture
def http(served, collection):
    url, headers = f"{served.url}/v1/collections/{collection}", {"Authorization": f"Bearer {served.token}"}
    with httpx.Client(base_url=url, headers=headers, trust_env=False, timeout=60) as http:
        yield http


def click_button(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def open_view(page, view):
    page.get_by_role("link", name=view, exact=True).click()


def write_coordinates(pebbles, tmp_path, count):
    return write_csv(tmp_path / "coords.csv", pebbles.few_rows[: count + 1])


def test_upload_train_and_search_from_empty_collection(page, pebbles, tmp_path):
    page.get_by_label("Drop images here").set_input_files(pebbles.files[:16])
    expect(page.get_by_text("Added 16 images.")).to_be_visible()
    page.get_by_label("Drop a table here").set_input_files(write_coordinates(pebbles, tmp_path, 14))
    expect(page.get_by_text("The collection has 14 anchors.")).to_be_visible()
    click_button(page, "Train")
    open_view(page, "See the map")
    page.get_by_label("Map of 16 images").press("Enter")
    expect(page.get_by_alt_text("Heat map of")).to_be_visible()

    open_view(page, "Search")
    page.get_by_label("Drop an image here").set_input_files(pebbles.files[15])
    results = page.get_by_label("Nearest images").get_by_role("button")
    expect(results).to_have_count(5)
    expect(results.first).to_contain_text(pebbles.files[15].name)
    previous_texts = results.all_inner_texts()
    results.last.click()
    expect(page.get_by_role("button", pressed=True)).to_contain_text(previous_texts[-1].split()[0])
    assert results.all_inner_texts() != previous_texts


def test_dropped_directory_keeps_names_and_skips_non_images(page, owner, tmp_path):
    names = ["a #1?/50% + \xe9.png", "b/50% + \xe9.png"]
    files = {name: make_noise_image(seed) for seed, name in enumerate(names)}
    write_files(tmp_path, files | {".DS_Store": b"x", "b/notes.txt": b"x"})
    drop_zone = page.get_by_text("Drop images here")
    drop_zone.scroll_into_view_if_needed()
    box, cdp_session = drop_zone.bounding_box(), page.context.new_cdp_session(page)
    data = {"items": [], "files": [str(tmp_path)], "dragOperationsMask": 1}
    for event_type in ("dragEnter", "dragOver", "drop"):
        cdp_session.send(
            "Input.dispatchDragEvent",
            {"type": event_type, "x": box["x"] + 9, "y": box["y"] + 9, "data": data},
        )
    expect(page.get_by_text("Added 2 images. Skipped, as not images: 2.")).to_be_visible()
    assert [image.image for image in owner.images()] == names


def test_markup_is_escaped_and_map_updates_with_collection(page, owner, pebbles, tmp_path):
    owner.add(pebbles.files[:14])
    owner.import_coords(write_coordinates(pebbles, tmp_path, 14))
    owner.train()
    labels = [[file.name, MARKUP if row % 2 else "plain"] for row, file in enumerate(pebbles.files[:14])]
    owner.tag(write_csv(tmp_path / "tags.csv", [["image", "tags"], *labels]))

    def assert_markup_is_escaped(locator):
        expect(locator).to_contain_text(MARKUP)
        assert page.locator("img[src=x]").count() == 0

    corrupt_file = {"name": f"{MARKUP}.png", "mimeType": "image/png", "buffer": make_noise_image(1)[:100]}
    page.get_by_label("Drop images here").set_input_files(corrupt_file)
    assert_markup_is_escaped(page.get_by_role("table", name="Failures"))

    open_view(page, "Map")
    page.get_by_label("Colour").select_option(label=f"Tag: {MARKUP}")
    assert_markup_is_escaped(page.locator(".legend"))
    owner.add(pebbles.files[14])
    expect(page.get_by_label("Map of 15 images")).to_be_visible()
    owner.remove(pebbles.files[0].name)
    expect(page.get_by_label("Map of 14 images")).to_be_visible()

    open_view(page, "Ask")
    page.get_by_label("Question").fill(MARKUP)
    click_button(page, "Start the study")
    assert_markup_is_escaped(page.get_by_role("heading", level=2).filter(has_text="onerror"))
    expect(page.get_by_label("Link for respondents")).to_have_value(re.compile(r"^http://.+/ask\?"))
    page.once("dialog", lambda dialog: dialog.accept())
    click_button(page, "Revoke")
    expect(page.get_by_text("Revoked")).to_be_visible()


def test_thumbnails_require_token(page, owner, http, pebbles):
    owner.add(pebbles.files[0])
    response = http.get(f"thumbnails/{pebbles.files[0].name}")
    assert response.headers["content-type"] == "image/jpeg"
    assert http.get(response.url, headers={"If-None-Match": response.headers["etag"]}).status_code == 304
    fetch_status = "url => fetch(url).then(response => response.status)"
    assert page.evaluate(fetch_status, str(response.url)) == 200
    click_button(page, "Sign out")
    expect(page.get_by_label("Token")).to_be_visible()
    for url in (response.url, http.base_url.join("map/thumbnails/1")):
        assert page.evaluate(fetch_status, str(url)) == 401


def test_training_from_pins_confirms_before_discarding_anchors(page, owner, http, pebbles, tmp_path):
    names = [file.name for file in pebbles.files[:13]]
    owner.add(pebbles.files[:13])
    owner.import_coords(write_coordinates(pebbles, tmp_path, 12))
    owner.train()
    open_view(page, "Pin")
    tray, board = page.get_by_label("Images to pin"), page.get_by_label("Board", exact=True)
    tray.get_by_title(names[0]).drag_to(board, target_position={"x": 5, "y": 5})
    for index, name in enumerate(names[1:10]):
        tray.get_by_title(name).press("Enter")
        for key in ["ArrowRight"] * index + ["Shift+ArrowDown"] * (index % 3):
            page.keyboard.press(key)

    page.once("dialog", lambda dialog: dialog.dismiss())
    click_button(page, "Train from pins")
    expect(page.get_by_text("Nothing was changed")).to_be_visible()
    assert owner.status().anchors == 12
    page.once("dialog", lambda dialog: dialog.accept())
    click_button(page, "Train from pins")
    expect(page.get_by_text("Model 2 is trained")).to_be_visible()
    # The model learns nothing from arbitrary pins, so it does not replace a model that learned.
    expect(page.get_by_text("kept but not active")).to_be_visible()
    owner.activate(2)
    positions = get_positions(owner)
    assert (len(positions), positions[names[0]], positions[names[3]]) == (13, [0, 100], [54, 30])

    searches = [owner.search(pebbles.files[12], 20, model=1, closer=closer) for closer in ([], names[0])]
    distances = [{hit.image: hit.distance for hit in search.neighbours} for search in searches]
    assert sorted(distances[0]) == names[:12]
    assert distances[1][names[0]] == pytest.approx(distances[0][names[0]] / 2)
    assert owner.search(pebbles.files[12]).model == 2
    assert struct.unpack_from("<2d", http.get("map/points?model=1&x=0&y=1").content) == (12, 12)

    open_view(page, "Overview")
    click_button(page, "Roll back to 1")
    expect(page.get_by_role("button", name="Roll back to 2")).to_be_visible()


@pytest.mark.parametrize(
    "path", ["%2e%2e/description.html", "lib/%2e%2e/main.js", "/main.js", "lib", "main.js/x.js"]
)
def test_static_route_serves_nested_files_and_rejects_other_paths(served, http, path):
    assert httpx.get(f"{served.url}/page/lib/api.js", trust_env=False).status_code == 200
    assert http.get(f"{served.url}/page/{path}").status_code == 404
