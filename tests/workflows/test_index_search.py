"""index and search."""

import csv
import shutil
import subprocess
import sys

import numpy as np
import pytest

from cmae_reid import Gallery, Matcher
from cmae_reid.gallery import indexing
from cmae_reid.workflows.fit import fit
from cmae_reid.workflows.index import index


@pytest.fixture
def source_directory(image_directory, tmp_path):
    return shutil.copytree(image_directory / "gallery", tmp_path / "photos")


@pytest.fixture(scope="module")
def gallery_file(model_file, image_directory):
    index(model_file, image_directory / "gallery", image_directory / "people.gallery")
    return image_directory / "people.gallery"


def test_index_adds_only_changed_images(model_file, source_directory, tmp_path):
    out = tmp_path / "gallery"
    assert index(model_file, source_directory, out).added == 48
    shutil.copy(source_directory / "p01" / "0.png", source_directory / "p00" / "0.png")
    shutil.copy(source_directory / "p01" / "0.png", source_directory / "p00" / "new.png")
    repeated = index(model_file, source_directory, out)
    assert (repeated.added, repeated.changed, repeated.unchanged, repeated.entries) == (1, 1, 47, 49)
    hits = Gallery.load(out).search(Matcher.load(out).encode_gallery(source_directory / "p01" / "0.png"), 4)
    assert (hits.distances[0] < 1e-3).tolist() == [True, True, True, False]


@pytest.mark.parametrize("killed", [False, True])
@pytest.mark.slow
def test_index_resumes_after_interruption(model_file, source_directory, tmp_path, monkeypatch, killed):
    encode, out = indexing.encode_source, tmp_path / "gallery"

    def interrupt_after_batch(*arguments, **options):
        yield next(encode(*arguments, **options))
        if killed:  # Only what a checkpoint wrote survives.
            patch.setattr(indexing.Indexer, "_write_changes", lambda *_: None)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(indexing, "encode_source", interrupt_after_batch)
        patch.setattr(indexing, "CHECKPOINT_SECONDS", 0 if killed else 1000)
        index(model_file, source_directory, out)
    resumed = index(model_file, source_directory, out)
    assert (resumed.unchanged, resumed.added) == (24, 24)


def test_index_reports_and_skips_corrupt_image(model_file, source_directory, cli, tmp_path):
    (source_directory / "p05" / "broken.jpg").write_bytes(b"\xff\xd8\xff")
    (source_directory / "p05" / "dangling.jpg").symlink_to(tmp_path / "nothing")
    for command in (
        ("index", model_file, source_directory, "--out", tmp_path / "g"),
        ("search", tmp_path / "g", source_directory / "p05"),
    ):
        result = cli(*command)
        assert result.status == 3
        assert all(message in result.err for message in ("broken.jpg", "dangling.jpg", "2 image(s)"))
    assert len(Gallery.load(tmp_path / "g")) == 48


def test_remove_erases_by_key_and_by_person(gallery_file, image_directory, cli, tmp_path, monkeypatch):
    out = shutil.copy(gallery_file, tmp_path / "gallery")
    monkeypatch.chdir(image_directory)
    assert "3 removed" in cli("index", "--out", out, "--remove", "gallery/p01/0.png", "--remove-person", "p02").out
    assert [name in out.read_bytes() for name in (b"p01/0.png", b"p02/", b"p01/2.png")] == [False, False, True]


@pytest.mark.slow
def test_invalid_commands_lose_no_data(gallery_file, model_file, image_directory, assert_refused, tmp_path):
    fit(image_directory / "gallery", descriptors=["elf"]).matcher.save(other := tmp_path / "other")
    np.save(tmp_path / "rows.npy", np.ones((3, 5)))
    before = [path.read_bytes() for path in (gallery_file, model_file)]
    assert_refused("made by model", "index", other, image_directory / "gallery", "--out", gallery_file)
    assert_refused("holds no gallery", "index", model_file, image_directory / "gallery", "--out", model_file)
    assert_refused("is a gallery", "fit", "--gallery", image_directory / "gallery", "--out", gallery_file)
    assert_refused("'nobody' is not in", "index", "--out", gallery_file, "--remove-person", "nobody")
    assert_refused("fitted on images", "search", gallery_file, tmp_path / "rows.npy")
    assert_refused("too few to support", "search", gallery_file, image_directory / "probes", "--false-match-rate", 1e-4)
    assert_refused(
        "does not know its cameras", "search", gallery_file, image_directory / "probes" / "p00", "--exclude-camera", 2
    )
    assert_refused("holds no images", "search", gallery_file, tmp_path)
    assert_refused("must end in .csv", "search", gallery_file, image_directory / "probes", "--csv", gallery_file)
    assert before == [path.read_bytes() for path in (gallery_file, model_file)]


def test_search_output_escapes_names(model_file, image_directory, cli, tmp_path):
    for name in ("=1+1", "<img onerror=x>", "[bold]\x1b[2J"):
        shutil.copytree(image_directory / "gallery" / "p00", tmp_path / "in" / name)
    index(model_file, tmp_path / "in", tmp_path / "gallery")
    command = "search", tmp_path / "gallery", tmp_path / "in", "--by-person"
    cli(*command, "--csv", tmp_path / "out.csv", "--html", tmp_path / "out.html")
    rows = list(csv.DictReader((tmp_path / "out.csv").read_text("utf-8-sig").splitlines()))
    assert len(rows) == 6 * 3
    assert {row["pid"] for row in rows} == {"'=1+1", "<img onerror=x>", "[bold]\x1b[2J"}
    page = (tmp_path / "out.html").read_text()
    assert "&lt;img onerror=x&gt;" in page
    assert "<img onerror" not in page
    assert r"[bold]\x1b[2J" in cli(*command).out


@pytest.mark.slow
def test_help_and_search_import_neither_torch_nor_scikit_learn(gallery_file, image_directory):
    for arguments in (["--help"], ["search", gallery_file, image_directory / "probes" / "p00" / "1.png"]):
        command = [sys.executable, "-X", "importtime", "-m", "cmae_reid", *arguments]
        lines = subprocess.run(command, capture_output=True, text=True, check=True).stderr.splitlines()
        assert {line.rpartition("|")[2].strip() for line in lines} & {"typer", "torch", "sklearn"} == {"typer"}
