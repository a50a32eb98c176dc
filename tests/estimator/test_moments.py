from functools import partial

import numpy as np
import pytest

from cmae_reid import arrays
from cmae_reid.estimator import linalg as moments
from cmae_reid.estimator import pairs
from cmae_reid.estimator.training_set import TrainingSet


def draw_training_arguments(seed):
    rng = np.random.default_rng(seed)
    ids = [[None if pid == 5 else pid for pid in rng.integers(7, size=count)] for count in (23, 17)]
    cams = [rng.integers(3, size=count) if seed % 2 else None for count in (23, 17)]
    return rng.normal(size=(23, 4)), rng.normal(size=(2, 23, 4)), rng.normal(size=(17, 4)), *ids, *cams


def compute_by_loop(gallery, probe, weights):
    total = np.zeros((8, 8))
    for i, j in np.ndindex(weights.shape):
        stacked = np.concatenate([gallery[i], -probe[j]])
        total += weights[i, j] * np.outer(stacked, stacked)
    return total / weights.sum()


@pytest.mark.parametrize("seed", range(8))
def test_moments_equal_loop_over_pairs(seed, monkeypatch):
    for module in (moments, pairs):
        monkeypatch.setattr(module, "iterate_chunks", partial(arrays.iterate_chunks, values=12))
    gallery, bridges, probe, gallery_ids, probe_ids, gallery_cams, probe_cams = provided = draw_training_arguments(seed)
    training = TrainingSet.from_arrays(*provided)
    same = np.array([[a is not None and a == b for b in probe_ids] for a in gallery_ids])
    matching = same if gallery_cams is None else same & (gallery_cams[:, None] != probe_cams)
    others = ~same * np.outer(matching.sum(axis=1), matching.sum(axis=0))
    np.testing.assert_allclose(
        training.matching_scatter.compute_stacked_mean(), compute_by_loop(gallery, probe, matching), atol=1e-12
    )
    np.testing.assert_allclose(
        training.non_matching_scatter.compute_stacked_mean(), compute_by_loop(gallery, probe, others), atol=1e-12
    )
    bridged = np.mean([compute_by_loop(gallery, bridge, np.eye(23)) for bridge in bridges], axis=0)
    np.testing.assert_allclose(training.bridge_scatter.compute_stacked_mean(), bridged, atol=1e-12)


@pytest.mark.parametrize("seed", range(8))
def test_non_matching_weight_is_bounded_per_row(seed):
    training = TrainingSet.from_arrays(*draw_training_arguments(seed))
    others = pairs.find_non_matching_pairs(training.gallery_labels, training.probe_labels)
    assert np.all(others.gallery_weights <= training.pairs.gallery_weights + 1e-9)


def test_balanced_pairs_have_equal_total_weight(draw_rows):
    training = TrainingSet.from_arrays(*draw_rows(shots=3))
    assert training.non_matching_scatter.weight == pytest.approx(training.matching_scatter.weight) == 40 * 9


@pytest.mark.parametrize("seed", range(4))
def test_track_scatter_equals_plain_loop(seed):
    rng = np.random.default_rng(seed)
    rows, cameras = rng.normal(size=(40, 3)), rng.integers(2, size=40)
    tracks = [None if track == 9 else track for track in rng.integers(10, size=40)]
    training = TrainingSet.from_arrays(rows, rows, rows, None, None, cameras, cameras, gallery_tracks=tracks)
    offsets = []
    for row in range(40):
        partners = [
            position for position in range(40) if (tracks[position], cameras[position]) == (tracks[row], cameras[row])
        ]
        if tracks[row] is not None and len(partners) > 1:
            offsets.append(rows[row] - rows[partners].mean(axis=0))
    np.testing.assert_allclose(training.track_scatter[0], np.mean([np.outer(x, x) for x in offsets], axis=0))
    assert not training.track_scatter[1].any()


def test_track_ids_do_not_pair_across_domains(draw_rows):
    *sets, ids, _ = draw_rows(shots=3)
    training = TrainingSet.from_arrays(*sets, gallery_tracks=ids, probe_tracks=ids)
    assert training.has_tracks
    assert not len(training.paired_identities)
