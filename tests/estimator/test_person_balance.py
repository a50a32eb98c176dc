"""No array of a site model identifies a person, whatever the linker found."""

from dataclasses import replace

import numpy as np
import pytest

from cmae_reid.arrays import l2_normalise
from cmae_reid.data.samples import Sample, Source
from cmae_reid.data.tracks import Tracks
from cmae_reid.estimator.person_balance import PersonBalance
from cmae_reid.model.site.fit import fit_site
from cmae_reid.model.site.self_training import create_cohort, fit_linked_encoders

WIDTH = 128
VISITORS = [(person, (person + step) % 3) for person in range(1, 61) for step in range(2)]
"""The person and the camera of each track. Person 0 is the one whom a model must not hold."""


def create_site(sightings, crop_counts=3, spreads=(1, 1, 1, 1)):
    """Return features, samples and each track's person. `spreads` scales the variation within each camera."""
    rng, (people, cameras) = np.random.default_rng(0), np.array(sightings).T
    indices = np.arange(len(people)).repeat(crop_counts)
    means = rng.normal(size=(people.max() + 1, WIDTH))[people] + 0.4 * rng.normal(size=(len(people), WIDTH))
    features = means[indices] + 0.8 * rng.normal(size=(len(indices), WIDTH))
    features *= np.take(spreads, cameras[indices, None])
    features += 0.5 * rng.normal(size=(4, WIDTH))[cameras[indices]]
    samples = [Sample(str(row), None, str(cameras[track]), str(track)) for row, track in enumerate(indices)]
    return features.astype(np.float32), samples, people


def create_split_balance(features, tracks):
    """Return the balance after the worst linking, in which every track is a person."""
    return PersonBalance.from_samples(features, tracks.sample_tracks, tracks.cameras, np.arange(len(tracks)))


def compute_max_cosine(rows, vector):
    return np.abs(l2_normalise(rows) @ l2_normalise(vector)).max()


@pytest.mark.parametrize(
    ("sightings", "crop_count"),
    [
        ([(0, index % 3) for index in range(80)], 3),
        ([(0, index % 3) for index in range(1200)], 3),
        ([(0, 3)], 3),
        ([(0, 3)] * 60, 3),
        ([(0, 3)] * 60 + [(person, 3) for person in range(1, 13)], 3),
        ([(0, 0)], 1000),
    ],
    ids=["frequent", "most_of_site", "only_track", "own_camera", "most_of_camera", "long_track"],
)
def test_site_arrays_identify_nobody(sightings, crop_count):
    features, samples, people = create_site(VISITORS + sightings, [3] * len(VISITORS) + [crop_count] * len(sightings))
    tracks = Tracks.from_samples(samples)
    balance, is_own = create_split_balance(features, tracks), people[tracks.sample_tracks] == 0
    encoders = fit_linked_encoders(features, [WIDTH], tracks, balance, has_embedding=False, dim=WIDTH)

    means, own_features = encoders.normaliser.means, features[is_own].mean(axis=0) - features[~is_own].mean(axis=0)
    assert compute_max_cosine(np.vstack([means[:-1] - means[-1], means[-1]]), own_features) < 0.7
    assert compute_max_cosine(encoders.projection.T, own_features) < 0.7

    # A mixture of three people has a cosine of about 0.7 to each, and one with two crops of a person over 0.8.
    codes = np.asarray(encoders.encode_probe(features[is_own], tracks.sample_cameras[is_own]))
    assert compute_max_cosine(create_cohort(encoders, features, balance), codes.mean(axis=0)) < 0.8


def test_camera_with_few_people_gets_site_mean_and_identity_map():
    features, samples, people = create_site(VISITORS + [(person, 3) for person in (1, 2, 3)] * 10)
    tracks = Tracks.from_samples(samples)
    balance = replace(create_split_balance(features, tracks), people=people)
    encoders = fit_linked_encoders(features, [WIDTH], tracks, balance, has_embedding=False, dim=16)
    np.testing.assert_array_equal(encoders.normaliser.means[3], encoders.normaliser.means[-1])
    assert [np.array_equal(camera_map, np.eye(16)) for camera_map in encoders.maps] == [False] * 3 + [True] * 2


def test_site_of_few_people_saves_nothing_of_them():
    models = []
    for first_person in (0, 3):
        features, samples, people = create_site([(first_person + index % 3, index % 2) for index in range(30)])
        samples = [replace(sample, pid=str(people[int(sample.track)])) for sample in samples]
        models.append(fit_site(Source(samples, features), None).matcher)
    assert not models[0].encoders.normaliser.means.any() and not len(models[0].probe_codes)
    np.testing.assert_array_equal(*(model.encoders.projection for model in models))


def test_ordinary_site_keeps_every_sample_despite_blurred_camera():
    features, samples, _ = create_site(VISITORS, spreads=(1, 1, 0.5, 1))
    balance = create_split_balance(features, Tracks.from_samples(samples))
    for by_camera in (False, True):
        assert balance.select_samples(by_camera).all()
        assert (balance.compute_track_weights(by_camera) == 1).all()
