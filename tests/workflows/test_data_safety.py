"""No default of `index`, `search` or `Gallery` loses entries, keeps erased ones, or mislabels them."""

import csv
import json
import os
import shutil
import sqlite3
import tempfile
import time
import unicodedata
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from cmae_reid import CMAE, CMAEError, Gallery, Matcher
from cmae_reid.data.synthetic import draw_pedestrian
from cmae_reid.server.service import GalleryService
from cmae_reid.stores.entries import Entry
from cmae_reid.workflows.index import index, remove
from cmae_reid.workflows.search import search
from cmae_reid.workflows.upkeep import prune

RELEASED = Path(__file__).parents[1] / "released"
MODEL, OTHER_MODEL = RELEASED / "format-2.gallery", RELEASED / "format-1.gallery"


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_image(path, person, view=0):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(draw_pedestrian(person, view)).save(path)


def index_manifest(text):
    Path("list.csv").write_text(text)
    return index(MODEL, "list.csv", "gallery")


def read_pids(path="gallery"):
    return {os.path.relpath(entry.key): entry.pid for entry in Gallery.load(path).entries()}


def create_gallery(path, entry_count):
    with Gallery.open(path, 64) as gallery:
        gallery.add(np.random.default_rng(0).normal(size=(entry_count, 64)), map(str, range(entry_count)))


def test_save_requires_overwrite_and_keeps_other_kinds():
    create_gallery("gallery", 3)
    Path("notes").write_text("notes")
    with pytest.raises(CMAEError, match="overwrite=True"):
        Gallery(64).save("gallery")
    with pytest.raises(CMAEError, match="is not a gallery"):
        Gallery(64).save("notes", overwrite=True)
    assert (len(Gallery.load("gallery")), Path("notes").read_text()) == (3, "notes")
    Gallery(64).save("gallery", overwrite=True)
    assert len(Gallery.load("gallery")) == 0


@pytest.mark.parametrize("restores_backup", [False, True])
def test_open_applies_journal_only_to_its_own_file(restores_backup):
    create_gallery("backup", 100)
    create_gallery("writer", 2000)
    connection = sqlite3.connect("writer", isolation_level=None)
    connection.executescript("PRAGMA cache_size = 1; BEGIN; UPDATE blocks SET data = zeroblob(length(data))")
    shutil.copy("writer-journal", "gallery-journal")
    shutil.copy("backup" if restores_backup else "writer", "gallery")
    connection.close()
    assert len(Gallery.load("gallery").entries()) == (100 if restores_backup else 2000)


@pytest.mark.parametrize("leaves_mount_point", [False, True])
def test_prune_refuses_when_one_source_is_absent(leaves_mount_point):
    for person in range(6):
        write_image(f"{'external' if person < 2 else 'local'}/{person}.png", person)
    for source in ("local", "external"):
        index(MODEL, source, "gallery")
    Path("external").rename("unmounted")
    if leaves_mount_point:
        Path("external").mkdir()
    with pytest.raises(CMAEError, match="not mounted"):
        prune("gallery")
    assert len(read_pids()) == 6


def test_index_refuses_feature_file_that_reuses_keys(draw_rows):
    CMAE(noise=0.1).fit(*draw_rows()).save("model")
    for name, seed in (("first.npz", 0), ("second.npz", 1)):
        np.savez(name, features=draw_rows(3, seed=seed)[0], keys=["a", "b", "c"])
    index("model", "first.npz", "gallery")
    with pytest.raises(CMAEError, match="would be replaced"):
        index("model", "second.npz", "gallery")
    Path("second.npz").replace("first.npz")
    assert index("model", "first.npz", "gallery").changed == 3


def test_index_requires_evidence_that_rows_are_codes():
    matcher = Matcher.load(MODEL)
    rows = np.random.default_rng(0).normal(size=(3, matcher.dim))
    np.save("foreign.npy", rows / np.linalg.norm(rows, axis=1, keepdims=True))
    with pytest.raises(CMAEError, match="model_id"):
        index(MODEL, "foreign.npy", "gallery")
    np.savez("declared.npz", features=rows, model_id=matcher.encoders.model_id)
    assert index(MODEL, "declared.npz", "gallery").added == 3


def test_index_refuses_numbered_directories_without_layout():
    write_image("crops/1/a.png", 1)
    with pytest.raises(CMAEError, match="`layout"):
        index(MODEL, "crops", "gallery")
    index(MODEL, "crops", "gallery", layout="{person}")
    assert index(MODEL, "crops", "gallery").unchanged == 1


