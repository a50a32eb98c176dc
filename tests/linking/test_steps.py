"""Each step of linking against an independent oracle, on seeded synthetic tracks."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest
from scipy.cluster.hierarchy import cophenet, fcluster, linkage
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import squareform
from sklearn.metrics import adjusted_rand_score
from sklearn.metrics.cluster import contingency_matrix, pair_confusion_matrix

from cmae_reid.data.samples import Sample
from cmae_reid.data.tracks import Tracks
from cmae_reid.linking import neighbours, track_graph
from cmae_reid.linking.agglomeration import agglomerate_tracks
from cmae_reid.linking.delay_prior import compute_component_ratios
from cmae_reid.linking.metrics import find_right_assignments, score_links
from cmae_reid.linking.track_graph import TrackGraph
from cmae_reid.linking.transit_times import fit_transit_times
from cmae_reid.linking.visits import list_flows, list_visits

NO_PAIRS = np.empty((0, 2), np.int64)


def create_complete_graph(codes, tracks):
    edges = np.column_stack(np.triu_indices(len(codes), 1)).astype(np.int32)
    return TrackGraph.from_codes(codes, tracks.cameras, np.arange(len(codes)), edges)


def create_tracks(*spans):
    """Each span is a camera, and a start and an end in seconds after a whole day."""
    return Tracks.from_samples(
        [
            Sample(
                "", camid=camid, track=str(track), start_time=86_400 * 20_000 + start, end_time=86_400 * 20_000 + end
            )
            for track, (camid, start, end) in enumerate(spans)
        ]
    )


def test_graph_score_is_standardised_distance_over_levels(draw_site, monkeypatch):
    monkeypatch.setattr(track_graph, "PRIOR_REFERENCES", 0)
    monkeypatch.setattr(track_graph, "CAMERA_MEAN_REFERENCES", 1e9)
    codes, tracks, _ = draw_site()
    distances = 1 - codes @ codes.T
    levels = np.sort(distances, axis=1)[:, 5:15].mean(axis=1)
    scores = squareform(1 - distances / np.sqrt(np.outer(levels, levels)), checks=False)
    expected = (scores - np.median(scores)) / (np.quantile(scores, 0.9) - np.median(scores))
    graph = create_complete_graph(codes, tracks)
    np.testing.assert_allclose(graph.compute_scores(*graph.edges.T), expected, atol=1e-4)


@pytest.mark.parametrize("seed", range(4))
def test_agglomeration_equals_scipy_average_linkage(draw_site, seed):
    codes, tracks, _ = draw_site(noise=1.2, seed=seed)
    graph = create_complete_graph(codes, tracks)
    bonuses = np.random.default_rng(seed).uniform(0, 0.1, len(graph.edges))
    expected = linkage(10.0 - graph.compute_scores(*graph.edges.T) - bonuses, "average")
    tree = agglomerate_tracks(graph, tracks, np.arange(len(tracks)), NO_PAIRS, bonuses, -10)
    np.testing.assert_allclose(np.sort(10 - tree.heights), expected[:, 2], atol=1e-5)
    np.testing.assert_allclose(10 - tree.heights[tree.find_merges(graph.edges)], cophenet(expected), atol=1e-5)
    for threshold in (0.5, 1.5, 2):
        people = tree.find_roots(tree.heights >= threshold, 1 - 1e-6)[tree.groups]
        assert adjusted_rand_score(people, fcluster(expected, 10 - threshold, "distance")) == 1


@pytest.mark.parametrize("seed", range(5))
def test_cut_has_greatest_gain_of_all_cuts(draw_site, seed):
    codes, tracks, _ = draw_site(3, noise=1.2, seed=seed)
    graph = create_complete_graph(codes, tracks)
    tree = agglomerate_tracks(graph, tracks, np.arange(9), NO_PAIRS, np.zeros(len(graph.edges)), -100)
    probabilities = np.random.default_rng(seed).random(8)
    cuts = [np.array([True] * 9 + list(kept)) for kept in product([False, True], repeat=8)]
    best = max(
        (cut for cut in cuts if cut[tree.children[cut[9:]]].all()), key=lambda cut: cut[9:] @ (probabilities - 0.5)
    )
    roots = tree.find_roots(probabilities, 0.5)
    assert (roots[tree.children[:, 0]] == roots[tree.children[:, 1]]).tolist() == best[9:].tolist()


def test_approximate_neighbours_include_most_true_pairs(draw_site, monkeypatch):
    monkeypatch.setattr(neighbours, "LIST_SIZE", 40)
    codes, _, people = draw_site(600, noise=0.3)
    edges = np.unique(np.sort(neighbours.find_neighbour_pairs(codes, 24), axis=1), axis=0)
    edges = edges[edges[:, 0] != edges[:, 1]]
    assert np.count_nonzero(people[edges[:, 0]] == people[edges[:, 1]]) > 0.98 * 3 * 600


def test_transit_times_peak_at_true_delay_and_need_evidence(draw_site):
    _, tracks, people = draw_site(200)
    prior = fit_transit_times(people, tracks)
    delays = np.arange(-200.0, 200)
    assert delays[prior.compute_ratios(np.array(0), np.array(0.0), np.array(2), delays).argmax()] == pytest.approx(
        80, abs=6
    )
    shuffled = np.random.default_rng(0).permutation(tracks.times)
    assert fit_transit_times(people, replace(tracks, start_times=shuffled, end_times=shuffled)) is None
    assert fit_transit_times(people, tracks.without_times()) is None


def test_delay_ratios_average_one_over_all_pairs_with_sampled_background(draw_site):
    _, tracks, people = draw_site(300)
    all_pairs = np.column_stack(np.triu_indices(len(tracks), 1))
    ratios, _, _ = compute_component_ratios(tracks, [fit_transit_times(people, tracks)], all_pairs)
    np.testing.assert_allclose(ratios.mean(axis=0, dtype=float), np.ones(9), atol=0.06)


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ((0.5, 10.2), (10.2, 20), True),
        ((1, 10), (10, 20), False),  # Whole seconds: one may have ended at 10.1, and the other started at 10.9.
        ((1, 11), (10, 20), True),
        ((0, 60), (60, 120), False),
        ((60, 60), (60, 60), False),
        ((0, 300), (120, 120), True),
        ((0, 0), (0, 0), False),
    ],
)
def test_overlap_is_certain_at_resolution_of_times(first, second, expected):
    tracks = create_tracks(("door", *first), ("door", *second), ("hall", *second))
    assert tracks.are_simultaneous(np.array([0, 1, 0]), np.array([1, 0, 2])).tolist() == [expected, expected, False]


def test_tracks_without_times_overlap_by_frames_of_one_video():
    spans = [("a.mp4", 1, 20), ("a.mp4", 20, 30), ("a.mp4", 31, 40), ("b.mp4", 1, 40)]
    tracks = Tracks.from_samples([Sample("", camid="door", frame_span=span) for span in spans])
    assert tracks.are_simultaneous(np.zeros(3, int), np.arange(1, 4)).tolist() == [True, False, False]


@pytest.mark.parametrize("seed", range(5))
def test_link_scores_equal_sklearn_and_dense_assignment(seed):
    rng = np.random.default_rng(seed)
    true_people = rng.integers(15, size=60)
    people = np.where(rng.random(60) < 0.6, true_people, rng.integers(10 + 8 * seed, size=60))
    (_, false_positives), (false_negatives, true_positives) = pair_confusion_matrix(true_people, people)
    table, scores = contingency_matrix(people, true_people), score_links(people, true_people)
    assert scores.precision == pytest.approx(true_positives / (true_positives + false_positives))
    assert scores.recall == pytest.approx(true_positives / (true_positives + false_negatives))
    assert scores.idf1 == pytest.approx(table[linear_sum_assignment(table, maximize=True)].sum() / 60)
    assert scores.count_error == pytest.approx(len(set(people)) / len(set(true_people)) - 1)


def test_right_assignments_follow_majority_of_other_tracks():
    people, true_people = [0, 0, 0, 1, 1, 2, 3], ["a", "a", "b", "c", "d", "e", "a"]
    assert find_right_assignments(np.array(people), np.array(true_people)).tolist() == [1, 1, 0, 0, 0, 1, 0]


def test_visits_end_after_gap_and_flows_stay_within_visits():
    tracks = create_tracks(
        ("hall", 30, 3000),
        ("door", 0, 10),
        ("yard", 40, 50),
        ("door", 3100, 3110),
        ("hall", 9000, 9001),
        ("door", 5, 6),
    )
    visits = list_visits(np.array([7, 7, 7, 7, 7, 8]), tracks, 1800)
    assert [(visit.person, visit.number, visit.tracks, visit.end_time - visit.start_time) for visit in visits] == [
        (7, 1, [1, 0, 2, 3], 3110),
        (7, 2, [4], 1),
        (8, 1, [5], 1),
    ]
    flows = [(flow.source, flow.target, flow.count, flow.median_seconds) for flow in list_flows(visits, tracks)]
    assert flows == [(0, 1, 1, 20), (1, 2, 1, -2960), (2, 0, 1, 3050)]
