import numpy as np
import pytest
from scipy.spatial.distance import cdist

from cmae_reid.estimator.training_set import TrainingSet
from cmae_reid.model.domains.pseudo_labels import assign_pseudo_labels, compute_group_distances, find_likely_matches


def test_group_distances_equal_plain_loop():
    rng = np.random.default_rng(0)
    distances, probes, gallery = rng.random((12, 9)), rng.permutation(12) % 4, rng.permutation(9) % 3
    expected = [[distances[np.ix_(probes == a, gallery == b)].mean() for b in range(3)] for a in range(4)]
    np.testing.assert_allclose(compute_group_distances(distances, probes, gallery), expected)


@pytest.mark.parametrize("seed", range(4))
def test_pseudo_labels_are_assigned_only_when_matches_exist(seed):
    people, others, noise = np.random.default_rng(seed).normal(size=(3, 200, 30))
    rows = np.arange(200)
    found = find_likely_matches(cdist(people + 0.9 * noise, people, "sqeuclidean"), rows, rows)
    assert found.trace() > 0.95 * found.sum() > 120
    assert not find_likely_matches(cdist(others + 0.9 * noise, people, "sqeuclidean"), rows, rows).any()


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("images_per_track", [1, 2])
def test_pseudo_labels_find_people_with_several_gallery_images_or_tracks(seed, images_per_track):
    rng = np.random.default_rng(seed)
    people, others = rng.normal(size=(2, 30, 40))
    person_id = np.arange(240) // 8
    gallery, probes, impostors = (
        appearances[person_id] + 0.8 * rng.normal(size=(240, 40)) for appearances in (people, people, others)
    )
    training = TrainingSet.from_arrays(gallery, gallery, probes, gallery_tracks=np.arange(240) // images_per_track)

    guessed = assign_pseudo_labels(training, probes, gallery)
    pairs = guessed.pairs.to_sparse().toarray() > 0
    assert len(guessed.paired_identities) >= 20 and pairs.sum() > 300
    assert (person_id[:, None] == person_id)[pairs].mean() > 0.95
    assert not len(assign_pseudo_labels(training, impostors, gallery).paired_identities)
