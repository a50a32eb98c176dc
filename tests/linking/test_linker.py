"""`TrackLinker` on seeded synthetic tracks."""

import doctest
from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.metrics import adjusted_rand_score

from cmae_reid import TrackLinker
from cmae_reid.arrays import l2_normalise
from cmae_reid.data.feedback import Constraints
from cmae_reid.data.samples import Sample
from cmae_reid.data.tracks import Tracks
from cmae_reid.errors import InputError
from cmae_reid.linking import linker
from cmae_reid.linking.transit_times import fit_transit_times


def draw_crops(people, crop_count=4, seed=0):
    """Return well-separated (tracks × crop_count, 64) codes."""
    rng = np.random.default_rng(seed)
    means = rng.normal(size=(max(people) + 1, 64))[people] + 0.4 * rng.normal(size=(len(people), 64))
    return means.repeat(crop_count, axis=0) + 0.5 * rng.normal(size=(len(people) * crop_count, 64))


def test_docstring_example_holds():
    results = doctest.testmod(linker)
    assert results.attempted and not results.failed


@pytest.mark.parametrize("noise", [0.2, 0.6])
def test_link_tracks_finds_people_without_times(draw_site, noise):
    codes, tracks, people = draw_site(60, noise)
    assert adjusted_rand_score(TrackLinker(use_times=False).link_tracks(codes, tracks).people, people) > 0.95


@pytest.mark.parametrize("person_count", [2, 25, 400])
def test_people_who_pass_once_stay_apart(person_count):
    people = np.arange(person_count)
    fitted = TrackLinker().fit(draw_crops(people), camid=people.repeat(4) % 3, track=people.repeat(4))
    assert len(set(fitted.labels_)) == person_count
    assert 0.95 * person_count <= fitted.person_count_.estimate <= fitted.person_count_.upper == person_count


@pytest.mark.parametrize(("track_count", "visitor_count"), [(2, 0), (4, 0), (30, 0), (4, 40), (30, 40), (500, 40)])
def test_person_with_many_tracks_is_one_person(track_count, visitor_count):
    people = np.array([0] * track_count + list(range(1, visitor_count + 1)) * 2)
    rows = np.arange(len(people)).repeat(4)
    labels = TrackLinker().fit_predict(draw_crops(people), camid=rows % 3, track=rows)
    assert adjusted_rand_score(labels, people[rows]) == 1


@pytest.mark.parametrize("seed", range(5))
def test_link_tracks_obeys_overlaps_labels_and_feedback(draw_site, seed):
    codes, tracks, _ = draw_site(40, seed=seed)
    rng = np.random.default_rng(seed)
    start_times = rng.uniform(0, 100, len(tracks))
    labels = np.full(len(tracks), -1)
    labels[[30, 31, 60]] = 0, 1, 0
    tracks = replace(tracks, cameras=rng.integers(2, size=len(tracks)), labels=labels)
    start_times[[0, 9, 30, 60]] = 200, 300, 400, 500
    tracks = replace(tracks, start_times=start_times, end_times=start_times + 20)
    people = TrackLinker().link_tracks(codes, tracks, Constraints(np.array([[0, 9]]), np.array([[3, 4]]))).people
    assert people[0] == people[9] and people[30] == people[60]
    assert people[3] != people[4] and people[30] != people[31]
    linked = [(a, b) for a, b in combinations(range(len(tracks)), 2) if people[a] == people[b]]
    assert len(linked) > 40
    for a, b in linked:
        assert tracks.cameras[a] != tracks.cameras[b] or abs(start_times[a] - start_times[b]) > 20


def test_link_tracks_leaves_unlike_track_alone(draw_site):
    codes, tracks, _ = draw_site(40, noise=0.2)
    codes[0] = l2_normalise(np.random.default_rng(1).normal(size=32))
    links = TrackLinker(use_times=False).link_tracks(codes, tracks)
    assert np.count_nonzero(links.people == links.people[0]) == 1


def test_transit_times_help_and_ignore_clock_offsets(draw_site):
    codes, tracks, people = draw_site(200, noise=1.1)
    offsets = 5000.0 * tracks.cameras
    shifted = replace(tracks, start_times=tracks.start_times + offsets, end_times=tracks.end_times + offsets)
    without, timed, offset = (
        adjusted_rand_score(TrackLinker(use_times=use_times).link_tracks(codes, own).people, people)
        for own, use_times in ((tracks, False), (tracks, True), (shifted, True))
    )
    assert timed > without + 0.15
    assert offset == pytest.approx(timed, abs=0.05)


