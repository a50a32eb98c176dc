"""What `link` and the review page do with the user's work in the output directory."""

import csv
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from cmae_reid import CMAEError
from cmae_reid.data.feedback import Feedback
from cmae_reid.people.files import PeopleFiles
from cmae_reid.people.table import PeopleTable
from cmae_reid.server.review import LinkReview
from cmae_reid.workflows.fit import fit
from cmae_reid.workflows.link import link

HEADER = "camid_a,track_a,camid_b,track_b,same"
PERSON_COUNT, CAMERAS = 24, ("door", "hall", "yard")


def write_site(path, excluded_people=(), prefix="t", **columns):
    """Write separable features, in which person P is the track tP on every camera. `columns` map people to values."""
    rng = np.random.default_rng(0)
    people, cameras = np.mgrid[:PERSON_COUNT, :3, :3].reshape(3, -1)[:2]
    features = rng.normal(size=(PERSON_COUNT, 32))[people] + 0.2 * rng.normal(size=(len(people), 32))
    arrays = {"features": features, "camid": np.take(CAMERAS, cameras), "track": [f"{prefix}{p:02}" for p in people]}
    arrays |= {name: [values.get(person, "") for person in people] for name, values in columns.items()}
    np.savez(path, **{name: np.array(array)[~np.isin(people, excluded_people)] for name, array in arrays.items()})
    return path


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    directory = tmp_path_factory.mktemp("model")
    fit(site=write_site(directory / "site.npz")).matcher.save(directory / "site.cmae")
    return directory / "site.cmae"


@pytest.fixture
def output_directory(tmp_path):
    return tmp_path / "people"


@pytest.fixture
def run_link(model, tmp_path, output_directory):
    def write_and_link(feedback=None, **site_options):
        source = write_site(tmp_path / "site.npz", **site_options)
        return link(source, output_directory, model=model, feedback=feedback).people

    return write_and_link


def read_rows(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def add_notes(path, separator=","):
    """Save people.csv as a spreadsheet does, in reverse order and with a first column of notes."""
    rows = [{"note": f'{row["track"]}; "é",\nof {row["camid"]}'} | row for row in reversed(read_rows(path))]
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, [*rows[0], ""], delimiter=separator)
        writer.writeheader()
        writer.writerows(rows)
    return {(row["camid"], row["track"]): row["note"] for row in rows}


def test_link_obeys_own_feedback_beside_extra_feedback(run_link, output_directory, tmp_path):
    people = run_link()
    assert people["door", "t01"] == people["hall", "t01"] and people["door", "t02"] == people["hall", "t02"]
    (output_directory / "feedback.csv").write_text(f"{HEADER}\ndoor,t01,hall,t01,0\n")
    (extra := tmp_path / "extra.csv").write_text(f"{HEADER}\ndoor,t02,hall,t02,0\n")
    people = run_link(extra)
    assert people["door", "t01"] != people["hall", "t01"] and people["door", "t02"] != people["hall", "t02"]
    extra.write_text(f"{HEADER}\n\ndoor,t01,hall,t01,1\n")
    with pytest.raises(CMAEError, match=r"extra.csv has a contradiction in line\(s\) 3, with line\(s\) 2 of"):
        run_link(extra)


@pytest.mark.parametrize("separator", ",;\t")
def test_link_keeps_added_columns(run_link, output_directory, separator):
    run_link(excluded_people=[3])
    columns = list(read_rows(path := output_directory / "people.csv")[0])
    expected = add_notes(path, separator)
    for _ in range(2):
        run_link()
    rows = read_rows(path)
    assert list(rows[0]) == [*columns, "note"]
    assert {(row["camid"], row["track"]): row["note"] for row in rows if row["note"]} == expected


def test_people_table_keeps_colliding_column_and_row_of_unreadable_track(tmp_path):
    (path := tmp_path / "people.csv").write_text("camid,track,person,score,visit\nd,7,1,1,first\nd,8,2,1,second\n")
    path.write_bytes(
        PeopleTable.read(path, ()).format_replacement([{"camid": "d", "track": "007", "person": 1, "visit": 4}], ())
    )
    expected = ["camid,track,person,visit,visit (added)", "d,007,1,4,first", "d,8,,,second"]
    assert path.read_text("utf-8-sig").splitlines() == expected
    assert PeopleTable.read(path, ["visit"]).unlinked_names == {("d", "8")}