def test_index_drops_person_of_replaced_or_moved_image():
    write_image("people/ann/a.png", 1)
    write_image("b.png", 2)
    index(MODEL, "people", "gallery")
    index_manifest("path,name\nb.png,bob")
    Path("people/ann").rename("people/unknown")
    write_image("b.png", 3)
    index(MODEL, "people", "gallery")
    index(MODEL, "b.png", "gallery")
    assert read_pids() == {"people/unknown/a.png": None, "b.png": None}


def test_remove_person_erases_spellings_tracks_and_copies():
    for view, name in enumerate("abcde"):
        write_image(f"{name}.png", 1, view)
    shutil.copy("a.png", "copy.png")
    rows = ["a.png,José,7,2024-05-01", "b.png,JOSÉ,,", "c.png,,7,2024-05-01", "d.png,,7,2024-05-02", "copy.png,,,"]
    index_manifest("\n".join(["path,person,track,date", *rows]))
    assert remove("gallery", people=[unicodedata.normalize("NFD", "josé")]) == 4
    assert read_pids() == {"d.png": None}
    assert index_manifest("path,person\ne.png,josÉ").kept_out == 1


def test_expiry_keeps_old_image_out_and_admits_new_image_at_its_path():
    write_image("a.png", 1)
    index_manifest("path,time\na.png,2020-01-01")
    assert remove("gallery", before="2021") == 1
    assert index(MODEL, "a.png", "gallery").kept_out == 1
    write_image("a.png", 2)
    assert index(MODEL, "a.png", "gallery").added == 1


def test_expiry_ignores_offsets_in_a_video():
    with Gallery.open("gallery", 2) as gallery:
        gallery.add(np.eye(2), ["offset", "old"], times=[12.5, "2020-01-01"])
    assert remove("gallery", before=time.time() - 86_400) == 1
    assert "offset" in Gallery.load("gallery")


@pytest.mark.parametrize("model", [MODEL, OTHER_MODEL], ids=["copy", "encode"])
def test_repeated_rebuild_erases_what_the_source_erased(model):
    write_image("people/ann/a.png", 1)
    write_image("people/bob/a.png", 2)
    index(MODEL, "people", "gallery")
    index(model, "gallery", "rebuilt")
    remove("gallery", people=["ann"])
    index(model, "gallery", "rebuilt")
    assert read_pids("rebuilt") == {"people/bob/a.png": "bob"}


@pytest.mark.skipif(os.geteuid() != 0, reason="Changing the user needs root.")
def test_remove_works_for_second_user():
    with tempfile.TemporaryDirectory() as directory:
        create_gallery(path := Path(directory, "gallery"), 3)
        remove(path, ["0"])
        path.parent.chmod(0o777)
        path.chmod(0o666)
        os.seteuid(65534)
        try:
            assert remove(path, ["1"]) == 1
        finally:
            os.seteuid(0)


def test_uploaded_key_is_never_opened_as_path():
    write_image("people/ann/a.png", 1)
    write_image("private.png", 2)
    write_image("upload.png", 3)
    index(MODEL, "people", "gallery")
    with Gallery.open("gallery") as gallery:
        GalleryService(gallery).enrol_upload(
            ("", Path("upload.png").read_bytes()), Entry(str(Path("private.png").resolve())), False, keep_image=False
        )
    assert search("gallery", ["upload.png"]).html().count(b"No image at this path") == 1
    assert len(index(OTHER_MODEL, "gallery", "rebuilt").failures) == 1
    assert list(read_pids("rebuilt")) == ["people/ann/a.png"]


@pytest.mark.parametrize("name", ["a\u3000b.png", "a\x1bb.png"])
def test_remove_accepts_printed_key(cli, name):
    write_image(name, 1)
    index(MODEL, name, "gallery")
    printed = cli("info", "gallery", "--keys").out.removesuffix("\n")
    assert "\x1b" not in printed
    assert remove("gallery", [printed]) == 1


def test_search_reports_filters_and_keeps_csv_cells_text(cli, assert_refused):
    write_image("a.png", 1)
    write_image("b.png", 2)
    index_manifest("path,camera,time\na.png,x;=1+1,2024-05-31T09:00\nb.png,,")
    result = cli("search", "gallery", "a.png", "--until", "2024/05/31", "--json")
    assert (len(json.loads(result.out)[0]["matches"]), "1 entries have no time" in result.err) == (1, True)
    assert_refused("--by-person needs labelled entries", "search", "gallery", "a.png", "--by-person")
    assert_refused("list.csv exists", "search", "gallery", "a.png", "--csv", "list.csv")
    for _ in range(2):
        assert cli("search", "gallery", "a.png", "--csv", "matches.csv", "--html", "matches.html").status == 0
    rows = csv.reader(Path("matches.csv").read_text().splitlines(), delimiter=";")
    assert not any(cell.startswith("=") for row in rows for cell in row)
