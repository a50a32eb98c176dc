"""The operator's page, in a real browser, against `serve` on loopback."""

import io
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from cmae_reid import Gallery
from cmae_reid.data.feedback import Feedback
from cmae_reid.data.synthetic import draw_pedestrian
from cmae_reid.workflows.index import index
from cmae_reid.workflows.link import link
from cmae_reid.workflows.maintenance import remove

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def site(run_server, site_model, site_directory, tmp_path_factory):
    base, manifest = tmp_path_factory.mktemp("operator"), site_directory / "manifest.csv"
    index(site_model, manifest, base / "gallery")
    link(manifest, base / "links", model=site_model)
    with run_server(base / "gallery", options=["--links", base / "links"]) as server:
        yield SimpleNamespace(**vars(server), base=base, probe=site_directory / "yard" / "203" / "0.png")


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def page(browser, site):
    page, errors = browser.new_page(timezone_id="Asia/Tokyo"), []
    page.on("pageerror", lambda error: errors.append(error))
    page.goto(site.page_url)
    expect(page.locator("#about")).to_contain_text("entries")
    yield page
    page.close()
    assert not errors


def create_upload(pixels, name="upload.png"):
    data = io.BytesIO()
    Image.fromarray(pixels).save(data, "JPEG" if name.endswith("jpg") else "PNG")
    return {"name": name, "mimeType": "image/png", "buffer": data.getvalue()}


def test_page_enrols_browses_and_erases_after_confirmation(page, site):
    page.get_by_role("button", name="Enrol").click()
    page.get_by_label("Sharp crops").set_input_files([create_upload(draw_pedestrian(77, view)) for view in (0, 2)])
    page.get_by_label("Name").fill("Ann <b>")
    page.get_by_label("Keep the images").check()
    page.get_by_role("button", name="Add to the gallery").click()
    expect(page.locator("#enrolled")).to_have_text("2 image(s) of Ann <b> enrolled.")
    page.get_by_role("button", name="Gallery", exact=True).click()
    page.locator("#browse select").select_option("hall")
    expect(page.locator("#shown")).to_contain_text("of 90")
    page.locator("#browse select").select_option("")
    page.locator("#browse [name=pid]").fill("ann <b>")
    expect(page.locator("#entries img")).to_have_count(2)
    page.once("dialog", lambda dialog: dialog.dismiss())
    with page.expect_event("dialog"):
        page.get_by_role("button", name="Erase this person").click()
    assert len(list(site.base.glob("gallery.kept-images/*"))) == 2
    messages = []
    page.on("dialog", lambda dialog: (messages.append(dialog.message), dialog.accept()))
    page.get_by_role("button", name="Erase this person").click()
    expect(page.locator("#shown")).to_contain_text("of 270")
    assert "Ann <b>: 2 entries; 2 kept image(s)" in messages[0]
    assert not list(site.base.glob("gallery.kept-images/*"))


def test_kept_image_survives_new_model_until_erased(site, model_file, tmp_path):
    files = {"image": create_upload(draw_pedestrian(78, 0))["buffer"]}
    keys = {
        site.client.post("/entries", files=files, data={"pid": "bo", "keep_image": True}).json()["key"] for _ in "12"
    }
    assert not index(model_file, site.gallery, tmp_path / "rebuilt").failures
    (original_path,), (copy_path,) = map(Path, keys), tmp_path.glob("rebuilt.kept-images/*")
    assert str(copy_path) in Gallery.load(tmp_path / "rebuilt")
    assert remove(tmp_path / "rebuilt", people=["bo"]) == 1
    assert (original_path.exists(), copy_path.exists()) == (True, False)
    assert site.client.delete("/entries", params={"pid": "bo"}).json() == {"removed": 1}
    assert not list(site.base.glob("gallery.kept-images/*"))


