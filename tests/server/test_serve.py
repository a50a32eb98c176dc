"""`serve`, as a real process on loopback."""

import io
import os
import re
import shutil
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from cmae_reid import Gallery
from cmae_reid.server.access_control import MAX_REQUEST_BYTES
from cmae_reid.workflows.index import index
from cmae_reid.workflows.search import search

pytestmark = pytest.mark.slow

MODEL = Path(__file__).parents[1] / "released" / "format-2.gallery"  # Tiny, and so quick.
TOKEN = "a-token-for-the-tests"


@pytest.fixture(scope="module")
def server(run_server, image_directory, tmp_path_factory):
    base = tmp_path_factory.mktemp("served")
    for person, name in (("p00", "p00"), ("p01", "p01"), ("p02", "<img src=x>")):
        shutil.copytree(image_directory / "gallery" / person, base / "photos" / name)
    index(MODEL, base / "photos", base / "gallery")
    with run_server(base / "gallery") as running:
        yield running


def post_search(client, *images, **options):
    files = [("images", image if isinstance(image, bytes) else image.read_bytes()) for image in images]
    return client.post("/search", files=files, params=options)


def post_entry(client, image, **labels):
    return client.post("/entries", files={"image": image.read_bytes()}, data=labels)


def assert_same_results(matches, expected):
    assert [match["key"] for match in matches] == [match["key"] for match in expected]
    assert [match["distance"] for match in matches] == pytest.approx([m["distance"] for m in expected], abs=1e-4)


def test_serve_image_and_track_results_equal_search(server, image_directory):
    track = sorted((image_directory / "probes" / "p01").iterdir())
    (expected,) = search(server.gallery, track[:1], 3, by_person=True, false_match_rate=0.9).results
    found = post_search(server.client, track[0], k=3, by_person=True, false_match_rate=0.9).json()
    assert_same_results(found["matches"], expected["matches"])
    assert found["threshold"] == pytest.approx(expected["threshold"], abs=1e-4)
    (expected,) = search(server.gallery, track, layout="{track}", by_track=True).results
    assert_same_results(post_search(server.client, *track).json()["matches"], expected["matches"])


def test_serve_sees_entries_added_by_index(server, image_directory):
    before = server.client.get("/info").json()["entries"]
    index(MODEL, image := image_directory / "gallery" / "p05" / "0.png", server.gallery)
    assert server.client.get("/info").json()["entries"] == before + 1
    assert str(image) in [match["key"] for match in post_search(server.client, image, k=100).json()["matches"]]


def test_serve_enrols_removes_and_readmits(server, image_directory):
    client, (first, second) = server.client, sorted((image_directory / "gallery" / "p06").iterdir())
    labels = {"key": "visitor", "pid": "ann", "camid": "door", "time": "2024-05-01T09:30Z"}
    assert [post_entry(client, image, **labels).status_code for image in (first, first, second)] == [201, 201, 409]
    (match,) = post_search(client, first, camera="door", until="2024-05-02").json()["matches"]
    assert (match["key"], match["pid"]) == ("visitor", "ann")
    assert client.delete("/entries", params={"pid": ["ann", "nobody"]}).status_code == 404
    assert client.delete("/entries", params={"pid": "ann"}).json() == {"removed": 1}
    assert [post_entry(client, second, pid="ann", readmit=request).status_code for request in (False, True)] == [
        409,
        201,
    ]


def test_serve_never_opens_client_key_as_path(server, image_directory):
    private = image_directory / "gallery" / "p07" / "0.png"
    post_entry(server.client, image_directory / "gallery" / "p08" / "0.png", key=str(private))
    matches = post_search(server.client, private, k=100, thumbnails=True).json()["matches"]
    assert [match.get("thumbnail") for match in matches if match["key"] == str(private)] == [None]
    assert [len(match["thumbnail"]) > 100 for match in matches if match.get("pid") == "p00"] == [True, True]


def test_serve_answers_concurrent_clients_during_enrolment(server, image_directory):
    probes = sorted(image_directory.glob("probes/*/1.png"))[:16]
    post_entry(server.client, image_directory / "gallery" / "p09" / "0.png", camid="busy")
    expected = search(server.gallery, probes, exclude_camera="busy").results

    def run_client(number):
        for turn in range(3):
            assert post_entry(server.client, probes[number], key=f"{number}/{turn}", camid="busy").status_code == 201
            found = post_search(server.client, probes[number], exclude_camera="busy").json()
            assert_same_results(found["matches"], expected[number]["matches"])

    with ThreadPoolExecutor(16) as pool:
        list(pool.map(run_client, range(16)))
    assert len(post_search(server.client, probes[0], k=1000, camera="busy").json()["matches"]) == 49