def test_link_leaves_no_trace_of_erased_track(run_link, output_directory):
    run_link()
    add_notes(output_directory / "people.csv")
    text = f"{HEADER},note\ndoor,t07,hall,t07,1,\ndoor,t01,hall,t01,0,kept\ndoor,t02,hall,t07,,pending\n"
    for name in ("feedback.csv", ".feedback.csv.0123abcd.partial", ".staging-0123abcd/new/people.csv"):
        (output_directory / name).parent.mkdir(parents=True, exist_ok=True)
        (output_directory / name).write_text(text)
    run_link(excluded_people=[7])
    text_files = [path for path in output_directory.rglob("*") if path.is_file() and path.suffix != ".html"]
    assert not [path for path in text_files if b"t07" in path.read_bytes()]
    assert [row["note"] for row in read_rows(output_directory / "feedback.csv")] == ["kept"]


def test_link_refuses_to_delete_work_that_is_not_erased(run_link, output_directory):
    run_link()
    (feedback := output_directory / "feedback.csv").write_text(f"{HEADER}\ndoor,t01,hall,typo,1\n")
    with pytest.raises(CMAEError, match="line 2: the site has no track 'typo'"):
        run_link()
    with pytest.raises(CMAEError, match="has none of the tracks"):
        run_link(prefix="other")
    feedback.unlink()
    add_notes(table := output_directory / "people.csv")
    table.write_text(table.read_text().replace("door,t05", "door,1.2E+18"))
    with pytest.raises(CMAEError, match=r"added cells for track '1\.2E\+18'"):
        run_link()


def test_link_waits_for_running_link(run_link, output_directory):
    run_link()
    with ThreadPoolExecutor(1) as pool:
        with PeopleFiles(output_directory).lock_run():
            future = pool.submit(run_link, excluded_people=[7])
            with pytest.raises(TimeoutError):
                future.result(1)
        assert ("door", "t07") not in future.result()


def test_review_keeps_other_columns_and_pending_rows(run_link, output_directory):
    run_link()
    lines = ["Night shift", "note;" + HEADER.replace(",", ";"), "badge;door;t01;hall;t01;yes", "ask;door;t02;hall;t03;"]
    (path := output_directory / "feedback.csv").write_text("\n".join(lines))
    review = LinkReview(output_directory)
    review.mark_pair(("door", "t05"), ("hall", "t05"), True)
    review.mark_pair(("hall", "t03"), ("door", "t02"), False)
    assert path.read_text("utf-8-sig").splitlines() == [*lines[:3], lines[3] + "0", ";door;t05;hall;t05;1"]
    review.mark_pair(("door", "t05"), ("hall", "t05"), None)
    review.mark_pair(("hall", "t03"), ("door", "t02"), None)
    assert path.read_text("utf-8-sig").splitlines() == lines


def test_concurrent_reviews_keep_every_mark(run_link, output_directory):
    run_link()
    barrier = threading.Barrier(3)

    def mark_all_people(cameras):
        review = LinkReview(output_directory)
        barrier.wait()
        for person in range(PERSON_COUNT):
            review.mark_pair(*((camera, f"t{person:02}") for camera in cameras), True)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(mark_all_people, [CAMERAS[:2], CAMERAS[1:], CAMERAS[::2]]))
    assert len(Feedback.read(output_directory / "feedback.csv").pairs) == 3 * PERSON_COUNT


def test_review_refuses_marks_that_link_refuses(run_link, output_directory, tmp_path):
    (extra := tmp_path / "extra.csv").write_text(f"{HEADER}\ndoor,t05,hall,t05,0\n")
    run_link(extra, pid={1: "Ann", 2: "Bob"})
    review = LinkReview(output_directory)
    for first, second, is_same in [("t01", "t02", True), ("t01", "t01", False), ("t05", "t05", True)]:
        with pytest.raises(CMAEError, match="contradiction"):
            review.mark_pair(("door", first), ("hall", second), is_same)
    assert not (output_directory / "feedback.csv").exists()


def test_review_keeps_mark_of_other_reviewer(run_link, output_directory):
    run_link()
    pair = ("door", "t01"), ("hall", "t01")
    first_review, second_review = LinkReview(output_directory), LinkReview(output_directory)
    assert [review.mark_pair(*pair, True) for review in (first_review, second_review)] == [False, True]
    with pytest.raises(CMAEError, match="already marked as the same person, in line 2"):
        second_review.mark_pair(*reversed(pair), False)
    assert [mark.is_same for mark in Feedback.read(output_directory / "feedback.csv").pairs] == [True]
