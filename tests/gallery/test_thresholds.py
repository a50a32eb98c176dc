"""A gallery's threshold, against the rates that it gives on fresh synthetic impostors."""

import numpy as np
import pytest

from cmae_reid import CMAE, CMAEError, Gallery, Matcher, tuning
from cmae_reid.arrays import l2_normalise
from cmae_reid.gallery import thresholds
from cmae_reid.gallery.score_normaliser import ScoreNormaliser
from cmae_reid.gallery.search import describe_drift
from cmae_reid.stores.entries import Entry
from cmae_reid.workflows.index import index
from cmae_reid.workflows.search import search

DIM = 24


def draw_crops(rng, identities, count, noise=0.5):
    """(people × count, DIM) codes of unit length."""
    return l2_normalise(identities.repeat(count, axis=0) + noise * rng.normal(size=(len(identities) * count, DIM)))


def build_gallery(rng, identities, entries_each=4, noise=0.5, named=True):
    people, gallery = np.arange(len(identities)).repeat(entries_each), Gallery(DIM)
    cameras, keys = np.arange(len(people)) // 2 % 2, map(str, range(len(people)))
    gallery.add(draw_crops(rng, identities, entries_each, noise), keys, people if named else None, cameras, people)
    return gallery


def measure_false_match_rate(rng, gallery, crop_count=1, noise=0.5, **options):
    impostors = draw_crops(rng, rng.normal(size=(500, DIM)), crop_count, noise)
    tracks = np.arange(500).repeat(crop_count)
    return gallery.search(impostors, 1, tracks=tracks, false_match_rate=0.1, **options).accepted.mean()


@pytest.mark.parametrize(
    ("person_count", "options"),
    [
        (30, {}),
        (150, {}),
        (150, {"crop_count": 2}),
        (150, {"crop_count": 20}),
        (150, {"camid": 1}),
        (150, {"own_camid": 0}),
    ],
)
def test_threshold_gives_requested_false_match_rate(person_count, options):
    rngs = [np.random.default_rng([person_count, seed]) for seed in range(8)]
    galleries = [build_gallery(rng, rng.normal(size=(person_count, DIM))) for rng in rngs]
    rates = [measure_false_match_rate(rng, gallery, **options) for rng, gallery in zip(rngs, galleries, strict=True)]
    assert 0.05 < np.mean(rates) < 0.12


@pytest.mark.parametrize("entries_each", [1, 4])
def test_threshold_holds_without_names(entries_each):
    rates, found = [], []
    for rng in map(np.random.default_rng, range(6)):
        identities = rng.normal(size=(100, DIM))
        gallery = build_gallery(rng, identities, entries_each, noise=0.3, named=False)
        rates.append(measure_false_match_rate(rng, gallery, noise=0.3))
        found.append(gallery.search(draw_crops(rng, identities, 1, 0.3), 1, false_match_rate=0.1).accepted.mean())
    assert np.mean(rates) < 0.12 and np.mean(found) > 0.9


def test_score_is_cosine_less_part_of_next_people_cosine():
    rng = np.random.default_rng(0)
    people = rng.integers(30, size=200)
    codes, probe = l2_normalise(rng.normal(size=(200, DIM))), 0.7 * l2_normalise(rng.normal(size=(1, DIM)))
    cosines = codes @ probe[0] / 0.7
    _, second, third, *_ = sorted((cosines[people == person].max() for person in range(30)), reverse=True)
    weight = tuning.PROBE_HUB_WEIGHT * 30 / (30 + tuning.HALF_HUB_WEIGHT_PEOPLE)
    entries = [Entry(str(row), str(person)) for row, person in enumerate(people)]
    offsets, scales = ScoreNormaliser(entries, codes).compute_affine(probe)
    scores = (offsets - np.square(codes - probe).sum(axis=1)) / scales
    np.testing.assert_allclose(scores, cosines - weight * (second + third) / 2, atol=1e-5)


def test_threshold_follows_additions_and_removals():
    rng = np.random.default_rng(0)
    gallery, probes = build_gallery(rng, rng.normal(size=(40, DIM))), draw_crops(rng, rng.normal(size=(50, DIM)), 1)
    small = gallery.compute_thresholds(probes, 0.1).distances
    keys = [f"new{number}" for number in range(900)]
    gallery.add(draw_crops(rng, rng.normal(size=(900, DIM)), 1), keys, keys)
    assert gallery.compute_thresholds(probes, 0.1).distances.mean() < 0.95 * small.mean()
    assert measure_false_match_rate(rng, gallery) < 0.13
    gallery.remove(keys)
    np.testing.assert_allclose(gallery.compute_thresholds(probes, 0.1).distances, small, atol=1e-4)


