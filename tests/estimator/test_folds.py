import numpy as np
import pytest

from cmae_reid.estimator.cross_validation import make_folds, sample_identities
from cmae_reid.estimator.pairs import EncodedLabels
from cmae_reid.estimator.selection import FoldScores, select_candidate
from cmae_reid.estimator.training_set import TrainingSet


def test_sampling_keeps_same_people_in_both_domains():
    people = np.concatenate([np.zeros(5000, int), np.arange(1, 2001).repeat(3), np.full(3000, -1)])
    domains = [EncodedLabels(ids, *np.full((2, len(ids)), -1)) for ids in (people, people[::-1])]
    kept = sample_identities(*domains, np.random.default_rng(0), 600)
    gallery, probe = (set(domain.pids[rows]) for domain, rows in zip(domains, kept, strict=True))
    assert [len(rows) for rows in kept] == [600, 600]
    assert gallery == probe
    assert len(gallery) >= 199


@pytest.mark.parametrize("labels", ["ids", "tracks"])
def test_folds_hold_out_each_unseen_person_once(draw_rows, labels):
    *sets, ids, _ = draw_rows(30, shots=3)
    folds = make_folds(TrainingSet.from_arrays(*sets, **{f"gallery_{labels}": ids, f"probe_{labels}": ids}), 3, 0)
    for domain in (0, 1):
        assert sorted(np.concatenate([fold.unseen[domain] for fold in folds])) == list(range(90))
        assert not any(set(ids[fold.train[domain]]) & set(ids[fold.unseen[domain]]) for fold in folds)


def test_folds_hold_out_only_probes_of_seen_people(draw_rows):
    *_, ids, _ = rows = draw_rows(30, shots=3)
    for fold in make_folds(TrainingSet.from_arrays(*rows), 3, 0):
        assert len(fold.seen.probe) == 5
        assert not set(fold.seen.probe) & set(fold.train.probe)
        assert set(ids[fold.seen.probe]) == set(ids[fold.seen.gallery]) <= set(ids[fold.train.probe])


def create_scores(true, chance=3.0, lag=0.0):
    noise = np.random.default_rng(int(100 * true)).normal(size=100)
    return FoldScores(true + noise - noise.mean(), np.full(100, chance), lag)


@pytest.mark.parametrize(
    ("second", "unit_length", "trust_labels", "chosen"),
    [
        (create_scores(1.0), True, False, 1),
        (create_scores(1.95), True, False, 0),
        (create_scores(2.1), True, True, 1),
        (create_scores(2.6), True, True, 0),
        (create_scores(1.0, chance=1.1), True, True, 0),
        (create_scores(1.0, lag=0.2), False, False, 0),
        (create_scores(1.0, lag=-0.2), False, False, 1),
    ],
)
def test_selection_requires_significant_gain(second, unit_length, trust_labels, chosen):
    assert select_candidate([create_scores(2.0), second], [True, unit_length], trust_labels) == chosen
