import tracemalloc

import numpy as np
import pytest
import torch
import torchreid
from scipy.spatial.distance import cdist
from sklearn.metrics import average_precision_score

from cmae_reid import CMAEError, evaluate
from cmae_reid.metrics import evaluate_distances, score_verification


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.slow
def test_evaluate_equals_torchreid(seed):
    rng = np.random.default_rng(seed)
    probes, gallery = rng.normal(size=(rng.integers(5, 60), 9)), rng.normal(size=(rng.integers(90, 400), 9))
    labels = [rng.integers(top, size=len(domain)) for top in (45, 3) for domain in (probes, gallery)]
    cmc, mean_ap = torchreid.metrics.evaluate_rank(cdist(probes, gallery), *labels)
    for scores in (evaluate(probes, gallery, *labels), evaluate_distances(cdist(probes, gallery), *labels)):
        np.testing.assert_allclose(scores.cmc[:50], cmc, atol=1e-6)
        assert scores.mean_ap == pytest.approx(mean_ap, abs=1e-6)


def test_evaluate_equals_scikit_learn_with_many_matches():
    rng = np.random.default_rng(0)
    probes, gallery, people = rng.normal(size=(2, 4)), rng.normal(size=(3000, 4)), rng.integers(2, size=3000)
    expected = np.mean([average_precision_score(people == i, -row) for i, row in enumerate(cdist(probes, gallery))])
    assert evaluate(probes, gallery, [0, 1], people).mean_ap == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("probes", [1, 7, 300])
def test_evaluate_ranks_tied_impostor_first(probes):
    rng = np.random.default_rng(1)
    gallery = rng.normal(size=(301, 67))
    twice = np.vstack([gallery, gallery])
    assert set(evaluate(gallery[-probes:] + 0.01, twice, range(301 - probes, 301), range(602)).ranks) == {2}


def test_evaluate_ranks_constant_codes_last():
    scores = evaluate(np.ones((5, 3)), np.ones((5, 3)), range(5), range(5))
    assert scores.cmc.tolist() == [0, 0, 0, 0, 1]


def test_evaluate_is_invariant_to_large_offset():
    rng = np.random.default_rng(2)
    gallery = rng.normal(size=(200, 16))
    probes = gallery + rng.normal(size=gallery.shape)
    plain, shifted = (evaluate(probes + offset, gallery + offset, range(200), range(200)) for offset in (0, 3000))
    assert shifted.mean_ap == pytest.approx(plain.mean_ap, abs=2e-3)


def test_evaluate_counts_skipped_probes():
    scores = evaluate(np.eye(4), np.eye(4), ["a", "b", "x", None], ["a", "b", "c", None], [0, 1, 0, 0], [1, 1, 1, 1])
    assert (scores.skipped, scores.ranks.tolist(), scores.cmc[0]) == (3, [1, 0, 0, 0], 1)


def test_evaluate_accepts_tensors():
    codes, ids = torch.eye(3, requires_grad=True), torch.arange(3)
    assert evaluate(codes, codes, ids, [0, 1, 2]).mean_ap == 1


@pytest.mark.slow
def test_evaluate_never_allocates_full_distance_matrix():
    rng = np.random.default_rng(0)
    probes, gallery = rng.random((2000, 4), np.float32), rng.random((50_000, 4), np.float32)
    evaluate(probes[:2], gallery[:2], range(2), range(2))
    tracemalloc.start()
    evaluate(probes, gallery, range(2000), range(50_000))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2000 * 50_000 * 4 / 5


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([[0, np.nan]], [[0, 1]], [0], [0]), "Row 0 of probes"),
        (([[0]], [[0, 1]], [0], [0]), "1 values a row"),
        (([[0]], [[0]], [0, 1], [0]), "probe_ids has 2"),
        (([[0]], [[0]], [0], [1]), "same ids"),
        (([[0]], [[0]], [0], [0], [5], [5]), "own camera"),
        (([[0]], [[0]], [0], [0], [5]), "both probe_cams and gallery_cams"),
        ((np.empty((0, 1)), [[0]], [], [0]), "0 probes"),
    ],
)
def test_evaluate_refuses_invalid_input(arguments, message):
    with pytest.raises(CMAEError, match=message):
        evaluate(*arguments)


def test_auc_equals_pairwise_probability():
    rng = np.random.default_rng(0)
    true, false = rng.integers(8, size=30), rng.integers(3, 12, size=50)
    expected = np.mean((true[:, None] < false) + 0.5 * (true[:, None] == false))
    assert score_verification(true, false, np.array([0.5]))[0] == pytest.approx(expected)