def test_page_applies_dates_and_minutes_in_browser_zone(page, site):
    """Person 0 passes the door at 07:13:20 in Tokyo, and the hall at 07:13:50."""
    page.set_input_files("#files", site.probe)
    expect(page.locator("#zone")).to_have_text("Asia/Tokyo")
    page.get_by_label("Until date").fill("2023-11-14")
    expect(page.locator("#verdict")).to_have_text("No entry fits these options")
    page.get_by_label("Until date").fill("2023-11-15")
    page.get_by_label("Until time").fill("07:13")
    expect(page.locator("#matches figure")).to_have_count(6)
    expect(page.locator("#matches")).to_contain_text("07:13:52")


def test_page_names_controls_in_errors(page, site):
    page.get_by_label("Other cameras only").check()
    page.set_input_files("#files", site.probe)
    expect(page.get_by_role("alert")).to_contain_text("Probe's camera: It is required with “Other cameras only”")


@pytest.mark.parametrize("size", [(4032, 3024), (1366, 768)])
def test_page_refuses_whole_photo(page, size):
    scene = np.asarray(Image.fromarray(draw_pedestrian(0, 0)).resize(size))
    page.set_input_files("#files", create_upload(scene, "scene.jpg"))
    expect(page.get_by_role("alert")).to_contain_text("like a whole frame or photo")


def test_page_names_cause_of_each_failure(page, site):
    page.set_input_files("#files", site.probe)
    expect(page.locator("#matches figure")).to_have_count(10)
    held_requests = []
    page.route("**/search?*", lambda route: held_requests.append(route), times=1)
    page.set_input_files("#files", site.probe)
    expect(page.locator("#progress")).to_have_text("Searching…")
    expect(page.locator("#answer")).to_be_hidden()
    held_requests[0].abort()
    expect(page.get_by_role("alert")).to_contain_text("The server does not answer")
    page.get_by_label("Matches").fill("0")
    page.get_by_label("Matches").blur()
    expect(page.get_by_role("alert")).to_contain_text("Matches: Input should be greater")
    page.get_by_label("Token").fill("another")
    page.get_by_label("Token").blur()
    expect(page.get_by_role("alert")).to_contain_text("The token is wrong")


def test_page_review_writes_feedback_that_link_obeys(page, site, site_model, site_directory):
    page.get_by_role("button", name="Review").click()
    expect(page.locator("#route figure").first).to_be_visible()
    for key, count in (("d", 1), ("s", 2), ("u", 1), ("s", 2)):
        page.wait_for_function("() => !isReviewBusy")
        page.keyboard.press(key)
        expect(page.locator("#remaining")).to_contain_text(f"{count} marked")
    path = site.base / "links" / "feedback.csv"
    pairs = Feedback.read(path).pairs
    people = link(site_directory, site.base / "again", model=site_model, feedback=path).people
    assert [people[pair.first] == people[pair.second] for pair in pairs] == [False, True]


def test_review_refuses_contradiction_and_keeps_file(site):
    def send_mark(first, second, same):
        mark = {"camid_a": "door", "track_a": first, "camid_b": "door", "track_b": second, "same": same}
        return site.client.post("/links/feedback", json=mark)

    assert [send_mark(*pair, True).status_code for pair in (("21", "22"), ("22", "23"))] == [200, 200]
    before = (site.base / "links" / "feedback.csv").read_bytes()
    assert "contradiction" in send_mark("21", "23", False).json()["detail"]
    assert (site.base / "links" / "feedback.csv").read_bytes() == before
    assert [send_mark(*pair, None).status_code for pair in (("21", "22"), ("23", "22"))] == [200, 200]


def test_page_has_dark_mode_and_offline_docs(page, site):
    colours = []
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        colours.append(page.locator("h1").evaluate("heading => getComputedStyle(heading).color"))
    assert colours == ["rgb(29, 35, 42)", "rgb(230, 234, 238)"]
    page.get_by_role("link", name="API").click()
    expect(page.get_by_role("heading", name="POST /search")).to_be_visible()
    assert "keep_image" in page.content() and "<script" not in page.content()