@pytest.mark.parametrize("unit_length", [True, False])
def test_track_threshold_depends_only_on_code(draw_rows, unit_length):
    model = CMAE(noise=0.1, dim=6, unit_length=unit_length).fit(*draw_rows(people=150))
    rows, _, probe_rows, pids, _ = draw_rows(people=60, shots=4, first=200)
    matcher = Matcher(model.encoders_, probe_codes=np.asarray(model.encode_probe(draw_rows(people=150)[2])))
    gallery = Gallery(matcher.dim)
    gallery.add(matcher.encode_gallery(rows), map(str, range(len(rows))), pids)
    tracks = [matcher.encode_track(probe_rows[pids == pid]) for pid in np.unique(pids)]
    expected = gallery.search(matcher.encode_probe(probe_rows), tracks=pids, false_match_rate=0.1).thresholds
    separate = [gallery.search(track, false_match_rate=0.1).thresholds[0] for track in tracks]
    np.testing.assert_allclose(separate, expected, atol=1e-3)
    np.testing.assert_allclose(
        gallery.search(np.concatenate(tracks), false_match_rate=0.1).thresholds, expected, atol=1e-3
    )


def test_plain_track_means_keep_requested_false_match_rate():
    rates = []
    for rng in map(np.random.default_rng, range(4)):
        gallery = build_gallery(rng, rng.normal(size=(150, DIM)), noise=1)
        means = draw_crops(rng, rng.normal(size=(500, DIM)), 4, noise=1).reshape(500, 4, DIM).mean(axis=1)
        rates.append(gallery.search(means, 1, false_match_rate=0.1).accepted.mean())
    assert 0.04 < np.mean(rates) < 0.12


def test_saved_calibration_is_reused_until_gallery_changes(tmp_path, monkeypatch):
    monkeypatch.setattr(thresholds, "MIN_ENTRIES", 100)
    monkeypatch.setattr("cmae_reid.gallery.gallery.MIN_ENTRIES", 100)
    rng = np.random.default_rng(0)
    gallery, probes = build_gallery(rng, rng.normal(size=(100, DIM))), draw_crops(rng, rng.normal(size=(5, DIM)), 1)
    expected = gallery.compute_thresholds(probes, 0.1).distances
    gallery.save_threshold_calibration()
    gallery.save(tmp_path / "gallery")
    monkeypatch.setattr(thresholds, "run_impostor_searches", None)
    with Gallery.open(tmp_path / "gallery") as reopened:
        np.testing.assert_allclose(reopened.compute_thresholds(probes, 0.1).distances, expected, atol=1e-4)
        reopened.remove(pids=range(20))
        with pytest.raises(TypeError, match="not callable"):
            reopened.compute_thresholds(probes, 0.1)


@pytest.mark.parametrize(
    ("rate", "message"), [(0.01, "needs 99 people"), (0, "between 0 and 1"), (5, "between 0 and 1")]
)
def test_threshold_refuses_unsupported_rate(rate, message):
    rng = np.random.default_rng(0)
    with pytest.raises(CMAEError, match=message):
        build_gallery(rng, rng.normal(size=(20, DIM))).search(np.ones((1, DIM)), false_match_rate=rate)


@pytest.mark.slow
def test_python_track_threshold_equals_search(model_file, image_directory, tmp_path):
    index(model_file, image_directory / "gallery", tmp_path / "gallery")
    track = image_directory / "probes" / "p03"
    (result,) = search(tmp_path / "gallery", [track], layout="{track}", by_track=True, false_match_rate=0.1).results
    code = Matcher.load(model_file).encode_track(sorted(track.iterdir()))
    hits = Gallery.load(tmp_path / "gallery").search(code, false_match_rate=0.1)
    assert hits.thresholds[0] == pytest.approx(result["threshold"], abs=1e-4)
    assert hits.accepted[0].tolist() == [match["accepted"] for match in result["matches"]]
    assert result["verdict"] == "match"


@pytest.mark.slow
def test_drift_is_reported_after_change_of_camera(model_file, image_directory):
    from cmae_reid.data.images import read_image

    matcher, images = Matcher.load(model_file), list(map(read_image, image_directory.glob("probes/*/1.png")))
    assert describe_drift(matcher, matcher.encode_probe(images)) is None
    infrared = [image.mean(axis=2, keepdims=True).repeat(3, axis=2).astype(np.uint8) for image in images]
    assert "camera has changed" in describe_drift(matcher, matcher.encode_probe(infrared))
