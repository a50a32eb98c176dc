import numpy as np

from cmae_reid.estimator.selection import create_label_free_solver
from cmae_reid.estimator.training_set import TrainingSet


def test_selection_downweights_few_tracked_people():
    rows, people = np.random.default_rng(0).normal(size=(400, 5)), np.arange(400) // 4

    def compute_weight(tracked_people):
        tracks = np.where(people < tracked_people, people, None)
        return create_label_free_solver(
            TrainingSet.from_arrays(rows, rows, rows, gallery_tracks=tracks, probe_tracks=tracks), 1
        ).track

    assert 0 == compute_weight(0) < compute_weight(2) < compute_weight(100) / 10
    assert compute_weight(80) == compute_weight(100)
