"""Files from every released format open, and give the codes that they gave then."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from cmae_reid import CMAE, Gallery, Matcher
from cmae_reid.data.samples import Sample
from cmae_reid.features.extractor import Extractor
from cmae_reid.model.site.training_filter import check_training_membership
from cmae_reid.serialization.container import FORMAT_VERSION

RELEASED = Path(__file__).parent / "released"
EXPECTED = json.loads((RELEASED / "expected.json").read_text())


def draw_waves(number):
    """An image that depends on no library's drawing or random numbers."""
    y, x, channel = np.mgrid[:128, :48, :3]
    return (128 + 60 * np.sin(y / (5 + number) + channel * number) + 50 * np.cos(x / 4 + number * y / 90)).astype(
        np.uint8
    )


def hash_descriptor(name):
    row = Extractor([name])([draw_waves(3)])[0]
    return np.sin(np.outer(np.arange(1, 5), np.arange(len(row)) ** 2)) @ row / np.linalg.norm(row)


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_released_gallery_and_model_give_recorded_results(version):
    gallery, matcher = (kind.load(RELEASED / f"format-{version}.gallery") for kind in (Gallery, Matcher))
    expected = EXPECTED[f"format-{version}"]
    hits = gallery.search(matcher.encode_probe(draw_waves(3)[::2, ::2]), 3)
    assert hits.pids[0].tolist() == expected["pids"]
    np.testing.assert_allclose(hits.distances[0], expected["distances"], atol=0.01)
    assert matcher.model.params_["dim"] == 4
    repeated = matcher.encode_gallery(draw_waves(int(hits.pids[0, 0])))
    assert gallery.search(repeated, 1).distances[0, 0] < 0.01


@pytest.mark.parametrize("name", ["gog", "stripes", "lomo", "elf", "gabor"])
def test_descriptors_give_released_features(name):
    np.testing.assert_allclose(hash_descriptor(name), EXPECTED[name], atol=0.02)


@pytest.mark.parametrize("name", ["format-3-adapters", "format-3-fusion", "format-3-stage"])
def test_released_backbone_model_gives_same_codes_before_and_after_saving(name, tmp_path):
    expected = EXPECTED[name]
    Matcher.load(RELEASED / f"{name}.cmae").save(tmp_path / "saved")
    for path in (RELEASED / f"{name}.cmae", tmp_path / "saved"):
        matcher = Matcher.load(path)
        assert matcher.encoders.model_id == expected["model_id"]
        np.testing.assert_allclose(matcher.encode_gallery(draw_waves(3))[0], expected["gallery"], atol=2e-3)
        np.testing.assert_allclose(matcher.encode_probe(draw_waves(3)[::8, ::8])[0], expected["probe"], atol=2e-3)


def test_released_stage_model_encodes_raw_features():
    model, expected = CMAE.load(RELEASED / "format-3-stage.cmae"), EXPECTED["format-3-stage"]
    features = np.sin(np.arange(32.0))[None]
    np.testing.assert_allclose(model.encode_gallery(features)[0], expected["raw_gallery"], atol=1e-4)
    np.testing.assert_allclose(model.encode_probe(features)[0], expected["raw_probe"], atol=1e-4)


def test_released_approximate_gallery_keeps_index_and_erasures(tmp_path):
    expected = EXPECTED["format-3-approximate"]
    probes = np.sin(np.outer([6.01, 8.01], np.sqrt(np.arange(2, 10))))
    with Gallery.open(shutil.copy(RELEASED / "format-3-approximate.gallery", tmp_path)) as gallery:
        hits = gallery.search(probes, 3)
        assert (len(gallery), gallery.recall) == (expected["entry_count"], 0.9)
        assert gallery.effort is not None
        assert hits.keys.tolist() == expected["keys"]
        np.testing.assert_allclose(hits.distances, expected["distances"], atol=1e-4)


def test_released_site_model_gives_same_codes_and_transit_times():
    matcher, expected = Matcher.load(RELEASED / "format-4-site.cmae"), EXPECTED["format-4-site"]
    images = [draw_waves(3), draw_waves(3), draw_waves(3)[::4, ::4]]
    codes = matcher.encode_gallery(images, camid=["door", "hall", "yard"])
    np.testing.assert_allclose(codes[:, -8:], expected["codes"], atol=2e-3)
    entries = [Sample("", camid="hall", time=delay) for delay in (30, 300)]
    bonuses = matcher.compute_transit_bonuses([Sample("", camid="door", time=0)], entries)
    np.testing.assert_allclose(bonuses[0], expected["bonuses"], atol=1e-4)


def test_released_gallery_keeps_areas_and_true_matches():
    gallery = Gallery.load(RELEASED / "format-5.gallery")
    assert {entry.area for entry in gallery.entries()} == {128 * 48}
    (matches,) = gallery.read_matcher().true_matches
    assert (matches.probe_view, matches.entry_views) == ((None, 11), [(None, 13)])
    assert np.nanmean(matches.distances) == pytest.approx(EXPECTED["format-5"]["true_distance"], abs=1e-3)


def test_released_site_model_recognises_training_samples():
    matcher = Matcher.load(RELEASED / "format-5-site.cmae")
    features = np.sin(np.outer(np.arange(1, 81), np.sqrt(np.arange(2, 26))))
    codes = matcher.encode_gallery(features, camid=np.arange(80) % 2)
    is_member = check_training_membership(matcher.training_filter, codes)
    assert is_member[:40].all() and is_member[40:].sum() <= 3
