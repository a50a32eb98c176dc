"""`fit --site`, `link`, and the searches of a site model."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from sklearn.metrics import adjusted_rand_score

from cmae_reid import Gallery, Matcher
from cmae_reid.data.sources import read_site
from cmae_reid.workflows.index import index
from cmae_reid.workflows.link import link
from cmae_reid.workflows.search import search

pytestmark = pytest.mark.slow

FEEDBACK_HEADER = "camid_a,track_a,camid_b,track_b,same\n"


@pytest.fixture(scope="module")
def manifest(site_directory):
    return site_directory / "manifest.csv"


@pytest.fixture(scope="module")
def site_gallery(site_model, manifest, tmp_path_factory):
    index(site_model, manifest, path := tmp_path_factory.mktemp("indexed") / "site.gallery")
    return path


def write_rows(path, manifest, keep=lambda row: True, **columns):
    """Write the rows of `manifest` that `keep` accepts. Each of `columns` is a function of the row."""
    rows = [row for row in csv.DictReader(manifest.read_text().splitlines()) if keep(row)]
    rows = [
        row | {"path": manifest.parent / row["path"]} | {name: get(row) for name, get in columns.items()}
        for row in rows
    ]
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)
    return path


def test_link_writes_true_people_and_page(cli, site_model, manifest, tmp_path):
    result = cli("link", manifest, "--model", site_model, "--out", tmp_path)
    assert (result.status, result.err) == (0, "")
    assert "Transit times were used" in result.out and result.out.count("Device: cpu.") == 1
    rows = list(csv.DictReader((tmp_path / "people.csv").read_text("utf-8-sig").splitlines()))
    assert list(rows[0]) == ["camid", "track", "person", "score", "start", "end", "visit"] and len(rows) == 90
    assert adjusted_rand_score([row["person"] for row in rows], [int(row["track"]) % 100 for row in rows]) > 0.9
    page = (tmp_path / "people.html").read_text()
    assert f"Person {min(rows, key=lambda row: float(row['score']))['person']}<" in page.split("<h3>")[1]
    assert "Transit times</h2>" in page and page.count("data:image/jpeg") == 90


def test_link_keeps_numbers_when_run_on_more_crops(site_model, manifest, tmp_path):
    late = write_rows(tmp_path / "late.csv", manifest, lambda row: int(row["track"]) % 100 >= 12)
    before, after = (link(source, tmp_path / "out", model=site_model).people for source in (late, manifest))
    assert np.mean([after[name] == number for name, number in before.items()]) > 0.95
    assert after["door", "0"] > max(before.values())


@pytest.mark.parametrize(
    "text",
    [
        FEEDBACK_HEADER + "door,1,hall,105,1\ndoor,2,hall,102,0\n",
        "Review\n\nSame;Camid A;Track A;Camid B;Track B\nYES;Door;1.0;hall;105\n;;;;\n"
        "false;door;2;hall;102\n;door;3;hall;109",
    ],
)
def test_link_obeys_feedback(site_model, manifest, tmp_path, text):
    (tmp_path / "feedback.csv").write_text(text)
    people = link(manifest, tmp_path, model=site_model, feedback=tmp_path / "feedback.csv").people
    assert people["door", "1"] == people["hall", "105"]
    assert people["door", "2"] != people["hall", "102"]


def test_fit_site_learns_from_feedback(cli, site_model, manifest, tmp_path):
    (tmp_path / "feedback.csv").write_text(FEEDBACK_HEADER + "door,1,hall,105,1\n")
    arguments = "--feedback", tmp_path / "feedback.csv", "--out", tmp_path / "model", "features.descriptors=[stripes]"
    assert cli("fit", "--site", manifest, *arguments).status == 0
    pair = [next(s for s in read_site(manifest).samples if s.track == track) for track in ("1", "105")]
    before, after = (np.vecdot(*Matcher.load(path).encode_images(pair)) for path in (site_model, tmp_path / "model"))
    assert after > before + 0.1


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("door,1,hall,101,1\ndoor,7,hall,107,1\nhall,101,yard,201,1\ndoor,1,yard,201,0", "line(s) 2, 4, 5:"),
        ("door,1,hall,999,1", "line 2: the site has no track '999'"),
        ("door,1,hall,101,maybe", "line 2: same is 'maybe'"),
    ],
)
def test_link_refuses_bad_feedback(assert_refused, site_model, manifest, tmp_path, rows, message):
    (tmp_path / "feedback.csv").write_text(FEEDBACK_HEADER + rows)
    options = "--model", site_model, "--feedback", tmp_path / "feedback.csv"
    assert_refused(message, "link", manifest, "--out", tmp_path / "out", *options)
    assert not (tmp_path / "out").exists()


def test_link_refuses_feedback_that_joins_simultaneous_tracks(assert_refused, site_model, manifest, tmp_path):
    source = write_rows(tmp_path / "site.csv", manifest, time=lambda row: 1.7e9)
    (tmp_path / "feedback.csv").write_text(FEEDBACK_HEADER + "door,1,door,2,1")
    options = "--model", site_model, "--feedback", tmp_path / "feedback.csv"
    assert_refused("overlap in time", "link", source, "--out", tmp_path, *options)


def test_link_keeps_foreign_table_and_escapes_formulas(assert_refused, site_model, manifest, tmp_path):
    source = write_rows(tmp_path / "site.csv", manifest, track=lambda row: f"=<b>{row['track']}")
    before, after = (link(source, tmp_path, model=site_model).people for _ in range(2))
    assert before == after
    assert ",'=<b>7," in (tmp_path / "people.csv").read_text() and "<b>" not in (tmp_path / "people.html").read_text()
    (tmp_path / "people.csv").write_text("name,phone\nAnn,1")
    assert_refused("people.csv has no column", "link", source, "--model", site_model, "--out", tmp_path)
    assert (tmp_path / "people.csv").read_text() == "name,phone\nAnn,1"


def test_link_carries_on_past_unreadable_track(cli, site_model, site_directory, tmp_path):
    shutil.copytree(site_directory, tmp_path / "site")
    for path in (tmp_path / "site" / "door" / "0").iterdir():
        path.write_text("broken")
    assert cli("link", tmp_path / "site", "--model", site_model, "--out", tmp_path).status == 3
    rows = list(csv.DictReader((tmp_path / "people.csv").read_text("utf-8-sig").splitlines()))
    assert len(rows) == 89
    assert adjusted_rand_score([row["person"] for row in rows], [int(row["track"]) % 100 for row in rows]) > 0.9


def test_fit_site_refuses_unusable_input(assert_refused, manifest, image_directory, tmp_path):
    output = "--out", tmp_path / "model"
    assert_refused("have no camera", "fit", "--site", image_directory / "gallery", *output)
    assert_refused("--scale does not go with --site", "fit", "--site", manifest, "--scale", 2, *output)
    assert_refused("model.alpha has no meaning", "fit", "--site", manifest, "model.alpha=1", *output)
    with_roles = write_rows(tmp_path / "roles.csv", manifest, role=lambda row: "gallery")
    assert_refused("has a column role", "fit", "--site", with_roles, *output)
    assert_refused("either --model", "link", manifest, *output)


def test_site_code_depends_on_camera_and_not_on_batch_or_time(site_model, manifest, caplog):
    matcher, samples = Matcher.load(site_model), read_site(manifest).samples[::9]
    together = matcher.encode_probe(samples)
    alone = np.concatenate([matcher.encode_probe(sample.key, camid=sample.camid) for sample in samples])
    np.testing.assert_allclose(together, alone, atol=1e-5)
    assert not caplog.records
    shared = matcher.encode_probe([sample.key for sample in samples], camid="roof")
    assert np.abs(shared - together).max() > 0.01
    assert [record.message.partition(".")[0] for record in caplog.records] == [
        "Camera roof is new, so it gets the shared encoder"
    ]


def test_link_index_and_search_leave_model_unchanged(site_model, site_gallery, manifest, tmp_path):
    original = site_model.read_bytes()
    link(manifest, tmp_path, model=site_model)
    search(site_gallery, [manifest], transit_times=True, false_match_rate=0.2)
    Matcher.load(site_gallery).save(tmp_path / "again")
    assert site_model.read_bytes() == original == (tmp_path / "again").read_bytes()


def test_index_encodes_again_when_camera_changes(site_model, manifest, tmp_path):
    wrong = write_rows(tmp_path / "wrong.csv", manifest, lambda row: row["camid"] == "hall", camid=lambda row: "door")
    for source in (wrong, manifest):
        index(site_model, source, tmp_path / "gallery")
    sample = next(sample for sample in read_site(manifest).samples if sample.camid == "hall")
    assert (
        Gallery.load(tmp_path / "gallery").search(Matcher.load(site_model).encode_gallery(sample), 1).distances < 1e-3
    )


def test_search_other_cameras_gives_one_result_for_each_gallery_track(cli, site_gallery, manifest, tmp_path):
    options = "--by-track", "--other-cameras", "--by-gallery-track", "-k", 4, "--csv", tmp_path / "out.csv"
    assert cli("search", site_gallery, manifest, *options).status == 0
    rows = list(csv.DictReader((tmp_path / "out.csv").read_text("utf-8-sig").splitlines()))
    assert len({(row["probe_track"], row["track"]) for row in rows}) == len(rows) == 4 * 90
    assert all(row["probe_camid"] and row["camid"] != row["probe_camid"] for row in rows)
    assert np.mean([int(row["track"]) % 100 == int(row["probe_track"]) % 100 for row in rows[::4]]) > 0.9


def test_search_uses_times_only_when_asked(site_gallery, manifest, assert_refused, tmp_path):
    shifted = write_rows(tmp_path / "shifted.csv", manifest, time=lambda row: float(row["time"]) + 200)

    def list_keys(source, **options):
        results = search(site_gallery, [source], other_cameras=True, **options).results
        return [[match["key"] for match in result["matches"]] for result in results]

    def measure_precision(source, **options):
        """Return the share of the first six matches, a person's crops on the other cameras, that are correct."""
        results = search(site_gallery, [source], k=6, other_cameras=True, **options).results
        tracks = np.array([[match["track"] for match in result["matches"]] for result in results], int)
        probe_tracks = np.array([Path(result["probe"]).parent.name for result in results], int)
        return np.mean(tracks % 100 == probe_tracks[:, None] % 100)

    assert list_keys(shifted) == list_keys(manifest)
    assert measure_precision(shifted, transit_times=True) < measure_precision(manifest, transit_times=True) - 0.01
    image = manifest.parent / "door" / "1" / "0.png"
    assert_refused("needs the camera", "search", site_gallery, image, "--other-cameras")
    assert_refused("needs the time", "search", site_gallery, image, "--probe-camera", "door", "--transit-times")


def test_evaluate_reports_transit_times_and_open_set_rates(cli, site_model, manifest, tmp_path):
    labelled = write_rows(
        tmp_path / "labelled.csv",
        manifest,
        pid=lambda row: int(row["track"]) % 100,
        role=lambda row: "probe" if row["camid"] == "yard" else "gallery",
    )
    options = "--transit-times", "--false-match-rate", 0.2, "--json", "--html", tmp_path / "report.html"
    results = json.loads(cli("evaluate", site_model, "--manifest", labelled, *options).out)
    assert results["methods"]["cmae_transit"]["map"]["mean"] >= results["methods"]["cmae"]["map"]["mean"] > 80
    rates = results["open_set"]["methods"]
    assert list(rates) == ["cmae", "none"]
    assert rates["cmae"]["true_match_rate"] > 80 and rates["cmae"]["false_match_rate"] < 24
    page = (tmp_path / "report.html").read_text()
    assert "True against false matches" in page and "±" not in page