def test_serve_answers_invalid_request_with_4xx(server, image_directory):
    client, probe, huge = server.client, (image_directory / "probes" / "p00" / "1.png").read_bytes(), io.BytesIO()
    Image.new("1", (5000, 5000)).save(huge, "PNG")
    broken_form = {"content": b"--x\r\nnonsense", "headers": {"content-type": "multipart/form-data; boundary=x"}}
    cases = [
        (400, "not a JPEG", post_search(client, b"not an image")),
        (400, "cannot be read", post_search(client, probe[: len(probe) // 2])),
        (400, "not a time", post_search(client, probe, since="yesterday")),
        (400, "between 0 and 1", post_search(client, probe, false_match_rate=5)),
        (400, "not in this gallery", post_search(client, probe, camera="roof")),
        (422, "images", client.post("/search", **broken_form)),
        (400, "Give a key", client.delete("/entries")),
        (411, "Content-Length", client.post("/search", content=iter([probe]))),
        (413, "16 MiB", post_search(client, bytes(MAX_REQUEST_BYTES))),
        (413, "pixels", post_search(client, huge.getvalue())),
        (413, "at most 64 images", post_search(client, *[probe] * 65)),
        (422, "k:", post_search(client, probe, k=1001)),
        (422, "camra:", post_search(client, probe, camra=1)),
        (422, "images", client.post("/search", data={"images": str(image_directory / "probes" / "p00" / "1.png")})),
        (422, "pid:", post_entry(client, image_directory / "gallery" / "p00" / "0.png", pid="x" * 1001)),
    ]
    for status, message, response in cases:
        assert (response.status_code, message in response.json()["detail"]) == (status, True), response.text
    assert client.get("/health").json() == {"status": "ok"}
    assert set(client.get("/openapi.json").json()["paths"]) == {"/health", "/info", "/search", "/entries", "/labels"}


@pytest.mark.parametrize(
    "headers",
    [{"origin": "http://localhost:1"}, {"origin": "null"}, {"sec-fetch-site": "cross-site"}],
)
def test_serve_refuses_other_origin(server, headers):
    assert server.client.delete("/entries", params={"pid": "p00"}, headers=headers).status_code == 403
    assert server.client.get("/info", headers=headers).status_code == 403
    assert server.client.get("/info", headers={"origin": server.url}).status_code == 200


def test_serve_refuses_unsafe_configuration(server, assert_refused, monkeypatch):
    monkeypatch.delenv("CMAE_REID_TOKEN", raising=False)
    with monkeypatch.context() as patch:
        patch.setattr("socket.create_server", None)  # Nothing may listen there, even if the check is broken.
        assert_refused("needs a token", "serve", server.gallery, "--host", "0.0.0.0")
    assert_refused("Cannot listen", "serve", server.gallery, "--port", server.url.rpartition(":")[2])
    monkeypatch.setenv("CMAE_REID_TOKEN", "short")
    assert_refused("16 or more", "serve", server.gallery)


def test_serve_requires_token_and_persists_enrolment_after_kill(run_server, image_directory, tmp_path):
    index(MODEL, image_directory / "gallery" / "p00", tmp_path / "gallery")
    with run_server(tmp_path / "gallery", TOKEN) as running:
        client, image = running.client, image_directory / "gallery" / "p01" / "0.png"
        assert [client.get(path).status_code for path in ("/health", "/", "/info")] == [200, 200, 401]
        for token, status in ((TOKEN[:-1], 401), (TOKEN, 201)):
            client.headers["authorization"] = f"Bearer {token}"
            assert post_entry(client, image, key="kept").status_code == status
        running.process.kill()
    assert "kept" in Gallery.load(tmp_path / "gallery")


@pytest.mark.skipif(not shutil.which("chromium"), reason="Needs chromium on PATH.")
def test_serve_page_works_in_browser(server, image_directory):
    probe = image_directory / "probes" / "p02" / "1.png"
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.goto(server.page_url)
        expect(page.locator("#about")).to_contain_text("entries")
        page.get_by_label("Matches").fill("1000")
        page.set_input_files("#files", probe)
        expected = post_search(server.client, probe, k=1000).json()["matches"]
        expect(page.locator("#matches figure")).to_have_count(len(expected))
        expect(page.locator("#matches figure").first).to_have_attribute("title", expected[0]["key"])
        expect(page.locator("#matches").get_by_text("<img src=x>")).to_have_count(2)
        page.set_input_files("#files", {"name": "notes.png", "mimeType": "image/png", "buffer": b"text"})
        expect(page.get_by_role("alert")).to_contain_text("notes.png is not a JPEG")
        expect(page.locator("#answer")).to_be_hidden()


@pytest.mark.parametrize("headers", [{}, {"host": "other.test"}])
def test_serve_requires_generated_token_by_default(server, headers):
    with httpx.Client(base_url=server.client.base_url, headers=headers, trust_env=False) as client:
        assert client.delete("/entries", params={"pid": "p00"}).status_code == 401


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_serve_stops_despite_stalled_upload(run_server, server, signal_number):
    with run_server(server.gallery, TOKEN) as running, socket.socket() as client:
        running.client.get("/health")
        client.connect(("127.0.0.1", running.client.base_url.port))
        headers = (
            f"Authorization: Bearer {TOKEN}\r\nContent-Type: multipart/form-data; boundary=B\r\nContent-Length: 99"
        )
        client.sendall(f"POST /entries HTTP/1.1\r\nHost: localhost\r\n{headers}\r\n\r\n--B\r\n".encode())
        running.client.get("/health")
        running.process.send_signal(signal_number)
        assert running.process.wait(timeout=30) in (130, 143)


def test_serve_answers_documented_requests(run_server, image_directory, tmp_path):
    commands = re.findall(r"^\$ (curl .*)", (Path(__file__).parents[2] / "docs" / "serve.md").read_text(), re.MULTILINE)
    index(MODEL, image_directory / "gallery", tmp_path / "gallery")
    assert len(commands) == 4
    with run_server(tmp_path / "gallery", TOKEN) as running:
        environment = os.environ | {"SERVER": running.url, "CMAE_REID_TOKEN": TOKEN, "no_proxy": "*"}
        for command in commands:
            subprocess.run(f"{command} --fail --silent", shell=True, cwd=image_directory, env=environment, check=True)