def test_model_transit_times_find_links_on_sparse_site(draw_site):
    def shift_clocks(tracks):
        times = tracks.times + 5000.0 * tracks.cameras
        return replace(tracks, start_times=times, end_times=times)

    _, training_tracks, training_people = draw_site(200, seed=1)
    table = fit_transit_times(training_people, shift_clocks(training_tracks))
    codes, tracks, people = draw_site(200, noise=1.0)
    rows = np.flatnonzero((people < 10) | (tracks.cameras == people % 3))
    times = shift_clocks(tracks).times
    columns = {"camid": tracks.cameras[rows], "time": times[rows]}
    without, with_table = (
        adjusted_rand_score(TrackLinker(transit_times=own).fit_predict(codes[rows], **columns), people[rows])
        for own in (None, table)
    )
    assert with_table > max(without + 0.2, 0.75)


def test_regular_is_linked_next_day_and_look_alike_is_not(draw_site):
    codes, tracks, _ = draw_site(100, noise=0.3)
    originals, cosines = codes[[0, 1, 3, 6]], np.array([[0.95], [0.95], [0.55], [0.55]])
    noise = np.random.default_rng(1).normal(size=(4, 32))
    noise = l2_normalise(noise - np.vecdot(noise, originals)[:, None] * originals)
    added = cosines * originals + np.sqrt(1 - cosines**2) * noise
    times = np.append(tracks.times, tracks.times[[0, 1, 3, 6]] + [86_400, 86_400, 86_400, 20])
    labels = TrackLinker().fit_predict(np.vstack([codes, added]), camid=[*tracks.cameras, 0, 1, 0, 0], time=times)
    assert (labels[-4:] == labels[[0, 1, 3, 6]]).tolist() == [True, True, False, True]


def test_min_probability_only_splits_people_and_keeps_estimate(draw_site):
    codes, tracks, _ = draw_site(100, noise=1)
    loose, default, strict = (TrackLinker(value, False).link_tracks(codes, tracks) for value in (0.1, 0.5, 0.9))
    for coarse, fine in ((loose, default), (default, strict)):
        assert coarse.people.max() + 10 < fine.people.max()
        assert len(set(zip(coarse.people, fine.people, strict=True))) == fine.people.max() + 1
        assert coarse.person_count == fine.person_count


@pytest.mark.parametrize("has_track_names", [True, False])
def test_row_order_changes_nothing(draw_site, has_track_names):
    codes, tracks, _ = draw_site(200, noise=1.1)
    columns = {"camid": tracks.cameras, "time": tracks.times} | ({"track": np.arange(600)} if has_track_names else {})
    order = np.random.default_rng(0).permutation(600)
    expected = TrackLinker().fit(codes, **columns)
    actual = clone(expected).fit(codes[order], **{name: values[order] for name, values in columns.items()})
    np.testing.assert_array_equal(actual.labels_, expected.labels_[order])
    np.testing.assert_array_equal(actual.probabilities_, expected.probabilities_[order])


@pytest.mark.parametrize("second_half_delay", [0, 86_400])
def test_track_of_two_people_is_split_at_switch_or_gap(second_half_delay):
    people = np.arange(60) // 2
    track, camid, times = np.arange(60).repeat(4), (np.arange(60) % 2).repeat(4), 1.7e9 + np.arange(240) * 1.5
    track[8:12], times[8:12] = 0, times[4:8] + second_half_delay
    labels = TrackLinker().fit_predict(draw_crops(people), camid=camid, track=track, time=times)
    assert adjusted_rand_score(labels, people.repeat(4)) == 1


@pytest.mark.parametrize("track_count", [1, 2, 3])
def test_link_tracks_accepts_tiny_sites(draw_site, track_count):
    codes = draw_site()[0][:track_count]
    tracks = Tracks.from_samples([Sample(str(row), camid=str(row)) for row in range(track_count)])
    links = TrackLinker().link_tracks(codes, tracks)
    assert len(links.people) == track_count and np.isfinite(links.scores).all()


@pytest.mark.parametrize("codes", [np.zeros((20, 8)), np.ones((20, 8))])
def test_identical_codes_give_finite_probabilities(codes):
    assert np.isfinite(TrackLinker().fit(codes).probabilities_).all()


@pytest.mark.parametrize(
    ("parameters", "columns", "message"),
    [
        ({"min_probability": 50}, {}, "above 0 and below 1"),
        ({}, {"track": [1, 2]}, r"track has shape \(2,\) for 10001 rows"),
        ({}, {"camid": range(10_001)}, "10,001 cameras"),
        ({}, {"time": "soon"}, "not a time"),
    ],
)
def test_fit_refuses_bad_arguments(parameters, columns, message):
    with pytest.raises(InputError, match=message):
        TrackLinker(**parameters).fit(np.ones((10_001, 2)), **columns)
