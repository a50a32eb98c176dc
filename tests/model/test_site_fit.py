"""The steps of a site's fit, each tested by its effect on samples that the fit has not seen."""

from dataclasses import replace

import numpy as np
import pytest

from cmae_reid import evaluate, tuning
from cmae_reid.data.feedback import Feedback, MarkedPair
from cmae_reid.data.samples import Sample, Source
from cmae_reid.data.synthetic import draw_pedestrian
from cmae_reid.features.extractor import Extractor
from cmae_reid.model.site import fit as site_fit
from cmae_reid.model.site.fit import _limit_samples, fit_site
from cmae_reid.workflows.evaluate import evaluate as evaluate_model
from cmae_reid.workflows.index import index
from cmae_reid.workflows.search import search

WIDTH, PERSON_COUNT = 8, 100
START_TIME, DELAY_SECONDS, INTERVAL_SECONDS = 1.7e9, 30, 200


def draw_features(seed):
    """Return door and hall features, a row for each person. The hall rotates each pair of values by 45 degrees."""
    rng = np.random.default_rng(seed)
    people = rng.normal(size=(PERSON_COUNT, WIDTH))
    rotation = np.kron(np.eye(WIDTH // 2), np.array([[1, 1], [-1, 1]]) / np.sqrt(2))
    return [rows + 0.1 * rng.normal(size=rows.shape) for rows in (people, people @ rotation)]


@pytest.fixture(scope="module")
def matcher():
    """A model of labelled people, each of whom reaches the hall DELAY_SECONDS after the door."""
    samples = [
        Sample(f"{camid}/{person}", str(person), camid, str(person), START_TIME + INTERVAL_SECONDS * person + delay)
        for camid, delay in (("door", 0), ("hall", DELAY_SECONDS))
        for person in range(PERSON_COUNT)
    ]
    features = np.concatenate(draw_features(seed=0)).astype(np.float32)
    return fit_site(Source(samples, features), None).matcher


def test_camera_maps_improve_matching_across_cameras(matcher):
    door, hall = draw_features(seed=1)
    identity_maps = np.broadcast_to(np.eye(matcher.encoders.maps.shape[1]), matcher.encoders.maps.shape)
    mapped, unmapped = (
        evaluate(
            model.encode_probe(hall, camid="hall"),
            model.encode_gallery(door, camid="door"),
            range(PERSON_COUNT),
            range(PERSON_COUNT),
        ).mean_ap
        for model in (matcher, replace(matcher, encoders=replace(matcher.encoders, maps=identity_maps)))
    )
    assert mapped > unmapped + 0.05


@pytest.fixture
def ambiguous_files(tmp_path):
    """Door entries and hall probes of ten people with nearly equal features. Only their times identify them."""
    rng, pids = np.random.default_rng(2), np.arange(10)
    for camid, delay in (("door", 0), ("hall", DELAY_SECONDS)):
        features = 1 + 0.01 * rng.normal(size=(len(pids), WIDTH))
        times = START_TIME + INTERVAL_SECONDS * pids + delay
        np.savez(tmp_path / camid, features=features, pid=pids, camid=[camid] * len(pids), time=times)
    return tmp_path / "door.npz", tmp_path / "hall.npz"


def test_search_ranks_entry_with_usual_delay_first(matcher, ambiguous_files):
    entries, probes = ambiguous_files
    gallery = index(matcher, entries).gallery

    def count_correct(transit_times):
        results = search(gallery, [probes], k=1, transit_times=transit_times).results
        return sum(result["matches"][0]["pid"] == str(pid) for pid, result in enumerate(results))

    assert count_correct(transit_times=True) == 10
    assert count_correct(transit_times=False) <= 3


def test_evaluate_gains_from_transit_times(matcher, ambiguous_files, tmp_path):
    matcher.save(tmp_path / "model")
    methods = evaluate_model(tmp_path / "model", *ambiguous_files, transit_times=True).results["methods"]
    assert methods["cmae_transit"]["map"]["mean"] == 100
    assert methods["cmae"]["map"]["mean"] < 50


def test_search_accepts_requested_share_of_impostors(matcher, tmp_path):
    entries = draw_features(seed=3)[0]
    impostors = np.concatenate([draw_features(seed)[0] for seed in range(4, 10)])
    np.savez(tmp_path / "entries", features=entries, pid=np.arange(len(entries)), camid=["door"] * len(entries))
    np.savez(tmp_path / "impostors", features=impostors, camid=["door"] * len(impostors))
    gallery = index(matcher, tmp_path / "entries.npz").gallery
    results = search(gallery, [tmp_path / "impostors.npz"], k=1, false_match_rate=0.2).results
    # The rate of one gallery of 100 people has a standard error of 0.04.
    assert 0.1 < np.mean([result["matches"][0]["accepted"] for result in results]) < 0.3


def create_site(track_count, crop_count):
    """Return a site whose track `t` starts at 100 `t` seconds."""
    return Source(
        [
            Sample(f"{track}/{crop}", None, "door", str(track), START_TIME + 100 * track + crop)
            for track, crop in np.ndindex(track_count, crop_count)
        ]
    )


def test_sample_limit_shortens_tracks_before_dropping_any():
    limited = _limit_samples(create_site(10, 20), Feedback(), max_count=60)
    assert np.bincount([int(sample.track) for sample in limited.samples]).tolist() == [6] * 10


def test_sample_limit_keeps_latest_and_marked_tracks():
    feedback = Feedback([MarkedPair(("door", "0"), ("door", "1"), is_same=True)])
    limited = _limit_samples(create_site(10, 20), feedback, max_count=3 * tuning.MIN_SAMPLED_CROPS)
    assert {sample.track for sample in limited.samples} == {"0", "1", "7", "8", "9"}
    assert len(limited) == 5 * tuning.MIN_SAMPLED_CROPS


def test_fit_site_samples_images_over_memory_limit(monkeypatch, caplog):
    extractor = Extractor(["stripes"])
    monkeypatch.setattr(site_fit, "MAX_FEATURE_BYTES", 12 * 4 * extractor.width)
    samples = [
        replace(sample, reader=lambda path: draw_pedestrian(int(path.parent.name), int(path.name)))
        for sample in create_site(3, 6).samples
    ]
    caplog.set_level("INFO", "cmae_reid")
    fitted = fit_site(Source(samples), extractor).matcher
    assert "Over the memory limit: sampling 12 of 18 images." in caplog.messages
    assert fitted.origin["site"].startswith("12 ")
