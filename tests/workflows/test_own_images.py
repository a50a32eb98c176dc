"""fit, index and search."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image
from scipy.spatial.distance import cdist

from cmae_reid import CMAE, CMAEError, Gallery, Matcher
from cmae_reid.data.degrade import Degradation, degrade_sample
from cmae_reid.data.images import read_image
from cmae_reid.data.samples import Sample, Source
from cmae_reid.features.extractor import Extractor
from cmae_reid.model.domains import features
from cmae_reid.model.domains.fit import fit_matchers
from cmae_reid.workflows.fit import fit
from cmae_reid.workflows.index import index
from cmae_reid.workflows.search import search


@pytest.mark.slow
def test_fit_index_and_search_on_pku_reid(root, cli, tmp_path):
    paths = sorted((root / "pku_reid" / "images").glob("*_[1357].png"))
    training = sorted({path.name[:3] for path in paths})[:37]
    for path in paths:
        person, camera, _ = path.stem.split("_")
        target = tmp_path / ("train" if person in training else "test") / camera / person / path.name
        target.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(Degradation(6 if camera == "02" else 1).shrink(read_image(path))).save(target)
    model, gallery = tmp_path / "model", tmp_path / "gallery"
    fitted = cli("fit", "--gallery", tmp_path / "train/01", "--probes", tmp_path / "train/02", "--out", model)
    assert all(message in fitted.out for message in ("148 images, 37 people", "by about 6", "Cross-validated"))
    assert cli("index", model, tmp_path / "test/01", "--layout", "{person}", "--out", gallery).status == 0
    results = json.loads(cli("search", gallery, tmp_path / "test/02", "-k", 3, "--json").out)
    assert [len(result["matches"]) for result in results] == [3] * 148
    assert (
        np.mean([f"/{result['matches'][0]['pid']}/" in result["probe"] for result in results]) > 0.5
    )  # Unadapted: 0.14.
    assert model.stat().st_size < 100e6


@pytest.mark.slow
def test_fit_from_manifest_equals_directories(image_directory, model_file):
    rows = [
        f"{path};{path.parts[-3].rstrip('s')};{path.parent.name}" for path in sorted(image_directory.rglob("*.png"))
    ]
    (image_directory / "list.csv").write_text("\n".join(["Path;Role;PID", *rows]))
    fitted = fit(manifest=image_directory / "list.csv")
    assert fitted.matcher.encoders.model_id == Matcher.load(model_file).encoders.model_id
    assert fitted.estimate.methods["cmae"]["map"] > fitted.estimate.methods["none"]["map"]


def test_fit_reports_name_in_two_spellings(image_directory, tmp_path):
    shutil.copytree(image_directory / "probes" / "p00", tmp_path / "P00")
    with pytest.raises(CMAEError, match="'p00' and 'P00'"):
        fit(image_directory / "gallery", tmp_path)


def test_fit_without_probes_gets_threshold_from_gallery(image_directory, cli, tmp_path):
    for path in image_directory.glob("gallery/*/0.png"):
        shutil.copy(path, tmp_path / f"{path.parent.name}.png")
    result = cli("fit", "--gallery", tmp_path, "--scale", 4, "--out", tmp_path / "model", "model.dim=20")
    assert all(message in result.out for message in ("24 unlabelled", "shrunk by 4"))
    cli("index", tmp_path / "model", tmp_path, "--out", tmp_path / "gallery")
    assert Gallery.load(tmp_path / "gallery").dim == 20
    result = cli("search", tmp_path / "gallery", image_directory / "probes" / "p00", "--false-match-rate", 0.1)
    assert result.status == 0 and "threshold" in result.out


def test_fit_samples_and_reports_excess_images(image_directory, monkeypatch, caplog):
    monkeypatch.setattr(features, "MAX_FEATURE_BYTES", 78 * 16_384 * 4)
    caplog.set_level("INFO", "cmae_reid")
    fit(image_directory / "gallery", image_directory / "probes", descriptors=["stripes"])
    assert any("sampling 26 gallery images and 26 probes" in line for line in caplog.messages)


@pytest.mark.slow
def test_fit_on_cuhk03_features_meets_false_match_rate(cuhk03, cli, tmp_path):
    def save_features(name, features, rows):
        np.savez(tmp_path / name, features=features[rows], pid=cuhk03.pid[rows])
        return tmp_path / f"{name}.npz"

    near, train = cuhk03.camid == 0, cuhk03.train
    enrolled = np.isin(cuhk03.pid, np.unique(cuhk03.pid[~train])[:50])
    sets = ("gallery", cuhk03.high, near), ("bridge", cuhk03.low_mixed, near), ("probes", cuhk03.low_mixed, ~near)
    flags = [f"--{name}={save_features(name, features, domain & train)}" for name, features, domain in sets]
    assert cli("fit", *flags, "--out", tmp_path / "model").status == 0
    index(tmp_path / "model", save_features("enrolled", cuhk03.high, near & enrolled), tmp_path / "index")
    impostors = save_features("strangers", cuhk03.low_mixed, ~near & ~train & ~enrolled)
    found = search(tmp_path / "index", [impostors], k=1, false_match_rate=0.1)
    assert 0.06 < np.mean([result["matches"][0]["accepted"] for result in found.results]) < 0.1


def test_matcher_accepts_paths_arrays_and_pillow_images(image_directory, model_file):
    matcher, path = Matcher.load(model_file), image_directory / "probes" / "p03" / "1.png"
    codes = matcher.encode_probe([path, str(path), read_image(path), Image.open(path)])
    np.testing.assert_allclose(codes, matcher.encode_probe(path).repeat(4, axis=0), atol=1e-4)
    assert matcher.encode_gallery([]).shape == (0, matcher.dim)
    assert matcher.model.params_ == CMAE.load(model_file).params_
    with pytest.raises(CMAEError, match="RGB bytes"):
        matcher.encode_probe([np.zeros((9, 9, 3))])


@pytest.mark.slow
def test_fit_does_not_pair_track_ids_across_domains(image_directory, cli, tmp_path):
    shutil.copytree(image_directory / "gallery", tmp_path / "gallery")
    for number, person in enumerate(np.random.default_rng(0).permutation(sorted(image_directory.glob("probes/*")))):
        shutil.copytree(person, tmp_path / "probes" / f"p{number:02}")
    command = (
        "fit",
        "--gallery",
        tmp_path / "gallery",
        "--probes",
        tmp_path / "probes",
        "features.descriptors=[stripes]",
    )
    unlabelled, labelled = (
        cli(*command, "--out", tmp_path / "a"),
        cli(*command, "--layout", "{track}", "--out", tmp_path / "b"),
    )
    assert ("no better than chance" in unlabelled.err, labelled.err) == (True, "")
    assert all("without labels, but with tracks" in result.out for result in (unlabelled, labelled))
    assert "--backbone omz-0277" in labelled.out
    first, second = (Matcher.load(tmp_path / name) for name in "ab")
    assert first.encoders.model_id == second.encoders.model_id
    assert first.true_matches == second.true_matches == []


@pytest.mark.slow
def test_later_enrolment_keeps_matches_of_training_people(root):
    paths = sorted((root / "pku_reid" / "images").glob("*_[1357].png"))
    gallery, probes = ([Sample(str(p), p.name[:3]) for p in paths if p.name[4:6] == camera] for camera in ("01", "02"))
    probes, in_training = (
        [degrade_sample(sample, 6) for sample in probes],
        np.random.default_rng(0).permutation(74) < 40,
    )
    sharp = [sample for row, sample in enumerate(gallery) if in_training[row // 4]]
    seen = [sample for row, sample in enumerate(probes) if in_training[row // 4] and row % 4]
    matcher = fit_matchers(Source(sharp), Source(seen), Extractor(), [CMAE()])[0].matcher
    nearest = cdist(matcher.encode_probe(probes[::4]), matcher.encode_gallery(gallery)).argmin(axis=1)
    right = nearest // 4 == np.arange(74)
    assert right[in_training].mean() >= right[~in_training].mean() > 0.5
