"""What `link` writes about visits and parts of tracks, and `evaluate --people`, on precomputed features."""

import csv
import json

import numpy as np
import pytest

from cmae_reid.workflows.fit import fit
from cmae_reid.workflows.link import link

pytestmark = pytest.mark.slow

START_TIME, CROP_COUNT = 1.7e9, 4


def write_site(path, sightings, switches=()):
    """Each sighting is a person, a camera, a track and seconds. In `switches`, a track ends with another person."""
    rng, people = np.random.default_rng(0), np.repeat([sighting[0] for sighting in sightings], CROP_COUNT)
    for index, person in switches:
        people[CROP_COUNT * index + 2 : CROP_COUNT * (index + 1)] = person
    features = rng.normal(size=(40, 64))[people] + 0.4 * rng.normal(size=(len(people), 64))
    _, camids, tracks, seconds = (np.repeat(column, CROP_COUNT) for column in zip(*sightings, strict=True))
    times = START_TIME + seconds + np.arange(len(people)) % CROP_COUNT
    np.savez(path, features=features.astype(np.float32), camid=camids, track=tracks, time=times)
    return path


def read_rows(path):
    return list(csv.DictReader(path.read_text("utf-8-sig").splitlines()))


SIGHTINGS = [
    (person, camid, f"t{person}", 100 * person + delay)
    for person in range(30)
    for camid, delay in (("=door", 0), ("hall", 23))
]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    directory = tmp_path_factory.mktemp("visits")
    fit(site=write_site(directory / "site.npz", SIGHTINGS)).matcher.save(directory / "site.cmae")
    return directory / "site.cmae"


@pytest.mark.parametrize(("visit_gap", "visit_count"), [(30, 31), (600, 30)])
def test_link_writes_visits_and_flows(cli, model, tmp_path, visit_gap, visit_count):
    source = write_site(tmp_path / "site.npz", [*SIGHTINGS, (0, "hall", "late", 7200)])
    result = cli("link", source, "--model", model, "--out", tmp_path, "--visit-gap", visit_gap)
    assert "Estimated number of people: 30," in result.out
    visits = read_rows(tmp_path / "visits.csv")
    assert len(visits) == visit_count
    assert (visits[-1]["seconds"], visits[-1]["cameras"]) == ("26.0", "'=door > hall")
    (late,) = (row for row in read_rows(tmp_path / "people.csv") if row["track"] == "late")
    assert (late["person"], int(late["visit"])) == ("1", visit_count - 29)
    assert late["end"] == visits[visit_count - 30]["end"]
    assert read_rows(tmp_path / "flows.csv") == [
        {"from": "'=door", "to": "hall", "count": "30", "median_seconds": "20.0"}
    ]


def test_link_splits_id_that_is_used_again_next_day(model, tmp_path):
    source = write_site(tmp_path / "site.npz", [*SIGHTINGS, (35, "hall", "t1", 86_400)])
    people = link(source, tmp_path, model=model).people
    assert people["=door", "t1"] == people["hall", "t1"] != people["hall", "t1part2"]


def test_link_cuts_switch_and_keeps_marks_on_parts(model, tmp_path):
    source = write_site(tmp_path / "site.npz", SIGHTINGS, switches=[(3, 2)])
    people = link(source, tmp_path, model=model).people
    assert people["hall", "t1"] == people["=door", "t1"] and people["hall", "t1@3"] == people["=door", "t2"]

    marks = "camid_a,track_a,camid_b,track_b,same\nhall,t1@3,hall,t2,0\nhall,t5@2,hall,t6,1\n"
    (tmp_path / "feedback.csv").write_text(marks)
    for _ in range(2):
        people = link(source, tmp_path, model=model).people
        assert people["hall", "t1@3"] != people["hall", "t2"] and people["hall", "t5@2"] == people["hall", "t6"]

    link(write_site(source, SIGHTINGS[:3] + SIGHTINGS[4:]), tmp_path, model=model)
    assert [row["track_a"] for row in read_rows(tmp_path / "feedback.csv")] == ["t5@2"]


def test_two_tracks_are_enough_to_fit_and_link(tmp_path):
    source = write_site(tmp_path / "site.npz", SIGHTINGS[:2])
    fit(site=source).matcher.save(tmp_path / "site.cmae")
    assert list(link(source, tmp_path, model=tmp_path / "site.cmae").people.values()) == [1, 1]


def test_link_refuses_bad_options_and_foreign_tables(assert_refused, model, tmp_path):
    command = "link", write_site(tmp_path / "site.npz", SIGHTINGS), "--model", model, "--out", tmp_path
    assert_refused("above 0 and below 1", *command, "--min-probability", 90)
    assert_refused("positive number of minutes", *command, "--visit-gap", 0)
    (tmp_path / "visits.csv").write_text("day,guests\nMonday,3\n")
    assert_refused("visits.csv exists", *command)


@pytest.fixture
def people_file(tmp_path):
    (tmp_path / "people.csv").write_text("camid,track,person\na,1,1\nb,1,1\nc,1,1\na,2,2\nb,2,3\nc,9,2\n")
    return tmp_path / "people.csv"


@pytest.mark.parametrize(
    "text",
    [
        "camid,track,pid\na,1,x\nb,1,x\nc,1,y\na,2,z\nb,2,z\nc,9,\n",
        "Labels\n\nPID;Track;Camid\nx;01;A\nx;1.0;b\n;;\nx;1;b\ny;1;c\nz;2;a\nz;2;b\n",
    ],
)
def test_evaluate_scores_labelled_tracks_only(cli, people_file, tmp_path, text):
    (tmp_path / "truth.csv").write_text(text)
    command = "evaluate", "--people", people_file, "--truth", tmp_path / "truth.csv"
    counts = {"track_count": 5, "person_count": 3, "true_person_count": 3}
    shares = {"precision": 100 / 3, "recall": 50, "f1": 40, "idf1": 60, "count_error": 0}
    assert json.loads(cli(*command, "--json").out) == pytest.approx(counts | shares)
    assert "33.3" in cli(*command).out


def test_evaluate_refuses_unusable_truth(assert_refused, people_file, tmp_path):
    truth = tmp_path / "truth.csv"
    command = "evaluate", "--people", people_file, "--truth", truth
    assert_refused("not a file", *command)
    truth.write_text("camid,track,pid\na,1,x\na,1,y\n")
    assert_refused("line 3", *command)
    truth.write_text("camid,track,pid\nroof,1,x\n")
    assert_refused("No track that has a pid", *command)
    assert_refused("--people and --truth", *command[:3])
